"""An upstream whose streams move only when the test says so, and a client that keeps them open meanwhile."""

import asyncio
import json
from typing import Self

import aiohttp
from aiohttp import web

from tests.support import Proxy, free_port

PROMPT_TOKENS = 11


class PacedUpstream:
    def __init__(self) -> None:
        self.port = free_port()
        self.entry = {"name": "paced", "url": f"http://127.0.0.1:{self.port}", "models": ["smol"]}
        self._streams: set[asyncio.Queue[bool]] = set()

    async def __aenter__(self) -> Self:
        self._runner = web.ServerRunner(web.Server(self._answer, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @property
    def open(self) -> int:
        return len(self._streams)

    def step(self) -> None:
        """One more token on every open stream."""
        for stream in self._streams:
            stream.put_nowait(True)

    def finish(self) -> None:
        for stream in self._streams:
            stream.put_nowait(False)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/models":
            return web.json_response({"object": "list", "data": [{"id": "smol", "object": "model"}]})
        if request.path != "/v1/chat/completions":
            return web.Response(status=404)
        if not (await request.json()).get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", "content": " the"}, "finish_reason": "length"}
            return web.json_response({"object": "chat.completion", "choices": [choice], "usage": _usage(1)})
        return await self._stream(request)

    async def _stream(self, request: web.BaseRequest) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        steps: asyncio.Queue[bool] = asyncio.Queue()
        self._streams.add(steps)
        tokens = 0
        try:
            while tokens == 0 or await steps.get():
                tokens += 1
                await response.write(_event(choices=[{"index": 0, "delta": {"content": " the"}}]))
        finally:
            self._streams.discard(steps)
        finish = _event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}])
        await response.write_eof(finish + _event(choices=[], usage=_usage(tokens)) + b"data: [DONE]\n\n")
        return response


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens, "total_tokens": PROMPT_TOKENS + tokens}


def _event(**fields: object) -> bytes:
    return f"data: {json.dumps({'id': 'c', 'object': 'chat.completion.chunk', 'model': 'smol', **fields})}\n\n".encode()


async def ask(
    session: aiohttp.ClientSession, proxy: Proxy, key: str = "sk-a", **fields: object
) -> aiohttp.ClientResponse:
    body = {"model": "smol", "messages": [{"role": "user", "content": "Go on."}], **fields}
    return await session.post(f"{proxy.url}/v1/chat/completions", json=body, headers={"x-api-key": key})


async def open_stream(session: aiohttp.ClientSession, proxy: Proxy, key: str = "sk-a") -> aiohttp.ClientResponse:
    """Returns once the first token has been read."""
    response = await ask(session, proxy, key, stream=True)
    assert response.status == 200, await response.text()
    assert b" the" in await response.content.readuntil(b"\n\n")
    return response


async def tokens_of(stream: aiohttp.ClientResponse) -> int | None:
    """How many tokens the whole stream carried, or None if it broke off."""
    try:
        rest = await stream.content.read()
    except aiohttp.ClientError:
        return None
    assert rest.endswith(b"data: [DONE]\n\n")
    return 1 + rest.count(b'" the"')


def said(proxy: Proxy, words: str) -> int:
    """How many of the log's messages hold these words."""
    return sum(words in line for line in proxy.log().splitlines())
