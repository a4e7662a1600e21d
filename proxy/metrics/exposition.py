"""Tables in, Prometheus's text format out, in steps of about a millisecond at most.

Counters and histograms of several tables add up. Gauges merge as their family says, and expired ones are left out.
prometheus_client words each family once, as a template. It is too slow to word each series of 50,000 tenants.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice
from operator import add

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from proxy.metrics.catalog import FAMILIES, Family
from proxy.metrics.instruments import EXPIRES_AT, SET_AT, VALUE
from proxy.metrics.table import rows

_STEP = 50  # rows read, or lines written
_TO_FORMAT = str.maketrans({"{": "{{", "}": "}}", "<": "{", ">": "}"})

Values = tuple[float, ...]  # tuples of floats and keys of bytes give the garbage collector nothing to walk


def render(tables: Iterable["memoryview[float]"], now: float) -> Iterator[bytes]:
    """Yields after every step, often nothing. The pieces, joined, are the page."""
    merged: dict[bytes, tuple[Family, dict[bytes, Values]]] = {
        name.encode(): (family, {}) for name, family in FAMILIES.items()
    }
    for cells in tables:
        for number, (key, at, width) in enumerate(rows(cells), 1):
            name, _, labels = key.partition(b"\0")
            family, series = merged[name]
            _merge(family, series, labels, (cells[at],) if width == 1 else tuple(cells[at : at + width]), now)
            if number % _STEP == 0:
                yield b""
    for name in list(merged):
        family, series = merged.pop(name)
        if series:
            yield from _lines(family, iter(series.items()))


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


def _lines(family: Family, series: Iterator[tuple[bytes, Values]]) -> Iterator[bytes]:
    heading, template = _wording(family)
    yield heading
    while some := list(islice(series, _STEP // (len(family.buckets) + 1))):
        lines = [template.format(*_shown(family, values), *_label_values(labels)) for labels, values in some]
        yield "".join(lines).encode()


def _label_values(labels: bytes) -> list[str]:
    return labels.decode().replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"").split("\0")


def _shown(family: Family, values: Values) -> Values:
    if family.kind != "histogram":
        return (values[VALUE] / family.units,)
    counts = tuple(accumulate(values[1:]))
    return (*counts, counts[-1], values[0])


@cache
def _wording(family: Family) -> tuple[bytes, str]:
    """A family's heading, and a format for one series' lines that takes their values and then the labels' values."""
    help_line, type_line, *lines = generate_latest(_Blank(family)).decode().splitlines(keepends=True)
    template = "".join(line.removesuffix("0.0\n") + f"<{number}>\n" for number, line in enumerate(lines))
    return (help_line + type_line).encode(), template.translate(_TO_FORMAT)


@dataclass
class _Blank:
    """A collector of one series, whose labels are numbered blanks."""

    family: Family

    def collect(self) -> Iterator[Metric]:
        family, samples = self.family, _samples(self.family)
        metric = Metric(family.name.removesuffix("_total"), family.help, family.kind)
        labels = {name: f"<{number}>" for number, name in enumerate(family.labels, len(samples))}
        for suffix, more in samples:
            metric.add_sample(family.name + suffix, labels | more, 0)
        yield metric


def _samples(family: Family) -> list[tuple[str, dict[str, str]]]:
    if family.kind != "histogram":
        return [("", {})]
    bounds = (*map(str, family.buckets), "+Inf")
    return [*(("_bucket", {"le": bound}) for bound in bounds), ("_count", {}), ("_sum", {})]
