"""Opening the SQLite file. A connection is in autocommit mode, at the current schema, and for one thread at a time."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from proxy.ledger import migrations
from proxy.ledger.errors import LedgerError, TooMuch

FILE_NAME = "ledger.db"
APPLICATION_ID = int.from_bytes(b"Taly")
BUSY_SECONDS = 5.0
_WAL_BYTES_KEPT = 64 << 20

_PERMISSION = (
    "This user needs to read and write the folder and its files (SQLite keeps a log beside the ledger, even to read "
    "it). Run as the user that runs the server, or correct data_dir."
)
_DAMAGED = "Restore it from a backup, or move it away to start an empty ledger."
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another program holds a lock on it, such as a sqlite3 shell in a transaction.",
    sqlite3.SQLITE_CANTOPEN: _PERMISSION,
    sqlite3.SQLITE_READONLY: _PERMISSION,
    sqlite3.SQLITE_FULL: "Free some space on its disk.",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


@contextmanager
def explained(data_dir: Path) -> Iterator[None]:
    """Turn the errors of SQLite and the file system into ones that name the file and the fix."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_INTERRUPT:
            raise TooMuch("The query took too long. Ask for a shorter period.") from error
        raise LedgerError(_message(data_dir, str(error), _ADVICE.get(code, ""))) from error
    except OSError as error:
        advice = _PERMISSION if isinstance(error, PermissionError) else "Check data_dir."
        raise LedgerError(_message(data_dir, error.strerror or str(error), advice)) from error


def _message(data_dir: Path, cause: str, advice: str) -> str:
    return f"Cannot use the ledger {data_dir / FILE_NAME}: {cause}. {advice}".rstrip()


def open_for_writing(data_dir: Path) -> sqlite3.Connection:
    """Create or migrate the file as needed."""
    path = data_dir / FILE_NAME
    data_dir.mkdir(parents=True, exist_ok=True)
    with _alone_in(data_dir), ExitStack() as on_failure:
        if path.exists() and not os.access(path, os.W_OK):  # SQLite would open it, and fail at the first record
            raise LedgerError(_message(data_dir, "it is read-only", _PERMISSION))
        db = _connect(path, "rwc")
        on_failure.callback(db.close)
        scripts = _pending_migrations(db, path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}")
        for version, script in scripts:
            stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version}"
            db.executescript(f"BEGIN IMMEDIATE; {script}; {stamp}; COMMIT")
        on_failure.pop_all()
    return db


def open_for_reading(data_dir: Path) -> sqlite3.Connection | None:
    """None if nothing has ever been served from this folder."""
    path = data_dir / FILE_NAME
    if not path.exists():
        return None
    with ExitStack() as on_failure:
        db = _connect(path, "ro")
        on_failure.callback(db.close)
        if _pending_migrations(db, path):
            open_for_writing(data_dir).close()
        on_failure.pop_all()
    return db


def identity(data_dir: Path) -> int | None:
    try:
        return (data_dir / FILE_NAME).stat().st_ino
    except FileNotFoundError:
        return None


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def value(db: sqlite3.Connection, sql: str, *parameters: object) -> Any:
    """The first column of the only row, or None."""
    rows = db.execute(sql, parameters).fetchall()
    return rows[0][0] if rows else None


def last_seq(db: sqlite3.Connection, table: str) -> int:
    return value(db, "SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0


def shipped_seq(db: sqlite3.Connection, table: str) -> int:
    return int(value(db, "SELECT seq FROM shipped WHERE name = ?", table))


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)


def _pending_migrations(db: sqlite3.Connection, path: Path) -> list[tuple[int, str]]:
    if value(db, "SELECT count(*) FROM sqlite_master") and value(db, "PRAGMA application_id") != APPLICATION_ID:
        raise LedgerError(f"{path} is another program's database. Move it away, or choose another data_dir.")
    return migrations.pending("sqlite", value(db, "PRAGMA user_version"), str(path))


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Workers start together, and SQLite does not wait its turn to switch a new file to WAL."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
