"""One tenant doing its worst, beside another who sends small requests. The test of memory uses these loads too."""

import asyncio
import gzip
import json
import re
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from pathlib import Path

from tests.bench.contenders import Contender
from tests.bench.load import BadAnswer, Chat, connections, key_of
from tests.bench.work import Effort, Rounds
from tests.support import Proxy, smol_folder

MB = 10**6
SMALL = Chat(chunks=5, stream=False)
ONE_SLOT = {"concurrent_requests": 1, "requests_per_minute": 2}
LINE = b'The \\"river\\" ran past the mill, and on under the bridge to the sea.\\n'


def chat(prompt_bytes: int, answer_tokens: int = 5) -> bytes:
    body = Chat(chunks=answer_tokens, stream=False).body()
    opening, _, rest = body.partition(b"]]")
    return b"".join((opening, b"]]", LINE * (prompt_bytes // len(LINE)), rest))


def tiny_values(size: int) -> bytes:
    return b'{"model":"smol","messages":[%b{}]}' % (b"{}," * (size // 3))


def short_messages(size: int) -> bytes:
    request = json.loads(SMALL.body())
    request["messages"] += [{}] * (size // 3)
    return json.dumps(request, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Load:
    title: str
    count: int
    size: int
    body: Callable[[int], bytes]
    limits: dict[str, int] | None
    headers: str = ""
    unread_seconds: float = 0

    def prepared(self, tenant: int, share: float = 1) -> Callable[[int], Counter]:
        """A function that sends all of its requests at once to a port, and counts the statuses."""
        body = self.body(round(self.size * share))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: proxy\r\nAuthorization: Bearer {key_of(tenant)}\r\n"
        ask = partial(self._ask, f"{head}{self.headers}Content-Length: {len(body)}\r\n\r\n".encode(), body)

        def send(port: int) -> Counter:
            with ThreadPoolExecutor(self.count) as threads:
                return Counter(threads.map(ask, [port] * self.count))

        return send

    def _ask(self, head: bytes, body: bytes, port: int) -> int:
        with socket.create_connection(("127.0.0.1", port), timeout=150) as connection:
            connection.sendall(head)
            with suppress(ConnectionError):  # it was refused, and the proxy has stopped taking the rest
                connection.sendall(body)
            time.sleep(self.unread_seconds)
            with HTTPResponse(connection) as response:
                response.begin()
                while response.read(1 << 18):
                    pass
                return response.status


GZIP = "Content-Encoding: gzip\r\n"
LOADS = {
    "large": Load("40 bodies of 50 MB", 40, 50 * MB, chat, ONE_SLOT),
    "gzip": Load("30 gzip bodies of 60 MB", 30, 60 * MB, lambda size: gzip.compress(chat(size), 1), ONE_SLOT, GZIP),
    "values": Load("ten million empty messages", 1, 30 * MB, tiny_values, ONE_SLOT),
    "messages": Load("32 bodies of 30,000 messages", 32, 90_000, short_messages, ONE_SLOT),
    "counting": Load("32 prompts of 1 MB that cannot fit", 32, MB, chat, {"tokens_per_minute": 10_000}),
    "unread": Load("40 unread answers of 18 MB", 40, 18 * MB, lambda size: chat(0, size // 6), None, unread_seconds=2),
    "unlimited": Load("12 bodies of 50 MB, with no limits", 12, 50 * MB, chat, None),
}


def config(upstream_url: str) -> dict:
    """Tenant 0 is the quiet one. Each load has a tenant of its own, in their order."""
    limits = [None, *(load.limits for load in LOADS.values())]
    return {
        "upstreams": [{"name": "gpu", "url": upstream_url}],
        "models": {"smol": {"tokenizer": smol_folder()}},
        "tenants": {f"tenant-{n}": {"keys": [key_of(n)], "limits": each} for n, each in enumerate(limits)},
    }


def memory(pid: int, figure: str) -> int:
    """VmRSS is what a process holds, and VmHWM the most that it has held."""
    return int(re.search(rf"{figure}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


async def slowest_answer(port: int, send: Callable[[int], Counter]) -> float:
    request, slowest = SMALL.request(), 0.0
    async with connections(port, 1) as [client]:
        await client.ask(SMALL, request)  # the first on a connection is slower by itself
        noise = asyncio.create_task(asyncio.to_thread(send, port))
        while not noise.done():
            await client.ask(SMALL, request)
            slowest = max(slowest, time.perf_counter() - client.sent_at)
            await asyncio.sleep(0.01)
    if failed := [status for status in await noise if status >= 500]:
        raise BadAnswer(f"the noisy tenant got a {failed[0]}")
    return slowest * 1000


async def beside_a_noisy_tenant(contender: Contender, effort: Effort) -> Rounds:
    """Each round has a new process, since its figure for memory is the most that one has held."""
    while True:
        folder = contender.folder / f"neighbours-{time.monotonic_ns()}"
        with Proxy(folder, config(contender.upstream.url)) as proxy:
            idle = memory(proxy.pid, "VmRSS")
            delays = [
                await slowest_answer(proxy.port, load.prepared(tenant, effort.share))
                for tenant, load in enumerate(LOADS.values(), 1)
            ]
            grown = memory(proxy.pid, "VmHWM") - idle
        yield (*delays, grown / MB)
