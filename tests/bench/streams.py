"""The bytes of a stream in each API: vLLM 0.35's, and Ollama 0.24's for its own.

A chat chunk's `created` is the monotonic clock in microseconds, so a client can tell how long it was on its way.
"""

import re
import time
from typing import NamedTuple

WORD = b" river"  # one token
FINGERPRINT = b',"system_fingerprint":"vllm-0.35.0-ed6f2d77"'
USAGE = b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"completion_tokens_details":null}'


class Script(NamedTuple):
    chunks: int = 0  # of text; 0 goes on until GET /release
    gap_ms: int = 0  # 0 writes all the text at once
    tokens_a_chunk: int = 1
    prompt_tokens: int = 0  # what to report; 0 reports no usage at all
    calls_a_tool: int = 0  # 1 writes a chat's text as a tool's arguments

    def __str__(self) -> str:
        return f"[[{' '.join(map(str, self))}]]"

    def usage(self, completion_tokens: int) -> bytes:
        prompt = self.prompt_tokens
        return USAGE % (prompt, prompt + completion_tokens, completion_tokens) if prompt else b""


class Api:
    """Writes one stream. `tokens` is the output so far, which at the end includes the end token."""

    path: str
    content_type = b"text/event-stream; charset=utf-8"
    last_event: bytes  # a part of it

    def __init__(self, script: Script, request: bytes) -> None:
        self.script = script

    def opening(self) -> list[bytes]:
        return []

    def piece(self, text: bytes, tokens: int) -> bytes:
        raise NotImplementedError

    def ending(self, tokens: int) -> list[bytes]:
        raise NotImplementedError


class Chunks(Api):
    path = "/v1/chat/completions"
    last_event = b"[DONE]\n\n"

    INCLUDE_USAGE = re.compile(rb'"include_usage": ?true')
    CONTINUOUS_USAGE = re.compile(rb'"continuous_usage_stats": ?true')
    EVENT = (
        b'data: {"id":"chatcmpl-80aba90369a7ea0a","object":"chat.completion.chunk","created":%d,"model":"smol",%b}\n\n'
    )
    CHOICE = (
        b'"choices":[{"index":0,"delta":{%b},"logprobs":null,"finish_reason":%b,"token_ids":null}]%b,'
        b'"kv_transfer_params":null'
    )
    CALL = (
        b'"content":null,"tool_calls":[{"id":"chatcmpl-tool-a9d78e511e009361","type":"function","index":0,'
        b'"function":{"name":"run"}}]'
    )
    ARGUMENTS = b'"content":null,"tool_calls":[{"index":0,"function":{"arguments":"%b"}}]'

    def __init__(self, script: Script, request: bytes) -> None:
        super().__init__(script, request)
        self.trailer = bool(script.prompt_tokens and self.INCLUDE_USAGE.search(request))
        self.running = bool(self.trailer and self.CONTINUOUS_USAGE.search(request))
        self.delta = self.ARGUMENTS if script.calls_a_tool else b'"content":"%b"'

    def opening(self) -> list[bytes]:
        role = self.chunk(b'"role":"assistant","content":""', 0)
        return [role, self.chunk(self.CALL, 0)] if self.script.calls_a_tool else [role]

    def piece(self, text: bytes, tokens: int) -> bytes:
        return self.chunk(self.delta % text, tokens)

    def ending(self, tokens: int) -> list[bytes]:
        reason = b'"tool_calls"' if self.script.calls_a_tool else b'"stop"'
        events = [self.chunk(b'"content":""', tokens, reason, b"" if self.trailer else FINGERPRINT)]
        if self.trailer:
            events.append(self.event(b'"choices":[]' + self.script.usage(tokens) + FINGERPRINT))
        return [*events, b"data: [DONE]\n\n"]

    def chunk(self, delta: bytes, tokens: int, reason: bytes = b"null", more: bytes = b"") -> bytes:
        return self.event(self.CHOICE % (delta, reason, (self.script.usage(tokens) if self.running else b"") + more))

    def event(self, members: bytes) -> bytes:
        return self.EVENT % (time.monotonic_ns() // 1000, members)


def named(kind: bytes, members: bytes = b"") -> bytes:
    return b'event: %b\ndata: {%b"type":"%b"}\n\n' % (kind, members and members + b",", kind)


class ResponseEvents(Api):
    """The closing events leave out the text that a real server repeats in them, so that a client can count words."""

    path = "/v1/responses"
    last_event = b"response.completed"

    RESPONSE = (
        b'"response":{"id":"resp_9fc2f2ee3474daaa","created_at":1798176118,"model":"smol","object":"response",'
        b'"output":[],"parallel_tool_calls":true,"tool_choice":"none","tools":[],"store":false,"status":"%b"%b}'
    )
    ITEM = (
        b'"item":{"id":"msg_92bf1cbfdb008da4","content":[],"role":"assistant","status":"%b","type":"message"},'
        b'"output_index":0'
    )
    ADDRESS = b'"content_index":0,"item_id":"msg_92bf1cbfdb008da4","output_index":0'

    def opening(self) -> list[bytes]:
        part = self.ADDRESS + b',"part":{"annotations":[],"text":"","type":"output_text"}'
        return [
            named(b"response.created", self.RESPONSE % (b"in_progress", b"")),
            named(b"response.output_item.added", self.ITEM % b"in_progress"),
            named(b"response.content_part.added", part),
        ]

    def piece(self, text: bytes, tokens: int) -> bytes:
        members = b'%b,"delta":"%b","logprobs":[],"sequence_number":%d' % (self.ADDRESS, text, tokens + 2)
        return named(b"response.output_text.delta", members)

    def ending(self, tokens: int) -> list[bytes]:
        prompt = self.script.prompt_tokens
        usage = b',"usage":{"input_tokens":%d,"output_tokens":%d,"total_tokens":%d}' % (prompt, tokens, prompt + tokens)
        return [
            named(b"response.output_item.done", self.ITEM % b"completed"),
            named(b"response.completed", self.RESPONSE % (b"completed", usage)),
        ]


class MessageEvents(Api):
    path = "/v1/messages"
    last_event = b"message_stop"

    def opening(self) -> list[bytes]:
        message = (
            b'"message":{"id":"chatcmpl-95770317392a96c9","type":"message","role":"assistant","content":[],'
            b'"model":"smol","stop_reason":null,"stop_sequence":null,%b}'
        )
        return [
            named(b"message_start", message % self.usage(0)),
            named(b"content_block_start", b'"content_block":{"type":"text","text":""},"index":0'),
        ]

    def piece(self, text: bytes, tokens: int) -> bytes:
        return named(b"content_block_delta", b'"delta":{"type":"text_delta","text":"%b"},"index":0' % text)

    def ending(self, tokens: int) -> list[bytes]:
        return [
            named(b"content_block_stop", b'"index":0'),
            named(b"message_delta", b'"delta":{"stop_reason":"end_turn","stop_sequence":null},' + self.usage(tokens)),
            named(b"message_stop"),
        ]

    def usage(self, tokens: int) -> bytes:
        return b'"usage":{"input_tokens":%d,"output_tokens":%d}' % (self.script.prompt_tokens, tokens)


class OllamaLines(Api):
    path = "/api/chat"
    content_type = b"application/x-ndjson"
    last_event = b'"done":true'

    LINE = (
        b'{"model":"smol","created_at":"2026-12-25T05:17:59.945227398Z",'
        b'"message":{"role":"assistant","content":"%b"},"done":%b}\n'
    )

    def piece(self, text: bytes, tokens: int) -> bytes:
        return self.LINE % (text, b"false")

    def ending(self, tokens: int) -> list[bytes]:
        counts = b'true,"done_reason":"stop","prompt_eval_count":%d,"eval_count":%d'
        return [self.LINE % (b"", counts % (self.script.prompt_tokens, tokens))]


BY_PATH = {api.path.encode(): api for api in (Chunks, ResponseEvents, MessageEvents, OllamaLines)}
