"""Tables in, Prometheus's text format out, in steps that each take well under a millisecond.

Counters and histograms of several tables add up. Gauges merge as their family says, and expired ones are left out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import add

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from proxy.metrics.catalog import FAMILIES, Family
from proxy.metrics.instruments import EXPIRES_AT, SET_AT, VALUE
from proxy.metrics.table import parse_key, rows

_STEP = 100  # rows read, or lines written

Values = tuple[float, ...]  # tuples of floats and keys of bytes give the garbage collector nothing to walk


def render(tables: Iterable["memoryview[float]"], now: float) -> Iterator[bytes]:
    """Yields after every step, often nothing. The pieces, joined, are the page."""
    merged: dict[str, dict[bytes, Values]] = {name: {} for name in FAMILIES}
    for cells in tables:
        for number, (key, at, width) in enumerate(rows(cells), 1):
            family = FAMILIES[key.partition(b"\0")[0].decode()]
            _merge(family, merged[family.name], key, tuple(cells[at : at + width]), now)
            if number % _STEP == 0:
                yield b""
    for family in FAMILIES.values():
        series = iter(merged.pop(family.name).items())
        first = True
        while some := list(islice(series, _STEP // (len(family.buckets) + 1))):
            text = generate_latest(_Part(family, some))
            yield text if first else text.split(b"\n", 2)[2]  # HELP and TYPE come once
            first = False


def _merge(family: Family, series: dict[bytes, Values], key: bytes, values: Values, now: float) -> None:
    if family.kind == "gauge" and values[EXPIRES_AT] <= now:
        return
    earlier = series.get(key)
    if earlier is None:
        series[key] = values
    elif family.kind != "gauge":
        series[key] = tuple(map(add, earlier, values))
    elif family.merge is not None:
        series[key] = (family.merge(earlier[VALUE], values[VALUE]),)
    elif values[SET_AT] > earlier[SET_AT]:
        series[key] = values


@dataclass
class _Part:
    """A collector of a few of one family's series."""

    family: Family
    series: list[tuple[bytes, Values]]

    def collect(self) -> Iterator[Metric]:
        family = self.family
        metric = Metric(family.name.removesuffix("_total"), family.help, family.kind)
        for key, values in self.series:
            labels = dict(zip(family.labels, parse_key(key)[1], strict=True))
            if family.kind == "histogram":
                _add_histogram(metric, family, labels, values)
            else:
                metric.add_sample(family.name, labels, values[VALUE] / family.units)
        yield metric


def _add_histogram(metric: Metric, family: Family, labels: dict[str, str], values: Values) -> None:
    counts = list(accumulate(values[1:]))
    for text, count in zip((*map(str, family.buckets), "+Inf"), counts, strict=True):
        metric.add_sample(f"{family.name}_bucket", {**labels, "le": text}, count)
    metric.add_sample(f"{family.name}_count", labels, counts[-1])
    metric.add_sample(f"{family.name}_sum", labels, values[0])
