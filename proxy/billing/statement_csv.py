"""Statements as CSV. The names of its columns are a contract with users' scripts."""

import json
from collections.abc import Iterator, Sequence

from proxy.billing.formats import Exact, Row, comma_separated
from proxy.billing.lines import Line
from proxy.billing.statements import Statement

_COLUMNS = (
    *("tenant", "month", "group", "model", "item", "late", "quantity", "unit", "unit_price", "amount", "currency"),
    *("total", "rounded_total", "closed", "digest", "metadata"),
)


def as_csv(statements: Sequence[Statement]) -> Iterator[str]:
    return comma_separated(_COLUMNS, (_row(each, line) for each in statements for line in each.lines))


def _row(statement: Statement, line: Line) -> Row:
    return (
        *(statement.tenant, statement.month, line.group, line.model, line.item, line.late, line.quantity, line.unit),
        *(line.unit_price and Exact(line.unit_price), Exact(line.amount), statement.currency),
        *(Exact(statement.total), Exact(statement.rounded_total), statement.closed, statement.digest),
        json.dumps(statement.metadata, ensure_ascii=False),
    )
