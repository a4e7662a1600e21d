"""The figures, and the targets with their verdicts, as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from tests.bench.contenders import RELAY
from tests.bench.rows import Line, Target

Results = Sequence[tuple[Line, Mapping[str, float]]]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def amount(value: float, unit: str) -> str:
    return f"{number(value)} {unit}".strip()


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figures_table(results: Results, contenders: Sequence[str]) -> str:
    def cell(line: Line, figures: Mapping[str, float], name: str) -> str:
        if name not in figures:
            return ""
        relative = name != RELAY and figures.get(RELAY) and any(target.baseline for target in line.targets)
        ratio = f" ({number(figures[name] / figures[RELAY])} ×)" if relative else ""
        return amount(figures[name], line.unit) + ratio

    rows = [[line.work, *(cell(line, figures, name) for name in contenders)] for line, figures in results if figures]
    return table(["Work (× the bare relay)", *contenders], rows)


def in_terms_of(target: Target, value: float, unit: str) -> str:
    if not target.baseline:
        return amount(value, unit)
    if target.bound < 0.5 and value > 0:
        return f"1/{number(round(1 / value, 1))} of {target.baseline}"
    return f"{number(value)} × {target.baseline}"


def targets_table(results: Results) -> str:
    rows = [
        [
            line.work,
            target.subject,
            f"at most {in_terms_of(target, target.bound, line.unit)}",
            in_terms_of(target, measured, line.unit),
            "met" if measured <= target.bound else "**missed**",
        ]
        for line, figures in results
        for target in line.targets
        if (measured := target.measured(figures)) is not None
    ]
    return table(["Work", "Of", "Target", "Measured", "Verdict"], rows)
