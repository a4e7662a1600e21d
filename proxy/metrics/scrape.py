"""Answering a scrape without delaying streams. One render runs at a time, and scrapes that overlap share it.

A thread that computes without pause makes the loop wait 5 ms for the GIL at each of its callbacks, and those waits
add up. So the thread is given one short spell at a time, and the loop goes round between spells.
"""

import asyncio
import fcntl
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from proxy.metrics.table import tables_in

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SPELL = 0.0005
_PREFIX = "tallygate-metrics-"
_ABANDONED_AFTER = 3600  # a new directory is unlocked for a moment
_MEMORY_DIRECTORY = "/dev/shm"  # so that a slow disk cannot stall a counter


class Scraper:
    def __init__(self, tables: Callable[[], Iterable["memoryview[float]"]], clock: Callable[[], float]) -> None:
        self._tables = tables
        self._clock = clock
        self._waiting: asyncio.Task[bytes] | None = None
        self._rendering = asyncio.Lock()

    async def scrape(self) -> bytes:
        """Joins only a render that has not begun, so the page holds everything recorded before the call."""
        if self._waiting is None:
            self._waiting = asyncio.create_task(self._render())
        return await asyncio.shield(self._waiting)

    async def _render(self) -> bytes:
        async with self._rendering:
            self._waiting = None
            steps, page = self._steps(), io.BytesIO()
            while await asyncio.to_thread(_advance, steps, page):
                pass
            return page.getvalue()

    def _steps(self) -> Iterator[bytes]:
        from proxy.metrics.exposition import render  # prometheus_client would slow start-up

        yield from render(self._tables(), self._clock())


def _advance(steps: Iterator[bytes], page: io.BytesIO) -> bool:
    """Take steps for one spell. False once there are none left."""
    deadline = time.perf_counter() + _SPELL
    for piece in steps:
        page.write(piece)
        if time.perf_counter() >= deadline:
            return True
    return False


class SharedMetrics(Scraper):
    """The metrics of all the workers that were given `directory`, read by the process that started them."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        parent = _MEMORY_DIRECTORY if os.access(_MEMORY_DIRECTORY, os.W_OK) else None
        self.directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = os.open(self.directory, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        _remove_abandoned(self.directory.parent)
        super().__init__(lambda: tables_in(self.directory), clock)

    def close(self) -> None:
        shutil.rmtree(self.directory)
        os.close(self._lock)


def _remove_abandoned(parent: Path) -> None:
    """A supervisor that was killed left its directory, and the lock went with the process."""
    for directory in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # locked, another user's, or just removed
            lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(lock)
                if status.st_uid == os.getuid() and time.time() - status.st_mtime > _ABANDONED_AFTER:
                    shutil.rmtree(directory)
            finally:
                os.close(lock)
