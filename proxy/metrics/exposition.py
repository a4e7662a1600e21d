"""Tables in, Prometheus's text format out, in steps of about a millisecond at most.

Counters and histograms of several tables add up. Gauges merge as their family says, and expired ones are left out.
Wording a series' name and labels is most of the work and never changes, so prometheus_client does it once a series.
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

_STEP = 50  # rows read, or lines written

Values = tuple[float, ...]  # tuples of floats and keys of bytes give the garbage collector nothing to walk
Templates = dict[bytes, bytes]  # a row's key -> its lines, with %r for each value. Bounded as the tables are


def render(tables: Iterable["memoryview[float]"], now: float, templates: Templates) -> Iterator[bytes]:
    """Yields after every step, often nothing. The pieces, joined, are the page."""
    merged: dict[str, dict[bytes, Values]] = {name: {} for name in FAMILIES}
    for cells in tables:
        for number, (key, at, width) in enumerate(rows(cells), 1):
            family = FAMILIES[key.partition(b"\0")[0].decode()]
            _merge(family, merged[family.name], key, tuple(cells[at : at + width]), now)
            if number % _STEP == 0:
                yield b""
    for family in FAMILIES.values():
        if series := merged.pop(family.name):
            yield generate_latest(_Wording(family))
            yield from _lines(family, iter(series.items()), templates)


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


def _lines(family: Family, series: Iterator[tuple[bytes, Values]], templates: Templates) -> Iterator[bytes]:
    while some := list(islice(series, _STEP // (len(family.buckets) + 1))):
        templates.update({key: _template(family, key) for key, _ in some if key not in templates})
        yield b"".join(templates[key] % _shown(family, values) for key, values in some)


def _shown(family: Family, values: Values) -> Values:
    if family.kind != "histogram":
        return (values[VALUE] / family.units,)
    counts = tuple(accumulate(values[1:]))
    return (*counts, counts[-1], values[0])


def _template(family: Family, key: bytes) -> bytes:
    _help, _type, samples = generate_latest(_Wording(family, key)).split(b"\n", 2)
    return samples.replace(b"%", b"%%").replace(b" 0.0\n", b" %r\n")


@dataclass
class _Wording:
    """A collector of a family with no series, or with one whose values are zero."""

    family: Family
    key: bytes | None = None

    def collect(self) -> Iterator[Metric]:
        family = self.family
        metric = Metric(family.name.removesuffix("_total"), family.help, family.kind)
        if self.key is not None:
            labels = dict(zip(family.labels, parse_key(self.key)[1], strict=True))
            for suffix, more in _samples(family):
                metric.add_sample(family.name + suffix, labels | more, 0)
        yield metric


def _samples(family: Family) -> list[tuple[str, dict[str, str]]]:
    if family.kind != "histogram":
        return [("", {})]
    bounds = (*map(str, family.buckets), "+Inf")
    return [*(("_bucket", {"le": bound}) for bound in bounds), ("_count", {}), ("_sum", {})]
