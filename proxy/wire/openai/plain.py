"""Nearly every chunk is a little text for one choice and nothing else. This reads just that, in one pass."""

import msgspec
from msgspec import Raw, Struct


class _Delta(Struct, frozen=True, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: None = None
    tool_calls: None = None
    function_call: None = None


class _Entry(Struct, gc=False):
    index: int = 0
    delta: _Delta = _Delta()
    text: str | None = None
    message: None = None
    finish_reason: None = None


class _Chunk(Struct, gc=False):
    choices: tuple[_Entry]
    usage: Raw = Raw()
    error: None = None


_decode = msgspec.json.Decoder(_Chunk).decode


def read_plain(payload: bytes) -> tuple[int, bytes, bytes, bytes] | None:
    """The choice's index, its text and reasoning, and the bytes of `usage`. None if the chunk says anything more."""
    try:
        chunk = _decode(payload)
    except (ValueError, RecursionError):
        return None
    [entry] = chunk.choices
    delta = entry.delta
    text, reasoning = delta.content or entry.text or "", delta.reasoning_content or delta.reasoning or ""
    return (entry.index, text.encode(), reasoning.encode(), bytes(chunk.usage)) if text or reasoning else None
