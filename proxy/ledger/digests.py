"""The digest of a tenant's records: the SHA-256 of a line for each, in the order of their bytes.

docs/statements.md gives the form. Closed statements depend on it, so it never changes. The databases write the lines
themselves, which is several times faster than `line_of`. A line begins with its time, so a short period's are sorted
at a time.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from proxy.ledger.rows import RECORD_TABLE, original_name, stored_prices
from proxy.ledger.stores import Store
from proxy.ledger.sums import Selection, began_in
from proxy.usage import Record

# Not `upstream`, which a tenant is not shown.
FIELDS = (
    *("time_ms", "id", "tenant", "key_id", "user", "tags", "model", "requested_model", "endpoint", "stream", "status"),
    *("outcome", "prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens", "audio_ms"),
    *("prompt_source", "completion_source", "reported_prompt_tokens", "reported_completion_tokens", "reason"),
    *("prices", "cost_picos", "queue_ms", "ttft_ms", "duration_ms", "request_id", "upstream_id", "late_for"),
)
_COLUMNS = {column.field or column.name: column.name for column in RECORD_TABLE}
_RECORDS_A_STEP = 20_000


class Digest:
    def __init__(self) -> None:
        self.records = 0
        self._hash = hashlib.sha256()

    def add(self, lines: Sequence[bytes]) -> None:
        """In order, and each after all that were added before."""
        self.records += len(lines)
        self._hash.update(b"\n".join([*lines, b""]))

    def __str__(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"


def line_of(record: Record) -> bytes:
    special = {"tags": ",".join(record.tags), "stream": int(record.stream), "prices": stored_prices(record.prices)}
    values = (special[name] if name in special else getattr(record, name) for name in FIELDS)
    return _line([None if value is None else str(value) for value in values])


def digests(stores: Sequence[Store], selections: Sequence[Selection]) -> dict[str, Digest]:
    """By tenant. Each selection's period comes after that of the one before."""
    found: dict[str, Digest] = defaultdict(Digest)
    for selection in selections:
        for step in _steps(stores, selection):
            lines = defaultdict(list)
            for store in stores:
                for tenant, text in _lines_by_tenant(store, step):
                    lines[tenant] += _split(text)
            for tenant, some in lines.items():
                some.sort()
                found[original_name(tenant)].add(some)
    return found


def _steps(stores: Sequence[Store], left: Selection) -> Iterator[Selection]:
    while left.since_ms < left.until_ms:
        edges = (store.time_after(_RECORDS_A_STEP, left) for store in stores)
        until = min((edge + 1 for edge in edges if edge is not None), default=left.until_ms)
        yield replace(left, until_ms=until)
        left = replace(left, since_ms=until)


def _lines_by_tenant(store: Store, selection: Selection) -> list[tuple[str, str]]:
    names, parameters = selection.names()
    values = (store.whole_cost if name == "cost_picos" else _COLUMNS[name] for name in FIELDS)
    lines = store.json_lines.format(", ".join(f"CAST({value} AS TEXT)" for value in values))
    where = f"{began_in(selection.since_ms, selection.until_ms)} AND {names}"
    # Grouping by an expression keeps SQLite from reading the whole index of tenants to spare itself a sort.
    return store.rows(f"SELECT tenant || '', {lines} FROM {store.records} WHERE {where} GROUP BY 1", parameters)


def _split(text: str) -> list[bytes]:
    lines = text.encode().split(b"\n")
    if "\ufffd" not in text:  # with which a stored name escapes what a database cannot hold
        return lines
    return [_line([value and original_name(value) for value in json.loads(line)]) for line in lines]


def _line(values: list[str | None]) -> bytes:
    return json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
