"""Which writers are alive.

Each holds a lock on a file of its own, which the kernel frees however the process ends. Unlike a process id or a
heartbeat, that is right across containers and for a process that is only frozen. A name is never used twice, so an
owner that is dead stays dead.
"""

import fcntl
import os
import secrets
import sqlite3
from pathlib import Path

_FOLDER = "writers"


class Owner:
    """This process's claim on its checkpoints."""

    def __init__(self, data_dir: Path) -> None:
        folder = data_dir / _FOLDER
        folder.mkdir(exist_ok=True)
        self.name = f"{os.getpid()}-{secrets.token_hex(6)}"
        self._path = folder / f"{self.name}.lock"
        # It gets its real name only once it is locked, or `sweep` could take it for a dead owner's.
        unlocked = self._path.with_suffix(".new")
        self._file = unlocked.open("x")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        unlocked.rename(self._path)

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def dead_owners(db: sqlite3.Connection, data_dir: Path) -> list[str]:
    """The owners that have left checkpoints behind."""
    names = [name for (name,) in db.execute("SELECT DISTINCT owner FROM checkpoints")]
    return [name for name in names if not _is_held(data_dir / _FOLDER / f"{name}.lock")]


def sweep(data_dir: Path) -> None:
    for path in (data_dir / _FOLDER).glob("*.lock"):
        if not _is_held(path):
            path.unlink(missing_ok=True)


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False
