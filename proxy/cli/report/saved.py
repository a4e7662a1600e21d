"""Reading back statements and records that a command or a route wrote as JSON."""

import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import click
import msgspec

from proxy.billing.exports import DECIMALS, ExportedRecord, imported
from proxy.billing.formats import printable
from proxy.billing.statements import Statement
from proxy.usage import Record

_decode = json.JSONDecoder(parse_float=Decimal).decode


def statements(path: Path) -> list[Statement]:
    found = []
    for place, fields in _objects(path):
        try:
            found.append(msgspec.convert(fields, Statement))
        except ValueError as error:
            raise _unreadable(place, f"is not a statement: {error}") from None
    if not found:
        raise _unreadable(str(path), "holds no statement")
    return found


def records(path: Path) -> Iterator[Record]:
    for place, fields in _objects(path):
        try:
            if isinstance(fields, dict):  # a command writes these as numbers, and a route as strings
                fields |= {name: str(fields[name]) for name in DECIMALS if fields.get(name) is not None}
            yield imported(msgspec.convert(fields, ExportedRecord))
        except ValueError as error:
            raise _unreadable(place, f"is not a record: {error}") from None


def _objects(path: Path) -> Iterator[tuple[str, Any]]:
    """From JSON Lines, read a line at a time, or from one JSON value: an object, a list, or a route's page."""
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))  # PowerShell's `>` writes UTF-16
        with path.open(encoding=encoding) as text:
            for place, value in _values(path, text):
                listed = value.get("data", [value]) if isinstance(value, dict) else value
                yield from ((place, each) for each in (listed if isinstance(listed, list) else [listed]))
    except OSError as error:
        raise _unreadable(str(path), f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise _unreadable(str(path), "is not UTF-8 text") from None


def _values(path: Path, text: Iterator[str]) -> Iterator[tuple[str, Any]]:
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    for count, (number, line) in enumerate(lines):
        if count == 0 and line.strip() in ("[", "{", "[{"):
            line = "".join(chain([line], text))
        try:
            value = _decode(line)
        except (ValueError, RecursionError) as error:
            at = number + getattr(error, "lineno", 1) - 1 if line.count("\n") > 1 else number
            raise _unreadable(f"{path}:{at}", "is not JSON. Export it with --format json or jsonl") from None
        yield f"{path}:{number}" if line.count("\n") <= 1 else str(path), value


def _unreadable(place: str, why: str) -> click.ClickException:
    return click.ClickException("Verification failed.\n" + printable(f"{place}: {why}."))
