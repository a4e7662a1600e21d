"""The one thread of a process that writes records.

A batch is tried until it is committed, and batches are committed in order. One statement inserts many rows:
`executemany` would give up the GIL and queue for it again at every row.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import cache
from itertools import chain

import msgspec

from proxy.config import Config
from proxy.ledger import file, owners, upkeep
from proxy.ledger.backlog import Backlog, Batch
from proxy.ledger.errors import LedgerError
from proxy.ledger.rows import COLUMNS, Row, stored_name
from proxy.usage import Record

log = logging.getLogger(__name__)

COMMIT_SECONDS = 0.025
IDLE_SECONDS = 0.25  # a request's end cuts this wait short; checkpoints and audits sit it out
UPKEEP_SECONDS = 1.0
RETRY_SECONDS = 0.2
COMPLAINT_SECONDS = 10.0
_LOCK_WAIT_MS = 1000

_CHECKPOINT = "INSERT OR REPLACE INTO checkpoints SELECT ?, json_extract(value, '$[0]'), value FROM json_each(?)"
_FORGET = "DELETE FROM checkpoints WHERE owner = ? AND id IN (SELECT value FROM json_each(?))"


class Writer(threading.Thread):
    def __init__(self, config: Config, backlog: Backlog, on_recovered: Callable[[list[Record]], None]) -> None:
        super().__init__(name="ledger-writer", daemon=True)
        self._data_dir = config.data_dir
        self._settings = config.ledger
        self._backlog = backlog
        self._on_recovered = on_recovered
        with file.explained(config.data_dir):
            self._db = file.open_for_writing(config.data_dir)
            self._db.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT_MS}")
            self._owner = owners.Owner(config.data_dir)
            owners.sweep(config.data_dir)
            self._identity = file.identity(config.data_dir)
            self.origin: str = file.value(self._db, "SELECT origin FROM state")
        self.unshipped = 0
        self.failing = False
        self.progress_at = time.monotonic()  # stands still while a slow disk holds the thread
        self._batch: Batch | None = None
        self._checkpointed: set[str] = set()
        self._upkeep_at = 0.0
        self._complain_at = 0.0
        self._stopping = threading.Event()
        self._give_up_at = float("inf")

    def stop(self, seconds: float) -> None:
        """Commit what is left, trying for this long."""
        self._give_up_at = time.monotonic() + seconds
        self._stopping.set()
        self._backlog.wake_writer()
        self.join(seconds + 2 * _LOCK_WAIT_MS / 1000)

    def run(self) -> None:
        while not self._stopping.is_set():
            began = time.monotonic()
            if not self._try_step():
                self._stopping.wait(RETRY_SECONDS)
            elif not self._backlog.has_full_batch():
                self._stopping.wait(began + COMMIT_SECONDS - time.monotonic())
                self._wait_for_work()
        while (self._batch or not self._backlog.is_empty()) and time.monotonic() < self._give_up_at:
            if not self._try_step():
                time.sleep(RETRY_SECONDS)
        self._db.close()
        self._owner.release()

    def _wait_for_work(self) -> None:
        self._backlog.wanted.clear()  # before looking, so that whatever the look misses sets it again
        if self._backlog.is_empty() and not self._stopping.is_set():
            self._backlog.wanted.wait(min(IDLE_SECONDS, self._upkeep_at - time.monotonic()))

    def _try_step(self) -> bool:
        try:
            with file.explained(self._data_dir):
                self._commit()
                if time.monotonic() >= self._upkeep_at:
                    self._keep_up()
        except Exception as error:  # noqa: BLE001 - whatever it is, the thread must live to try again
            self._complain(error)
            return False
        if self.failing:
            log.warning("the ledger can be written again")
        self.failing, self.progress_at = False, time.monotonic()
        return True

    def _complain(self, error: Exception) -> None:
        if not self.failing or time.monotonic() >= self._complain_at:
            self._complain_at = time.monotonic() + COMPLAINT_SECONDS
            waiting, bound = len(self._backlog.records), self._settings.max_backlog
            log.error("%s %d records wait in memory; at %d, new requests are refused.", error, waiting, bound)
        self.failing = True

    def _commit(self) -> None:
        if self._batch is None and self._backlog.is_empty():
            return
        batch = self._batch = self._batch or self._backlog.next_batch()
        if file.identity(self._data_dir) != self._identity:  # SQLite would go on writing to a file that nobody can read
            raise LedgerError(f"The ledger in {self._data_dir} was removed or replaced. Put it back, or restart.")
        self._checkpointed.update(row[0] for row in batch.checkpoints)
        ended = self._checkpointed.intersection([row[0] for row in batch.records])
        ended.update(map(stored_name, batch.discarded))
        with file.transaction(self._db):
            if batch.checkpoints:
                self._db.execute(_CHECKPOINT, (self._owner.name, msgspec.json.encode(batch.checkpoints).decode()))
            inserted = _insert(self._db, "records", batch.records)
            if ended:
                self._db.execute(_FORGET, (self._owner.name, msgspec.json.encode(ended).decode()))
            _insert(self._db, "audits", batch.audits)
        if inserted < len(batch.records):
            log.warning("%d records were in the ledger already", len(batch.records) - inserted)
        self._checkpointed -= ended
        self._backlog.committed(batch)
        self._batch = None

    def _keep_up(self) -> None:
        shipping = self._settings.postgres is not None
        if shipping:
            self.unshipped = max(0, file.last_seq(self._db, "records") - file.shipped_seq(self._db, "records"))
        recovering = upkeep.recover(self._db, self._data_dir, self._on_recovered)
        more = recovering or upkeep.total(self._db) or self._drop_old(shipping)
        # Even with more to do it pauses, or other workers would never get the file's lock.
        self._upkeep_at = time.monotonic() + (COMMIT_SECONDS if more else UPKEEP_SECONDS)

    def _drop_old(self, shipping: bool) -> bool:
        if self._settings.retention_days is None:
            return False
        cutoff = upkeep.retention_cutoff(time.time_ns() // 10**6, self._settings.retention_days)
        return upkeep.drop_old(self._db, cutoff, shipping=shipping)


def _insert(db: sqlite3.Connection, table: str, rows: list[Row]) -> int:
    inserted, most = 0, db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(COLUMNS[table])
    while rows:
        # Powers of two, so that a few prepared statements serve every batch.
        count = 1 << (min(len(rows), most).bit_length() - 1)
        inserted += db.execute(_insert_statement(table, count), list(chain.from_iterable(rows[:count]))).rowcount
        rows = rows[count:]
    return inserted


@cache
def _insert_statement(table: str, count: int) -> str:
    columns = COLUMNS[table]
    row = f"({','.join('?' * len(columns))})"
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES {','.join([row] * count)} ON CONFLICT DO NOTHING"
