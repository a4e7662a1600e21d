"""Questions about the ledger as it was at one moment. Each is asked of both halves (see stores.py) and added up."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import msgspec
from msgspec.structs import replace

from proxy.credit import CreditSpending
from proxy.ledger import grouping, sums
from proxy.ledger.errors import TooMuch
from proxy.ledger.rows import Row, joined_cost, original_name, row_record, stored_name
from proxy.ledger.stores import COLUMNS, Loose, Store, Totalled, by_time
from proxy.ledger.sums import END_OF_TIME_MS, QUARTER_MS, Drift, Selection, Totals, began_in
from proxy.usage import UNLIMITED, Record, Spending

Groups = dict[tuple[str, ...], Totals]

MAX_FOUND = 1000  # a client may send one x-request-id with every request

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
        """Sums for each combination of the columns in `by`, which are of rows.NAMES and sums.DETAILS.

        Where the records are gone, a quarter hour counts whole in the period that holds its start.
        """
        groups: Groups = defaultdict(Totals)
        for part in self._parts(selection, by):
            sql, parameters = part.query(selection, by)
            for key, row in _groups(part.store.rows(f"{sql} LIMIT {max_groups + 1:d}", parameters), by):
                groups[_original(key)].add(Totals.of(row))
            if len(groups) > max_groups:
                raise TooMuch("The answer would be too large. Ask for fewer buckets or fewer groups.")
        return {key: totals for key, totals in groups.items() if totals.requests}

    def each_total(
        self, selection: Selection, by: Sequence[str], after: Sequence[str] = ()
    ) -> Iterator[tuple[tuple[str, ...], Totals]]:
        """The same sums in the order of their names, from past the group `after`, in constant memory."""
        ordered = [
            _groups(part.store.stream(*part.query(selection, by, after, ordered=True)), by)
            for part in self._parts(selection, by)
        ]
        for key, found in groupby(heapq.merge(*ordered, key=itemgetter(0)), key=itemgetter(0)):
            totals, *others = (Totals.of(row) for _, row in found)
            for other in others:
                totals.add(other)
            if totals.requests:
                yield _original(key), totals

    def records(self, selection: Selection) -> Iterator[Record]:
        """Oldest first. Reading them ends the snapshot, so ask this last."""
        return map(row_record, by_time(*[store.export(selection) for store in self._stores]))

    def record(self, record_id: str) -> Record | None:
        for store in self._stores:
            for row in store.rows(f"SELECT {COLUMNS} FROM {store.records} WHERE id = ?", [stored_name(record_id)]):
                return row_record(row)
        return None

    def find(self, any_id: str, selection: Selection) -> list[Record]:
        """The newest MAX_FOUND records that have this as our id, the server's or the client's."""
        found: dict[str, Row] = {}
        for store in self._stores:
            for test in ("id = ?", store.with_outside_id("upstream_id"), store.with_outside_id("request_id")):
                names, parameters = selection.names()
                # The id is what narrows the search. "+ 0" and IS TRUE keep the other indexes out of it.
                others = f"({began_in(selection.since_ms, selection.until_ms)} AND {names}) IS TRUE"
                sql = f"SELECT {COLUMNS} FROM {store.records} WHERE {test} AND {others} ORDER BY time_ms + 0 DESC"
                rows = store.rows(f"{sql} LIMIT {MAX_FOUND}", [stored_name(any_id), *parameters])
                found.update((row[0], row) for row in rows)
        return _newest(found.values(), MAX_FOUND)

    def newest(self, selection: Selection, limit: int, before: tuple[int, str] | None = None) -> list[Record]:
        """A page of records, newest first. `before` is the time and id of the last on the page before."""
        time_ms, record_id = before or (selection.until_ms, "")
        names, parameters = selection.names()
        period = began_in(selection.since_ms, min(selection.until_ms, time_ms + 1))
        where = f"{period} AND (time_ms < {time_ms:d} OR id < ?) AND {names}"
        sql = f"WHERE {where} ORDER BY time_ms DESC, id DESC LIMIT {limit:d}"
        parameters.insert(0, stored_name(record_id))
        pages = (store.rows(f"SELECT {COLUMNS} FROM {store.records} {sql}", parameters) for store in self._stores)
        return _newest((row for page in pages for row in page), limit)

    def drift(self, selection: Selection) -> dict[tuple[str, ...], Drift]:
        """The audit's findings for each upstream and model."""
        found, by = defaultdict(list), ("upstream", "model")
        for store in self._stores:
            part = grouping.Part(store, store.audits, began_in(selection.since_ms, selection.until_ms), sums.SUM_AUDITS)
            for key, row in _groups(store.rows(*part.query(selection, by)), by):
                found[_original(key)].append(row)
        return {key: Drift(*(int(sum(column)) for column in zip(*rows, strict=True))) for key, rows in found.items()}

    def spending(
        self,
        tenant: str,
        since_ms: int,
        backlog: Sequence[Record],
        origin: str,
        until_ms: int = END_OF_TIME_MS,
        user: str | None = None,
    ) -> list[Spending]:
        """`backlog` was copied before this snapshot began, so each of its records is here or has yet to be."""
        only = {"tenant": [tenant]} if user is None else {"tenant": [tenant], "user": [user]}
        groups: Groups = defaultdict(Totals, self.totals(Selection(since_ms, until_ms, only), _SPENT_BY))
        waiting = [r for r in backlog if r.tenant == tenant and since_ms <= r.time_ms < until_ms]
        for record in self._uncommitted([r for r in waiting if user in (None, r.user)]):
            spent = Totals(1, record.prompt_tokens, record.completion_tokens, cost_picos=record.cost_picos)
            groups[origin, record.tally, record.key_id, record.model].add(spent)
        return [_spending(key, totals) for key, totals in groups.items()]

    def credit_spent(
        self, tenants: Sequence[str] | None = None, backlog: Sequence[Record] = ()
    ) -> dict[str, dict[int, int]]:
        """All that these tenants, or all tenants, have ever paid from credit, by span."""
        spent: dict[str, Counter[int]] = defaultdict(Counter)
        for tenant, span, _, cost in self._paid_from_credit(tenants, END_OF_TIME_MS):
            spent[tenant][span] += cost
        paid = [record for record in backlog if record.credit_span and (tenants is None or record.tenant in tenants)]
        for record in self._uncommitted(paid):
            spent[record.tenant][record.credit_span] += record.cost_picos
        return dict(spent)

    def credit_spending(
        self, tenant: str, tallies_since_ms: int, backlog: Sequence[Record], origin: str
    ) -> list[CreditSpending]:
        """The same of one tenant, and by tally in the later spans. For a record with no tally, its origin stands."""
        spent: Counter[tuple[int, str]] = Counter()
        for _, span, tally, cost in self._paid_from_credit([tenant], tallies_since_ms):
            spent[span, tally] += cost
        for record in self._uncommitted([r for r in backlog if r.tenant == tenant and r.credit_span]):
            tally = (record.tally or origin) if record.credit_span >= tallies_since_ms else ""
            spent[record.credit_span, tally] += record.cost_picos
        return [CreditSpending(span, tally, cost) for (span, tally), cost in spent.items()]

    def _paid_from_credit(
        self, tenants: Sequence[str] | None, tallies_since_ms: int
    ) -> Iterator[tuple[str, int, str, int]]:
        names, parameters = Selection(only={} if tenants is None else {"tenant": tenants}).names()
        tally_if_recent = f"""CASE WHEN credit_span < {tallies_since_ms:d} THEN ''
            WHEN tally = '' THEN origin ELSE tally END"""
        for store in self._stores:
            relation = store.credit_totals if isinstance(store, Totalled) else store.records
            sql = f"""SELECT tenant, credit_span, {tally_if_recent}, {sums.SUM_COST}
                FROM {relation} WHERE credit_span > 0 AND {names} GROUP BY 1, 2, 3"""
            for tenant, span, tally, *cost in store.rows(sql, parameters):
                yield original_name(tenant), span, original_name(tally), joined_cost(*map(int, cost))

    def _parts(self, selection: Selection, by: Sequence[str]) -> Iterator[grouping.Part]:
        since, until = (
            sums.round_up(edge, QUARTER_MS) if edge < self.dropped_before_ms else edge
            for edge in (selection.since_ms, selection.until_ms)
        )
        return grouping.parts(self._totalled, self._loose, replace(selection, since_ms=since, until_ms=until), by)

    def _uncommitted(self, records: Sequence[Record]) -> Sequence[Record]:
        if not records or not self._loose:
            return records
        ids = msgspec.json.encode([stored_name(record.id) for record in records]).decode()
        rows = self._loose.rows("SELECT id FROM records WHERE id IN (SELECT value FROM json_each(?))", [ids])
        committed = {original_name(row[0]) for row in rows}
        return [record for record in records if record.id not in committed]


def _groups(rows: Iterable[Row], by: Sequence[str]) -> Iterator[tuple[Row, Row]]:
    # With no GROUP BY, the sum of nothing is a row of nulls.
    return ((row[: len(by)], row[len(by) :]) for row in rows if row[-1] is not None)


def _original(key: Row) -> tuple[str, ...]:
    return tuple(map(original_name, key))


def _newest(rows: Iterable[Row], limit: int) -> list[Record]:
    return [row_record(row) for row in heapq.nlargest(limit, rows, key=itemgetter(1, 0))]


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
