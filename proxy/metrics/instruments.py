"""What each kind of metric keeps in its row. Recording is one dict look-up and a store or two.

counter    total
histogram  sum, then the count in each bucket alone, the last being +Inf
gauge      value, when it was set, when it expires
"""

from bisect import bisect_left

from proxy.metrics.catalog import Family
from proxy.metrics.table import Labels, Table

VALUE, SET_AT, EXPIRES_AT = range(3)


class _Instrument:
    def __init__(self, table: Table, family: Family) -> None:
        self._table = table
        self._family = family
        self.places = table.places(family)


class CounterMetric(_Instrument):
    def add(self, labels: Labels, amount: int = 1) -> None:
        at = self.places.get(labels) or self._table.place(self._family, labels, 1)
        self._table.cells[at] += amount


class MirroredCounter(CounterMetric):
    """A counter for a total that this process keeps elsewhere. It adds to what earlier processes left."""

    _seen = 0

    def follow(self, total: int) -> None:
        self.add((), max(total - self._seen, 0))
        self._seen = total


class Histogram(_Instrument):
    def observe(self, labels: Labels, seconds: float) -> None:
        buckets, cells = self._family.buckets, self._table.cells
        at = self.places.get(labels) or self._table.place(self._family, labels, len(buckets) + 2)
        cells[at] += seconds
        cells[at + 1 + bisect_left(buckets, seconds)] += 1


class GaugeMetric(_Instrument):
    def set(self, labels: Labels, value: float, now: float, expires_at: float) -> None:
        cells = self._table.cells
        at = self.places.get(labels) or self._table.place(self._family, labels, 3)
        cells[at + VALUE] = value
        cells[at + SET_AT] = now
        cells[at + EXPIRES_AT] = expires_at

    def get(self, labels: Labels) -> list[float]:
        at = self.places.get(labels)
        return list(self._table.cells[at : at + 3]) if at else [0.0, 0.0, 0.0]

    def withdraw(self, labels: Labels, unless_set_after: float) -> None:
        at = self.places.get(labels)
        if at and self._table.cells[at + SET_AT] <= unless_set_after:
            self._table.cells[at + EXPIRES_AT] = 0
