"""Questions about the ledger as it was at one moment. Each is asked of both halves (see stores.py) and added up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from proxy.ledger import sums
from proxy.ledger.errors import TooMuch
from proxy.ledger.rows import Row, original_name, row_record, stored_name
from proxy.ledger.stores import COLUMNS, Loose, Store, Totalled, by_time
from proxy.ledger.sums import QUARTER_MS, Drift, Selection, Totals, began_in, totals_in
from proxy.usage import UNLIMITED, Record, Spending

Groups = dict[tuple[str, ...], Totals]

_SPENT_BY = ("origin", "tally", "key_id", "model")


class Snapshot:
    def __init__(self, totalled: Totalled | None, loose: Loose | None) -> None:
        self._totalled = totalled
        self._loose = loose
        self._stores: list[Store] = [store for store in (totalled, loose) if store]

    @property
    def exists(self) -> bool:
        return bool(self._stores)

    @property
    def dropped_before_ms(self) -> int:
        """Before this, retention has left only totals."""
        return self._totalled.dropped_before_ms if self._totalled else 0

    @property
    def extent(self) -> range:
        """Every record began at one of these times."""
        extents = [store.extent for store in self._stores if store.extent]
        return range(min(e.start for e in extents), max(e.stop for e in extents)) if extents else range(0)

    def totals(self, selection: Selection, by: Sequence[str] = (), max_groups: int = UNLIMITED) -> Groups:
        """Sums for each combination of the columns in `by`.

        Where the records are gone, a quarter hour counts whole in the period that holds its start.
        """
        since, until = (
            sums.round_up(edge, QUARTER_MS) if edge < self.dropped_before_ms else edge
            for edge in (selection.since_ms, selection.until_ms)
        )
        groups: Groups = defaultdict(Totals)
        for store, measures, source in self._sources(since, until):
            for key, row in _grouped(store, measures, source, selection, by, max_groups + 1):
                groups[key].add(Totals.of(row))
            if len(groups) > max_groups:
                raise TooMuch("The answer would be too large. Ask for fewer buckets or fewer groups.")
        return dict(groups)

    def records(self, selection: Selection) -> Iterator[Record]:
        """Oldest first. Reading them ends the snapshot, so ask this last."""
        return map(row_record, by_time(*[store.export(selection) for store in self._stores]))

    def record(self, record_id: str) -> Record | None:
        for store in self._stores:
            for row in store.rows(f"SELECT {COLUMNS} FROM {store.records} WHERE id = ?", [stored_name(record_id)]):
                return row_record(row)
        return None

    def drift(self, selection: Selection) -> dict[tuple[str, ...], Drift]:
        """The audit's findings for each upstream and model."""
        found = defaultdict(list)
        for store in self._stores:
            source = f"{store.audits} WHERE {began_in(selection.since_ms, selection.until_ms)}"
            for key, row in _grouped(store, sums.SUM_AUDITS, source, selection, ("upstream", "model")):
                found[key].append(row)
        return {key: Drift(*(int(sum(column)) for column in zip(*rows, strict=True))) for key, rows in found.items()}

    def spending(self, tenant: str, since_ms: int, backlog: Sequence[Record], origin: str) -> list[Spending]:
        """`backlog` was copied before this snapshot began, so each of its records is here or has yet to be."""
        groups: Groups = defaultdict(Totals, self.totals(Selection(since_ms, only={"tenant": [tenant]}), _SPENT_BY))
        for record in self._uncommitted([r for r in backlog if r.tenant == tenant and r.time_ms >= since_ms]):
            spent = Totals(1, record.prompt_tokens, record.completion_tokens, cost_picos=record.cost_picos)
            groups[origin, record.tally, record.key_id, record.model].add(spent)
        return [_spending(key, totals) for key, totals in groups.items()]

    def _sources(self, since: int, until: int) -> Iterator[tuple[Store, str, str]]:
        if store := self._totalled:
            for width, start, stop in sums.cover(max(since, store.extent.start), min(until, store.extent.stop)):
                if width:
                    yield store, sums.SUM_TOTALS, f"{store.totals} WHERE {totals_in(width, start, stop)}"
                else:
                    yield store, sums.SUM_RECORDS, f"{store.records} WHERE {began_in(start, stop)}"
        if (loose := self._loose) and since < loose.extent.stop and loose.extent.start < until:
            yield loose, sums.SUM_RECORDS, f"{loose.records} WHERE {began_in(since, until)}"

    def _uncommitted(self, records: list[Record]) -> list[Record]:
        if not records or not self._loose:
            return records
        ids = msgspec.json.encode([stored_name(record.id) for record in records]).decode()
        rows = self._loose.rows("SELECT id FROM records WHERE id IN (SELECT value FROM json_each(?))", [ids])
        committed = {original_name(row[0]) for row in rows}
        return [record for record in records if record.id not in committed]


def _grouped(
    store: Store, measures: str, source: str, selection: Selection, by: Sequence[str], limit: int = UNLIMITED
) -> Iterator[tuple[tuple[str, ...], Row]]:
    names, parameters = selection.names()
    grouping = f"GROUP BY {', '.join(by)}" if by else ""
    sql = f"SELECT {', '.join([*by, measures])} FROM {source} AND {names} {grouping} LIMIT {limit:d}"
    for row in store.rows(sql, parameters):
        if row[-1] is not None:  # with no GROUP BY, the sum of nothing is a row of nulls
            yield tuple(map(original_name, row[: len(by)])), row[len(by) :]


def _spending(key: tuple[str, ...], totals: Totals) -> Spending:
    origin, tally, key_id, model = key
    return Spending(
        origin=origin,
        tally=tally,
        key_id=key_id,
        model=model,
        prompt_tokens=totals.prompt_tokens,
        completion_tokens=totals.completion_tokens,
        cost_picos=totals.cost_picos,
    )
