"""An upstream that costs almost nothing, and whose bytes are shaped like vLLM 0.35's.

A request's Script is the start of its prompt, the one place that every proxy leaves alone. Only the two ends of a body
are kept. Under /ollama it lists its model as Ollama does.
"""

import asyncio
import json
import re
import sys
from functools import lru_cache

import uvloop

from tests.bench.messages import Messages
from tests.bench.streams import BY_PATH, FINGERPRINT, WORD, Api, Script

BYTES_A_PROMPT_TOKEN = 5
ENDS_KEPT = 64 * 1024  # together all of an agent's turn, whose members some proxies reorder

SCRIPT = re.compile(rb"\[\[([\d ]+)\]\]")
STREAM = re.compile(rb'"stream": ?true')

CARD = {"id": "smol", "object": "model", "created": 0, "owned_by": "vllm", "max_model_len": 1 << 20}
OLLAMA_CARD = {"id": "smol:latest", "object": "model", "created": 0, "owned_by": "library"}
PAGES = {
    b"/health": b"{}",
    b"/v1/models": json.dumps({"object": "list", "data": [CARD]}).encode(),
    b"/ollama/v1/models": json.dumps({"object": "list", "data": [OLLAMA_CARD]}).encode(),
}
HEAD = b"HTTP/1.1 %b\r\ndate: Fri, 01 Jan 2027 00:00:00 GMT\r\nserver: uvicorn\r\ncontent-type: %b\r\n%b\r\n\r\n"
WHOLE = (
    b'{"id":"chatcmpl-80aba90369a7ea0a","object":"chat.completion","created":1798176092,"model":"smol","choices":[{'
    b'"index":0,"message":{"role":"assistant","content":"%b","refusal":null,"annotations":null,"audio":null,'
    b'"function_call":null,"tool_calls":[],"reasoning":null},"logprobs":null,"finish_reason":"stop",'
    b'"stop_reason":null,"token_ids":null}],"service_tier":null%b,"prompt_logprobs":null,"prompt_token_ids":null,'
    b'"kv_transfer_params":null}'
)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def json_answer(body: bytes, status: bytes = b"200 OK") -> bytes:
    return HEAD % (status, b"application/json", b"content-length: %d" % len(body)) + body


@lru_cache(maxsize=4)  # or making 40 large ones would delay another tenant here, and not in the proxy
def whole_answer(script: Script) -> bytes:
    tokens = script.chunks * script.tokens_a_chunk
    return json_answer(WHOLE % (WORD * tokens, FINGERPRINT + script.usage(tokens + 1)))


class Stream:
    """The first token goes out with the headers; the last piece of text is followed by the end token."""

    released_at = 0.0

    def __init__(self, transport: asyncio.Transport, api: Api) -> None:
        self.transport, self.api, self.script = transport, api, api.script
        self.loop = asyncio.get_running_loop()
        self.began = self.loop.time()
        self.text = WORD * self.script.tokens_a_chunk
        self.sent = 0
        head = HEAD % (b"200 OK", api.content_type, b"transfer-encoding: chunked")
        at_once = 1 if self.script.gap_ms else self.script.chunks
        self.send(head, *map(chunk, api.opening()), *(self.next_text() for _ in range(at_once)))

    def next_text(self) -> bytes:
        self.sent += 1
        return chunk(self.api.piece(self.text, self.sent * self.script.tokens_a_chunk))

    def send(self, *pieces: bytes) -> None:
        self.transport.write(b"".join(pieces))
        self.loop.call_at(self.began + self.sent * self.script.gap_ms / 1000, self.step)

    def step(self) -> None:
        if self.transport.is_closing():
            return
        if self.sent == self.script.chunks or self.began < Stream.released_at:
            self.transport.writelines(map(chunk, [*self.api.ending(self.sent * self.script.tokens_a_chunk + 1), b""]))
        else:
            self.send(self.next_text())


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
        if api := BY_PATH.get(self.path.removeprefix(b"/ollama")):
            self.generate(api, self.first + self.last)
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

    def generate(self, api: type[Api], request: bytes) -> None:
        script = Script(*map(int, SCRIPT.search(request)[1].split()))
        if STREAM.search(request):
            Stream(self.transport, api(script, request))
        else:
            self.transport.write(whole_answer(script))

    def answer(self, body: bytes, status: bytes = b"200 OK") -> None:
        self.transport.write(json_answer(body, status))


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
