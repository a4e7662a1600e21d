"""How long chunks take from the upstream to their client, while the proxy does something else."""

import asyncio
import gc

from tests.bench import load
from tests.bench.contenders import Server
from tests.bench.load import Chat, Witness
from tests.support import Proxy, fetch

STREAMS, GAP_MS = 50, 20


def chunk_delays(proxy: Proxy, upstream: Server, seconds: float, tenant: int = 0) -> list[float]:
    async def watch() -> list[float]:
        chat = Chat(chunks=0, gap_ms=GAP_MS)
        async with load.connections(proxy.port, STREAMS, Witness) as witnesses:
            await load.opened(witnesses, chat, tenant)
            delays = await load.delays_during(witnesses, asyncio.sleep(seconds))
            await asyncio.to_thread(fetch, f"{upstream.url}/release")
            await asyncio.gather(*(witness.finish(chat) for witness in witnesses))
        return delays

    gc.disable()  # a collection here would look like the proxy's delay
    try:
        return asyncio.run(watch())
    finally:
        gc.enable()


def spread(seconds: list[float]) -> str:
    ordered = sorted(seconds)
    return " / ".join(f"{ordered[int(part * (len(ordered) - 1))] * 1000:.1f}" for part in (0.5, 0.99, 1))
