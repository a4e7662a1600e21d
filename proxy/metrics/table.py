"""Rows of numbers in mapped memory, which outlive their process when the memory is a file.

One process writes a table; any number read it, without locks. Rows are only appended, and never move. The first
cell says how many cells are in use, and is advanced only once a new row is whole, so neither a reader nor a kill
meets half a row. A cell is an aligned float, written in one store.

    table = used, row...        row = key's length in bytes, number of values, key padded to whole cells, values...
"""

import fcntl
import itertools
import logging
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from proxy.metrics.catalog import Family
from proxy.metrics.labels import OTHER

log = logging.getLogger(__name__)

Labels = tuple[str, ...]

CAPACITY = 32 << 20  # bytes of address space; only those in use take memory. A series takes about 80
_CELL = 8
_SPARE = 64  # cells that no reader sees, for the series that have no room
_FIRST_ROW = 1 + _SPARE


class Table:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._file: int | None = None
        self._complained = False
        self._places: defaultdict[str, dict[Labels, int]] = defaultdict(dict)
        self._map(mmap.mmap(-1, capacity))

    def move_to(self, directory: Path) -> None:
        """Carry on in a file that no living process holds: a dead one's, or else a new one. Call before recording."""
        self._file = _claim(directory)
        if not os.fstat(self._file).st_size:
            os.pwrite(self._file, bytes(_FIRST_ROW * _CELL), 0)
        os.ftruncate(self._file, self._capacity)
        self._map(mmap.mmap(self._file, self._capacity))
        for key, at, _ in rows(self.cells):
            name, labels = parse_key(key)
            self._places[name][labels] = at

    def places(self, family: Family) -> dict[Labels, int]:
        """The cell at which each of a family's series has its values. The dict stays current."""
        return self._places[family.name]

    def place(self, family: Family, labels: Labels, width: int) -> int:
        """Find room for a new series. The last sixteenth is kept for `other`, so that totals stay right when full."""
        at = self._append(family, labels, width, self._capacity * 15 // 16)
        if at is None and family.kind != "gauge":
            folded = tuple(
                OTHER if name in ("tenant", "model") else value
                for name, value in zip(family.labels, labels, strict=True)
            )
            at = self.places(family).get(folded) or self._append(family, folded, width, self._capacity)
        return at or 1

    def _map(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.cells = memoryview(memory).cast("d")
        self.cells[0] = self.cells[0] or _FIRST_ROW

    def _append(self, family: Family, labels: Labels, width: int, ceiling: int) -> int | None:
        key = _key(family.name, labels)
        start = int(self.cells[0])
        at = start + 2 + _cells_for(len(key))
        if not self._clear(start * _CELL, (at + width) * _CELL, ceiling):
            return None
        self.cells[start], self.cells[start + 1] = len(key), width
        self._memory[(start + 2) * _CELL : (start + 2) * _CELL + len(key)] = key
        self.cells[0] = at + width
        self.places(family)[labels] = at
        return at

    def _clear(self, start: int, end: int, ceiling: int) -> bool:
        """Touching a mapped page that a full file system cannot back kills the process; a write merely fails."""
        try:
            if end <= ceiling and (
                self._file is None or os.pwrite(self._file, bytes(end - start), start) == end - start
            ):
                return True
            cause = "their table is full"
        except OSError as error:
            cause = str(error)
        if not self._complained:
            self._complained = True
            log.error("No room for new metric series (%s): they are folded into `%s` or left out", cause, OTHER)
        return False


def rows(cells: "memoryview[float]") -> Iterator[tuple[bytes, int, int]]:
    """Each row's key, the cell of its first value, and how many values it has."""
    start, used, octets = _FIRST_ROW, int(cells[0]), cells.cast("B")
    while start < used:
        size, width = int(cells[start]), int(cells[start + 1])
        at = start + 2 + _cells_for(size)
        yield bytes(octets[(start + 2) * _CELL : (start + 2) * _CELL + size]), at, width
        start = at + width


def tables_in(directory: Path) -> Iterator["memoryview[float]"]:
    """A live view of every worker's table, whether or not the worker is alive."""
    for path in directory.glob("*.table"):
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > _FIRST_ROW * _CELL:  # else it is still being made
                yield memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")


def parse_key(key: bytes) -> tuple[str, Labels]:
    name, *labels = key.decode().split("\0")
    return name, tuple(labels)


def _key(name: str, labels: Labels) -> bytes:
    return "\0".join([name, *(label.replace("\0", "?") for label in labels)]).encode(errors="replace")


def _cells_for(size: int) -> int:
    return -(-size // _CELL)


def _claim(directory: Path) -> int:
    """The lock lasts as long as the process, however that ends."""
    numbers = itertools.count()
    while True:
        file = os.open(directory / f"{next(numbers)}.table", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
        else:
            return file
