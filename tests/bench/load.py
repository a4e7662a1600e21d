"""The load generator. Every answer is checked, so that a contender cannot look cheap by failing."""

import asyncio
import base64
import json
import random
import re
import struct
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tests.bench.messages import Messages
from tests.bench.streams import WORD, Api, Chunks, MessageEvents, ResponseEvents, Script
from tests.bench.upstream import BYTES_A_PROMPT_TOKEN

PROSE = "The harbour lay still in the morning light, and the boats that had gone out were on their way home. "
CREATED = re.compile(rb'"created":(\d+)')
PATIENCE = 120
AFTERMATH = 0.2  # what a contender does once it has answered, such as writing its ledger, is part of its cost


class BadAnswer(Exception):
    pass


def prose(size: int) -> str:
    return (PROSE * (size // len(PROSE) + 1))[:size]


def key_of(tenant: int) -> str:
    return f"sk-bench-{tenant:06d}"


@dataclass(frozen=True)
class Chat:
    """A request, and what the upstream is to answer. Like most clients, it does not ask for usage."""

    chunks: int
    stream: bool = True
    gap_ms: int = 0
    tokens_a_chunk: int = 1
    prompt_bytes: int = 1000
    image_bytes: int = 0
    reports_usage: bool = True
    api: type[Api] = Chunks
    calls_a_tool: bool = False
    user: str = ""

    def script(self) -> Script:
        prompt_tokens = self.prompt_bytes // BYTES_A_PROMPT_TOKEN + (1369 if self.image_bytes else 0)
        reported = prompt_tokens * self.reports_usage
        return Script(self.chunks, self.gap_ms, self.tokens_a_chunk, reported, int(self.calls_a_tool))

    def body(self) -> bytes:
        content = f"{self.script()} {prose(self.prompt_bytes)}"[: self.prompt_bytes]
        if self.image_bytes:
            content = [{"type": "text", "text": content}, {"type": "image_url", "image_url": {"url": self._image()}}]
        prompt = {"input" if self.api is ResponseEvents else "messages": [{"role": "user", "content": content}]}
        cap = {"max_tokens": 4096} if self.api is MessageEvents else {}
        user = {"user": self.user} if self.user else {}
        return json.dumps({"model": "smol", **prompt, **cap, **user, "stream": self.stream}).encode()

    def request(self, tenant: int = 0) -> bytes:
        body = self.body()
        head = (
            f"POST {self.api.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: application/json\r\n"
            f"Content-Type: application/json\r\nUser-Agent: bench\r\nAuthorization: Bearer {key_of(tenant)}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        return head.encode() + body

    def check(self, status: int, body: bytes) -> None:
        tokens = body.count(WORD)
        whole = tokens == self.chunks * self.tokens_a_chunk if self.chunks else tokens > 0
        if status != 200 or not whole or (self.stream and self.api.last_event not in body[-2000:]):
            raise BadAnswer(f"status {status} with {tokens} tokens, ending {body[-300:]!r}")

    def _image(self) -> str:
        header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1024, 1024)
        pixels = random.Random(0).randbytes(self.image_bytes * 3 // 4)
        return f"data:image/png;base64,{base64.b64encode(header + pixels).decode()}"


@dataclass(frozen=True)
class AgentTurn(Chat):
    """A coding agent's request in mid-task: 20 tools and 80 messages, most of them calls and their results."""

    prompt_bytes: int = 100_000
    calls_a_tool: bool = True

    def body(self) -> bytes:
        messages = [
            {"role": "system", "content": f"{self.script()} {prose(6000)}"},
            {"role": "user", "content": prose(500)},
        ]
        for number in range(39):
            arguments = json.dumps({"argument_0": f"src/module_{number}.py", "argument_1": prose(100)})
            call = {"id": f"call_{number}", "type": "function", "function": {"name": "tool_0", "arguments": arguments}}
            source = "".join(f'{line}\t    print("{prose(48)}")\n' for line in range(20))
            messages += (
                {"role": "assistant", "content": prose(100), "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": source},
            )
        properties = {f"argument_{number}": {"type": "string", "description": prose(100)} for number in range(4)}
        parameters = {"type": "object", "properties": properties, "required": ["argument_0"]}
        functions = [{"name": f"tool_{n}", "description": prose(300), "parameters": parameters} for n in range(20)]
        tools = [{"type": "function", "function": function} for function in functions]
        return json.dumps({"model": "smol", "messages": messages, "tools": tools, "stream": self.stream}).encode()


class Client(Messages):
    """One connection. `first_token` resolves to the time at which the current answer's first token arrived."""

    done: asyncio.Future[BadAnswer | None] | None = None

    def send(self, request: bytes) -> None:
        loop = asyncio.get_running_loop()
        self.done, self.first_token = loop.create_future(), loop.create_future()
        self.pieces: list[bytes] = []
        self.sent_at = time.perf_counter()
        if self.transport.is_closing():
            raise BadAnswer("the connection was closed between requests")
        self.transport.write(request)

    async def finish(self, chat: Chat) -> None:
        if failure := await self.done:
            raise failure
        chat.check(self.status, b"".join(self.pieces))

    async def ask(self, chat: Chat, request: bytes) -> None:
        self.send(request)
        await self.finish(chat)

    def on_head(self, head: bytes) -> None:
        self.status = int(head[9:12])

    def on_body(self, piece: bytes) -> None:
        if not self.first_token.done() and WORD in piece:
            self.first_token.set_result(time.perf_counter())
        self.pieces.append(piece)

    def on_end(self) -> None:
        if not self.done.done():
            self.done.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        if self.done and not self.done.done():
            self.done.set_result(BadAnswer(f"the connection was lost: {error!r}"))


class Witness(Client):
    """Keeps the time, in seconds, that each chunk has taken from the upstream to here."""

    def send(self, request: bytes) -> None:
        self.delays: list[float] = []
        super().send(request)

    def on_body(self, piece: bytes) -> None:
        super().on_body(piece)
        if created := CREATED.search(piece):
            self.delays.append(time.monotonic() - int(created[1]) / 1e6)


@asynccontextmanager
async def connections(port: int, count: int, kind: type[Client] = Client) -> AsyncIterator[list[Client]]:
    """Whatever runs within must end in PATIENCE seconds."""
    clients: list[Client] = []
    try:
        async with asyncio.timeout(PATIENCE):
            for _ in range(count):
                clients.append((await asyncio.get_running_loop().create_connection(kind, "127.0.0.1", port))[1])
            yield clients
    finally:
        for client in clients:
            client.transport.abort()


async def staggered(clients: Sequence[Client], chat: Chat) -> None:
    """One stream each, out of step with one another, as streams from many servers are."""
    request = chat.request()

    async def one(place: int) -> None:
        await asyncio.sleep(place / len(clients) * chat.gap_ms / 1000)
        await clients[place].ask(chat, request)

    await asyncio.gather(*map(one, range(len(clients))))


async def back_to_back(clients: Sequence[Client], chat: Chat, requests: Iterator[bytes], seconds: float) -> int:
    """Keeps every connection busy for this long, and returns the number of answers."""
    deadline = time.perf_counter() + seconds

    async def one(client: Client) -> int:
        answers = 0
        for request in requests:
            await client.ask(chat, request)
            answers += 1
            if time.perf_counter() > deadline:
                break
        return answers

    return sum(await asyncio.gather(*map(one, clients)))


async def opened(clients: Sequence[Client], chat: Chat, tenant: int = 0) -> None:
    """Starts a stream on each connection, and returns when each has a token or has ended."""
    request = chat.request(tenant)
    for client in clients:
        client.send(request)
    for client in clients:
        await asyncio.wait([client.first_token, client.done], return_when=asyncio.FIRST_COMPLETED)


async def first_token_seconds(client: Client, chat: Chat, request: bytes) -> float:
    await client.ask(chat, request)
    return client.first_token.result() - client.sent_at
