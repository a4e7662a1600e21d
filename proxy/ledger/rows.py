"""Records as rows that both SQLite and PostgreSQL are sure to accept.

Different names stay different, so one tenant's rows can never become another's.
A cost is three digits in base 10^9. Each is summed by itself, so no sum is rounded and none overflows 64 bits.
"""

import hashlib
import logging
import re
import uuid
from typing import Any

from proxy.usage import Audit, Outcome, Reason, Record, Source

log = logging.getLogger(__name__)

Row = tuple[Any, ...]

NAMES = ("tenant", "key_id", "model", "upstream", "endpoint", "tally")  # what totals are kept by
RECORD_COLUMNS = (
    *("id", "time_ms", "tenant", "key_id", "model", "upstream", "endpoint", "stream", "status", "outcome"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens", "audio_ms"),
    *("prompt_source", "completion_source", "reported_prompt_tokens", "reported_completion_tokens", "reason"),
    *("cost_millions", "cost_millis", "cost_picos", "ttft_ms", "duration_ms", "tally"),
)
AUDIT_COLUMNS = (
    *("id", "time_ms", "upstream", "model"),
    *("reported_prompt_tokens", "recounted_prompt_tokens", "reported_completion_tokens", "recounted_completion_tokens"),
)
COLUMNS = {"records": RECORD_COLUMNS, "audits": AUDIT_COLUMNS}

MAX_NAME_BYTES = 400  # all of NAMES must fit in one PostgreSQL index entry
MAX_NUMBER = 2**44  # half a million of these still sum within 64 bits
_COST_BASE = 10**9

_ESCAPE = "\ufffd"
_UNSTORABLE = re.compile("[\0\ud800-\udfff\ufffd]")
_ESCAPED = re.compile("\ufffd([0-9a-f]{4})")
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
_SOURCES = {source.value: source for source in Source}
_REASONS = {reason.value: reason for reason in Reason}
_WORDS = {word: word for word in (*_OUTCOMES, *_SOURCES, *_REASONS)}  # to plain str, which sqlite3 binds faster


def stored_name(name: str) -> str:
    """Escape NUL and lone surrogates. An overlong name keeps its start and ends in a hash of the whole."""
    if name.isascii() and len(name) <= MAX_NAME_BYTES and "\0" not in name:
        return name
    escaped = _UNSTORABLE.sub(lambda found: f"{_ESCAPE}{ord(found[0]):04x}", name[: MAX_NAME_BYTES + 1])
    encoded = escaped.encode()
    if len(encoded) <= MAX_NAME_BYTES:
        return escaped
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{encoded[: MAX_NAME_BYTES - 40].decode(errors='ignore')}{_ESCAPE}~{digest}"


def original_name(stored: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), stored) if _ESCAPE in stored else stored


def joined_cost(millions: int, millis: int, picos: int) -> int:
    return (millions * _COST_BASE + millis) * _COST_BASE + picos


def _number(value: int) -> int:
    if value.__class__ is int and -MAX_NUMBER <= value <= MAX_NUMBER:
        return value
    bounded = int(max(-MAX_NUMBER, min(value, MAX_NUMBER)))
    log.warning("a number that the ledger cannot hold is stored as %d", bounded)
    return bounded


def record_row(record: Record) -> Row:
    rest, picos = divmod(int(record.cost_picos), _COST_BASE)
    millions, millis = divmod(rest, _COST_BASE)
    return (
        stored_name(record.id),
        _number(record.time_ms),
        stored_name(record.tenant),
        stored_name(record.key_id),
        stored_name(record.model),
        stored_name(record.upstream),
        stored_name(record.endpoint),
        1 if record.stream else 0,
        _number(int(record.status)),
        _WORDS[record.outcome],
        _number(record.prompt_tokens),
        _number(record.completion_tokens),
        _number(record.cached_tokens),
        _number(record.reasoning_tokens),
        _number(record.audio_ms),
        _WORDS[record.prompt_source],
        _WORDS[record.completion_source],
        None if record.reported_prompt_tokens is None else _number(record.reported_prompt_tokens),
        None if record.reported_completion_tokens is None else _number(record.reported_completion_tokens),
        None if record.reason is None else _WORDS[record.reason],
        _number(millions),
        millis,
        picos,
        None if record.ttft_ms is None else _number(record.ttft_ms),
        _number(record.duration_ms),
        stored_name(record.tally),
    )


def row_record(row: Row) -> Record:
    return Record(
        id=original_name(row[0]),
        time_ms=row[1],
        tenant=original_name(row[2]),
        key_id=original_name(row[3]),
        model=original_name(row[4]),
        upstream=original_name(row[5]),
        endpoint=original_name(row[6]),
        stream=bool(row[7]),
        status=row[8],
        outcome=_OUTCOMES[row[9]],
        prompt_tokens=row[10],
        completion_tokens=row[11],
        cached_tokens=row[12],
        reasoning_tokens=row[13],
        audio_ms=row[14],
        prompt_source=_SOURCES[row[15]],
        completion_source=_SOURCES[row[16]],
        reported_prompt_tokens=row[17],
        reported_completion_tokens=row[18],
        reason=_REASONS.get(row[19]),
        cost_picos=joined_cost(row[20], row[21], row[22]),
        ttft_ms=row[23],
        duration_ms=row[24],
        tally=original_name(row[25]),
    )


def audit_row(audit: Audit) -> Row:
    return (
        f"{_number(audit.time_ms):012x}{uuid.uuid4().hex[-16:]}",
        _number(audit.time_ms),
        stored_name(audit.upstream),
        stored_name(audit.model),
        _number(audit.reported_prompt_tokens),
        _number(audit.recounted_prompt_tokens),
        _number(audit.reported_completion_tokens),
        _number(audit.recounted_completion_tokens),
    )


def from_json(table: str) -> str:
    """SQLite expressions that unpack a row of this table from the JSON array in a column named `value`."""
    return ", ".join(f"json_extract(value, '$[{index}]') AS {name}" for index, name in enumerate(COLUMNS[table]))
