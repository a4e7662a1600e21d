"""One section by itself, as the management API takes and gives it: read by the file's rules, and written back."""

from datetime import date
from decimal import Decimal
from typing import Any, TypeVar

from pydantic import ValidationError

from proxy.config.problems import dotted, from_validation
from proxy.config.schema import Section

S = TypeVar("S", bound=Section)

_MOST_LISTED = 10


class SectionError(ValueError):
    """Its str() names each field that is wrong, and never a value."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field  # the first of them


def read_section(kind: type[S], written: object) -> S:
    try:
        return kind.model_validate(written)
    except ValidationError as error:
        found = [(dotted(each.path, kind), each.message) for each in from_validation(error, kind)[:_MOST_LISTED]]
    raise SectionError("\n".join(": ".join(filter(None, each)) for each in found), found[0][0])


def as_written(section: Section) -> dict[str, Any]:
    """The keys that were set, as JSON that `read_section` reads back. Money is text."""
    fields = type(section).model_fields
    # A null is a key left out, so a None that was set can only have been written as `unlimited`.
    return {
        field.alias or key: "unlimited" if (value := getattr(section, key)) is None else _plain(value)
        for key, field in fields.items()
        if key in section.model_fields_set
    }


def _plain(value: object) -> object:
    match value:
        case Section():
            return as_written(value)
        case dict():
            return {key: _plain(each) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
        case Decimal():
            return f"{value:f}"
        case date():
            return value.isoformat()
    return value
