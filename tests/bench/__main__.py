"""Runs the chosen rows. Each round's figures go to standard error, and the tables to standard output."""

import gc
import os
import platform
import re
import resource
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import click
import uvloop

from tests.bench import report
from tests.bench.contenders import NAMES, Contender, prepare, upstream_server
from tests.bench.rows import ROWS, Line, Row
from tests.bench.work import Effort

OPEN_FILES = 16_384


class Run:
    def __init__(self, names: Sequence[str], rounds: int, effort: Effort) -> None:
        self.names, self.rounds, self.effort = names, rounds, effort
        self.results: list[tuple[Line, dict[str, float]]] = []
        self.failures: list[str] = []

    async def measure(self, title: str, row: Row) -> None:
        with (
            tempfile.TemporaryDirectory(prefix="tallygate-bench-") as folder,
            upstream_server(Path(folder)) as upstream,
        ):
            contenders = [Contender(name, upstream, Path(folder)) for name in self.names if name in row.contenders]
            taken = await self._alternate(title, row, contenders)
        columns = {name: list(zip(*rounds, strict=True)) for name, rounds in taken.items()}
        for place, line in enumerate(row.lines):
            figures = {name: line.summary(lines[place]) for name, lines in columns.items() if place < len(lines)}
            self.results.append((line, figures))

    async def _alternate(self, title: str, row: Row, contenders: Sequence[Contender]) -> dict[str, list[tuple]]:
        """A contender that fails is left out of the row."""
        taken: dict[str, list[tuple]] = {contender.name: [] for contender in contenders}
        async with AsyncExitStack() as stack:
            rounds = {
                contender.name: await stack.enter_async_context(aclosing(row.measure(contender, self.effort)))
                for contender in contenders
            }
            for _ in range(min(self.rounds, row.most_rounds or self.rounds)):
                for name in list(taken):
                    gc.collect()
                    try:
                        taken[name].append(await anext(rounds[name]))
                    except Exception as failure:  # noqa: BLE001
                        del taken[name]
                        self.failures.append(f"{name} on {title}")
                        outcome = "failed: " + "".join(traceback.format_exception_only(failure))
                    else:
                        outcome = ", ".join(map(report.amount, taken[name][-1], (line.unit for line in row.lines)))
                    print(f"{title:12}{name:17}{outcome}", file=sys.stderr)
        return taken


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


def some_of(choices: Sequence[str]) -> dict[str, object]:
    def parse(_: click.Context, __: click.Parameter, text: str | None) -> Sequence[str]:
        chosen = text.split(",") if text else choices
        if unknown := [name for name in chosen if name not in choices]:
            raise click.BadParameter(f"{unknown[0]} is not one of {', '.join(choices)}")
        return list(dict.fromkeys(chosen))

    return {"callback": parse, "metavar": "A,B", "help": f"Some of: {', '.join(choices)}. All by default."}


@click.command()
@click.option("--rows", **some_of(list(ROWS)))
@click.option("--contenders", **some_of(NAMES))
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1), help="Turns that each contender takes.")
@click.option("--smoke", is_flag=True, help="One round of small loads, to see that it runs. The figures mean nothing.")
def main(rows: Sequence[str], contenders: Sequence[str], rounds: int, smoke: bool) -> None:
    """Measure tallygate beside other proxies. Run it on a machine that is otherwise idle.

    A figure is the median of the rounds; a longest delay is the worst of them. A missed target is reported, and only
    a failure to measure is an error.
    """
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # unwinding ends the contenders
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard) if hard > 0 else OPEN_FILES), hard))
    versions = [f"{name} {version}" for name in contenders if (version := prepare(name))]
    run = Run(contenders, 1, Effort(0.1)) if smoke else Run(contenders, rounds, Effort())
    gc.disable()  # a collection here would look like a contender's delay, so they run between turns
    for title in rows:
        uvloop.run(run.measure(title, ROWS[title]))
    print("SMOKE RUN: the loads were small and the figures mean nothing." if smoke else f"Rounds: {rounds}.", end=" ")
    print(f"{'; '.join([machine(), *versions])}.\n")
    print(report.figures_table(run.results, contenders), report.targets_table(run.results), sep="\n\n")
    if run.failures:
        raise click.ClickException(f"could not measure {', '.join(run.failures)}")


if __name__ == "__main__":
    main()
