"""Settings of the interpreter and the process that keep thousands of streams flowing."""

import asyncio
import gc
import logging
import resource
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

log = logging.getLogger(__name__)

T = TypeVar("T")

# The loop takes the GIL anew for every callback, so beside a busy thread each of them waits this long.
_SWITCH_SECONDS = 0.0002
_FILE_LIMITS = (1 << 20, 10240)  # macOS calls its hard limit infinite, and may still refuse the first
_RESERVED_FILES = 64  # the ledger, Redis, health checks, the admin port

_YOUNG_EVERY_SECONDS = 0.1
_YOUNG_OBJECTS = 5_000
_REVIEW_EVERY_SECONDS = 10
_QUIET_CONNECTIONS = 50
_FULL_SHARE_OF_TIME = 0.0002
_BLOCKS_A_CONNECTION = 600  # about twice what an open stream holds


def run(main: Coroutine[Any, Any, T]) -> T:
    sys.setswitchinterval(_SWITCH_SECONDS)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().set_exception_handler(_log_stray_error)
        return runner.run(main)


def _log_stray_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The default handler prints a callback's arguments, which may be a client's bytes."""
    log.error("%s", context["message"].partition("(")[0], exc_info=context.get("exception"))


def raise_file_limit() -> int:
    """Returns how many clients fit, given that each may also need a connection to an upstream."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _FILE_LIMITS:
        try:
            raised = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        except (ValueError, OSError) as error:
            log.debug("the open-file limit cannot be raised to %d: %s", wanted, error)
        else:
            soft = raised
            break
    return max(1, (soft - _RESERVED_FILES) // 2)


class Collector:
    """Schedules garbage collection, because Python's own schedule would stop all streams to walk all of them.

    What start-up made is never walked again. Young objects are collected by the clock: Python counts allocations less
    frees, so steady traffic would let them pile up unnoticed. The full walk waits for a quiet moment, unless memory has
    grown by more than the open connections explain.
    """

    def __init__(
        self,
        connections: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
        blocks: Callable[[], int] = sys.getallocatedblocks,
    ) -> None:
        self._connections = connections
        self._clock = clock
        self._blocks = blocks
        self._live_blocks = blocks()
        self._next_review = clock() + _REVIEW_EVERY_SECONDS
        self._rested_at = 0.0

    async def run(self) -> None:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS, 0, 2**31 - 1)
        while True:
            await asyncio.sleep(_YOUNG_EVERY_SECONDS)
            self.collect()

    def collect(self) -> None:
        began = self._clock()
        if not self._full_is_due(began):
            gc.collect(1)
            return
        gc.collect()
        self._live_blocks = self._blocks()
        self._rested_at = began + (self._clock() - began) / _FULL_SHARE_OF_TIME

    def _full_is_due(self, now: float) -> bool:
        if now < self._next_review:
            return False
        self._next_review = now + _REVIEW_EVERY_SECONDS
        connections = self._connections()
        swollen = self._blocks() > 2 * self._live_blocks + _BLOCKS_A_CONNECTION * connections
        return swollen or (connections <= _QUIET_CONNECTIONS and now >= self._rested_at)
