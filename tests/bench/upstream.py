"""An upstream that costs almost nothing, and whose bytes are shaped like vLLM 0.35's.

A request's Script is the start of its prompt, the one place that every proxy leaves alone. Only the two ends of a body
are kept. A chunk's `created` is the monotonic clock in microseconds, so a client can tell how long it was on its way.
"""

import asyncio
import json
import re
import sys
import time
from typing import NamedTuple

import uvloop

from tests.bench.messages import Messages

WORD = b" river"  # one token
BYTES_A_PROMPT_TOKEN = 5
ENDS_KEPT = 2048

SCRIPT = re.compile(rb"\[\[([\d ]+)\]\]")
INCLUDE_USAGE = re.compile(rb'"include_usage": ?true')
CONTINUOUS_USAGE = re.compile(rb'"continuous_usage_stats": ?true')
STREAM = re.compile(rb'"stream": ?true')

CARD = {"id": "smol", "object": "model", "created": 0, "owned_by": "vllm", "max_model_len": 1 << 20}
PAGES = {b"/health": b"{}", b"/v1/models": json.dumps({"object": "list", "data": [CARD]}).encode()}
HEAD = b"HTTP/1.1 %b\r\ndate: Fri, 01 Jan 2027 00:00:00 GMT\r\nserver: uvicorn\r\ncontent-type: %b\r\n%b\r\n\r\n"
STREAM_HEAD = HEAD % (b"200 OK", b"text/event-stream; charset=utf-8", b"transfer-encoding: chunked")
EVENT = b'data: {"id":"chatcmpl-80aba90369a7ea0a","object":"chat.completion.chunk","created":%d,"model":"smol",%b}\n\n'
ROLE = (
    b'"choices":[{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}]%b,'
    b'"prompt_token_ids":null,"prompt_text":null'
)
DELTA = (
    b'"choices":[{"index":0,"delta":{"content":"%b"},"logprobs":null,"finish_reason":%b,"token_ids":null}]%b,'
    b'"kv_transfer_params":null'
)
FINGERPRINT = b',"system_fingerprint":"vllm-0.35.0-ed6f2d77"'
USAGE = b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"completion_tokens_details":null}'
WHOLE = (
    b'{"id":"chatcmpl-80aba90369a7ea0a","object":"chat.completion","created":1798176092,"model":"smol","choices":[{'
    b'"index":0,"message":{"role":"assistant","content":"%b","refusal":null,"annotations":null,"audio":null,'
    b'"function_call":null,"tool_calls":[],"reasoning":null},"logprobs":null,"finish_reason":"stop",'
    b'"stop_reason":null,"token_ids":null}],"service_tier":null%b,"prompt_logprobs":null,"prompt_token_ids":null,'
    b'"kv_transfer_params":null}'
)


class Script(NamedTuple):
    chunks: int = 0  # of text; 0 goes on until GET /release
    gap_ms: int = 0  # 0 writes all the text at once
    tokens_a_chunk: int = 1
    prompt_tokens: int = 0  # what to report; 0 reports no usage at all

    def __str__(self) -> str:
        return f"[[{' '.join(map(str, self))}]]"

    def usage(self, completion_tokens: int) -> bytes:
        prompt = self.prompt_tokens
        return USAGE % (prompt, prompt + completion_tokens, completion_tokens) if prompt else b""


def event(fields: bytes) -> bytes:
    return chunk(EVENT % (time.monotonic_ns() // 1000, fields))


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Stream:
    """The first token goes out with the headers; the last chunk of text is followed by one for the end token."""

    released_at = 0.0

    def __init__(self, transport: asyncio.Transport, script: Script, request: bytes) -> None:
        self.transport, self.script = transport, script
        self.loop = asyncio.get_running_loop()
        self.began = self.loop.time()
        self.trailer = bool(script.prompt_tokens and INCLUDE_USAGE.search(request))
        self.running = bool(self.trailer and CONTINUOUS_USAGE.search(request))
        self.text = WORD * script.tokens_a_chunk
        self.sent = 0
        at_once = 1 if script.gap_ms else script.chunks
        self.send(STREAM_HEAD, event(ROLE % self.running_usage(0)), *(self.next_text() for _ in range(at_once)))

    def running_usage(self, completion_tokens: int) -> bytes:
        return self.script.usage(completion_tokens) if self.running else b""

    def next_text(self) -> bytes:
        self.sent += 1
        return event(DELTA % (self.text, b"null", self.running_usage(self.sent * self.script.tokens_a_chunk)))

    def send(self, *pieces: bytes) -> None:
        self.transport.write(b"".join(pieces))
        self.loop.call_at(self.began + self.sent * self.script.gap_ms / 1000, self.step)

    def step(self) -> None:
        if self.transport.is_closing():
            return
        if self.sent == self.script.chunks or self.began < Stream.released_at:
            self.end()
        else:
            self.send(self.next_text())

    def end(self) -> None:
        tokens = self.sent * self.script.tokens_a_chunk + 1
        events = [event(DELTA % (b"", b'"stop"', self.running_usage(tokens) + (b"" if self.trailer else FINGERPRINT)))]
        if self.trailer:
            events.append(event(b'"choices":[]' + self.script.usage(tokens) + FINGERPRINT))
        self.transport.writelines([*events, chunk(b"data: [DONE]\n\n"), chunk(b"")])


class Connection(Messages):
    def on_head(self, head: bytes) -> None:
        self.path = head.split(b" ", 2)[1]
        self.first = self.last = b""
        self.length = 0

    def on_body(self, piece: bytes) -> None:
        self.length += len(piece)
        if len(self.first) < ENDS_KEPT:
            self.first += piece[:ENDS_KEPT]
        self.last = (self.last + piece[-ENDS_KEPT:])[-ENDS_KEPT:]

    def on_end(self) -> None:
        if self.path == b"/v1/chat/completions":
            self.chat(self.first + self.last)
        elif self.path == b"/tokenize":
            count = self.first.count(WORD) if WORD * 2 in self.first else self.length // BYTES_A_PROMPT_TOKEN
            self.answer(b'{"count":%d,"tokens":[%b]}' % (count, (b"7," * count)[:-1]))
        elif self.path == b"/release":
            Stream.released_at = asyncio.get_running_loop().time()
            self.answer(b"{}")
        elif self.path in PAGES:
            self.answer(PAGES[self.path])
        else:
            self.answer(b'{"detail":"Not Found"}', b"404 Not Found")

    def chat(self, request: bytes) -> None:
        script = Script(*map(int, SCRIPT.search(request)[1].split()))
        if STREAM.search(request):
            Stream(self.transport, script, request)
        else:
            tokens = script.chunks * script.tokens_a_chunk
            self.answer(WHOLE % (WORD * tokens, FINGERPRINT + script.usage(tokens + 1)))

    def answer(self, body: bytes, status: bytes = b"200 OK") -> None:
        self.transport.write(HEAD % (status, b"application/json", b"content-length: %d" % len(body)) + body)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
