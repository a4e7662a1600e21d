"""Nearly every chunk is a little text for the first choice and nothing else. Any other fails to decode as one."""

from typing import Literal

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
    index: Literal[0] = 0
    delta: _Delta = _Delta()
    text: str | None = None
    message: None = None
    finish_reason: None = None


class PlainChunk(Struct, gc=False):
    choices: tuple[_Entry]
    usage: Raw = Raw()
    error: None = None


decode_plain = msgspec.json.Decoder(PlainChunk).decode
