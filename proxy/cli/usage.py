"""`tallygate usage`: reports from the ledger, whether or not the server is running.

Standard output holds the report and nothing else. Notes and progress go to standard error.
"""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import tzinfo
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import click

from proxy.cli.options import storage_settings
from proxy.cli.report import periods, views
from proxy.cli.report.formats import FORMATS, printable
from proxy.config import ConfigError
from proxy.ledger import ArchiveError, LedgerError, Reader, Selection, Snapshot
from proxy.ledger.calendar import local_time
from proxy.ledger.sums import END_OF_TIME_MS, QUARTER_MS
from proxy.usage import Record

_GROUPS = (*views.NAMES, *views.UNITS)
_LINES_A_WRITE = 500
_LONG_EXPORT_ROWS = 20_000


@dataclass(frozen=True)
class Options:
    config: Path | None
    data_dir: Path | None
    period: str | None
    since: str | None
    until: str | None
    by: Sequence[str]
    tenant: Sequence[str]
    key: Sequence[str]
    model: Sequence[str]
    upstream: Sequence[str]
    records: bool
    id: str | None
    drift: bool
    local: bool
    format: str


def _groups(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> list[str]:
    names = [name.removesuffix("_id") for value in values for name in value.lower().replace(",", " ").split()]
    for name in names:
        if name not in _GROUPS:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(_GROUPS)}.")
    return list(dict.fromkeys(names))


@click.command("usage", epilog=f"WHEN is like {periods.EXAMPLES}, in the config's time_zone.")
@click.option("--config", "-c", type=click.Path(path_type=Path), help="The server's config. Without it, read ./data.")
@click.option("--data-dir", type=Path, metavar="FOLDER", help="The ledger's folder, if the server was given one.")
@click.option("--period", metavar="WHEN", help="The whole of this period.")
@click.option("--since", metavar="WHEN", help="From the start of this.")
@click.option("--until", metavar="WHEN", help="Up to the start of this, which is left out.")
@click.option("--by", multiple=True, callback=_groups, help=f"Any of {', '.join(_GROUPS)}. [default: tenant,model]")
@click.option("--tenant", multiple=True, help="Only this tenant. Each filter may be repeated.")
@click.option("--key", multiple=True, metavar="KEY_ID", help="Only the key with this fingerprint.")
@click.option("--model", multiple=True, help="Only this model.")
@click.option("--upstream", multiple=True, help="Only this upstream.")
@click.option("--records", is_flag=True, help="One row for each request, oldest first.")
@click.option("--id", metavar="ID", help="The one record with this x-tallygate-id.")
@click.option("--drift", is_flag=True, help="The audit: each server's counts beside our recount.")
@click.option("--local", is_flag=True, help="Read this replica's file, not PostgreSQL.")
@click.option("--format", type=click.Choice(list(FORMATS), case_sensitive=False), default="table", show_default=True)
def command(**given: Any) -> None:
    """Report tokens and cost from the ledger."""
    options = Options(**given)
    _check_combination(options)
    try:
        config = storage_settings(options.config)
        zone = config.zone
        selection = _selection(options, zone)
        data_dir = options.data_dir or config.data_dir
        reader = Reader(data_dir, None if options.local else config.ledger.postgres)
        with closing(reader), reader.snapshot() as snapshot:
            if not snapshot.exists:
                _note(f"There is no ledger in {data_dir.absolute()}: nothing has been served from there.")
            elif not options.drift:
                for hint in _unknown_names(snapshot, selection):
                    _note(hint)
            view = _view(snapshot, selection, options, zone)
            if options.format == "table" and options.id is None:
                _note(_heading(selection, zone, None if options.drift else config.currency))
            _write(FORMATS[options.format](*view))
    except ArchiveError as error:
        raise click.ClickException(f"{error} --local reads this replica's records alone.") from error
    except (ConfigError, LedgerError) as error:
        raise click.ClickException(str(error)) from error


def _unknown_names(snapshot: Snapshot, selection: Selection) -> Iterator[str]:
    """A mistyped filter gives the same report as an idle tenant does."""
    for column, names in selection.only.items():
        in_period = snapshot.totals(Selection(selection.since_ms, selection.until_ms, {column: names}), [column])
        if idle := [name for name in names if (name,) not in in_period]:
            known = [name for (name,) in snapshot.totals(Selection(), [column])]
            for name in (name for name in idle if name not in known):
                meant = [each for each in known if each.lower() == name.lower()] or get_close_matches(name, known)
                yield f"No record has the {column} {name!r}." + (f" Did you mean {meant[0]!r}?" if meant else "")


def _check_combination(options: Options) -> None:
    reports = {"--by": options.by, "--records": options.records and options.id is None, "--drift": options.drift}
    chosen = [name for name, given in {**reports, "--id": options.id is not None}.items() if given]
    if len(chosen) > 1:
        raise click.UsageError(f"{chosen[0]} and {chosen[1]} are different reports. Choose one.")
    if options.period is not None and (options.since is not None or options.until is not None):
        raise click.UsageError("Give --period, or --since and --until, but not both.")
    if options.drift and (options.tenant or options.key):
        raise click.UsageError("The audit is kept by upstream and model, not by tenant or key.")


def _selection(options: Options, zone: tzinfo) -> Selection:
    now_ms = time.time_ns() // 10**6

    def parse(option: str, text: str) -> tuple[int, int]:
        try:
            start, end = periods.parse(text, now_ms, zone)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint=option) from error
        return min(max(start, 0), END_OF_TIME_MS), min(max(end, 0), END_OF_TIME_MS)

    since = 0 if options.since is None else parse("--since", options.since)[0]
    until = END_OF_TIME_MS if options.until is None else parse("--until", options.until)[0]
    if options.period is not None:
        since, until = parse("--period", options.period)
    if since >= until:
        raise click.UsageError(
            "The period is empty. --since and --until each mean the start of what they name; "
            "for a whole day or month, use --period 2026-12-01 or --period 2026-12."
        )
    only = {"tenant": options.tenant, "key_id": options.key, "model": options.model, "upstream": options.upstream}
    return Selection(since, until, {column: names for column, names in only.items() if names})


def _view(snapshot: Snapshot, selection: Selection, options: Options, zone: tzinfo) -> views.View:
    for_people = options.format == "table"
    dropped = snapshot.dropped_before_ms
    retention = f"Retention has dropped the records from before {_moment(dropped, zone)}"
    if options.id is not None:
        if record := snapshot.record(options.id.strip()):
            return views.one_record(record, for_people=for_people)
        hint = f"{retention}." if dropped else "A request has one once it ends, unless the proxy refused it."
        raise click.ClickException(f"No record has the id {options.id!r}. {hint}")
    if options.drift:
        return views.drift(snapshot, selection, for_people=for_people)
    if options.records:
        if selection.since_ms < dropped:
            _note(f"{retention}. Their totals are kept.")
        return views.records(_export(snapshot, selection), for_people=for_people)
    if any(edge < dropped and edge % QUARTER_MS for edge in (selection.since_ms, selection.until_ms)):
        _note(f"{retention}, so times before that are rounded up to a quarter hour.")
    return views.totals(snapshot, selection, options.by or ("tenant", "model"), zone, for_people=for_people)


def _export(snapshot: Snapshot, selection: Selection) -> Iterator[Record]:
    shown = sys.stderr.isatty() and not sys.stdout.isatty()  # rows on the terminal are their own progress
    kept = Selection(max(selection.since_ms, snapshot.dropped_before_ms), selection.until_ms, selection.only)
    expected = sum(totals.requests for totals in snapshot.totals(kept).values()) if shown else 0
    records = snapshot.records(selection)
    with click.progressbar(length=expected, label="Exporting", file=sys.stderr, hidden=not shown, show_pos=True) as bar:
        done = 0
        while page := list(islice(records, _LINES_A_WRITE)):
            yield from page
            bar.update(len(page))
            done += len(page)
            if done == _LONG_EXPORT_ROWS:
                os.nice(10)  # a server on this machine comes first


def _write(lines: Iterable[str]) -> None:
    rest = iter(lines)
    while text := "".join(islice(rest, _LINES_A_WRITE)):
        try:
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
            if isinstance(error, BrokenPipeError):  # as with `| head`
                sys.exit(0)
            raise click.ClickException(f"Cannot write the report: {error.strerror}.") from error


def _heading(selection: Selection, zone: tzinfo, currency: str | None) -> str:
    since = f"From {_moment(selection.since_ms, zone)}" if selection.since_ms else "From the first record"
    until = f"until {_moment(selection.until_ms, zone)}" if selection.until_ms < END_OF_TIME_MS else "until now"
    return f"{since} {until}" + (f", cost in {currency.upper()}" if currency else "")


def _moment(time_ms: int, zone: tzinfo) -> str:
    return f"{local_time(time_ms, zone):%Y-%m-%d %H:%M %Z}"


def _note(text: str) -> None:
    click.echo(printable(text), err=True)
