"""How long chunks take from the upstream to their client, while the proxy does something else."""

import asyncio
import gc
from collections.abc import Awaitable

from tests.bench import load
from tests.bench.contenders import Server
from tests.bench.load import Chat, Witness
from tests.support import Proxy, fetch


async def release_streams(upstream: Server) -> None:
    await asyncio.to_thread(fetch, f"{upstream.url}/release")


async def delays_during(
    disturbance: Awaitable[object], port: int, upstream: Server, *, streams: int, gap_ms: int, tenant: int = 0
) -> list[float]:
    chat = Chat(chunks=0, gap_ms=gap_ms)
    async with load.connections(port, streams, Witness) as witnesses:
        await load.opened(witnesses, chat, tenant)
        await asyncio.sleep(0.1)  # opening the streams is not what is measured
        for witness in witnesses:
            witness.delays.clear()
        await disturbance
        await asyncio.sleep(load.AFTERMATH)
        delays = [delay for witness in witnesses for delay in witness.delays]
        await release_streams(upstream)
        await asyncio.gather(*(witness.finish(chat) for witness in witnesses))
    return delays


def chunk_delays(proxy: Proxy, upstream: Server, seconds: float, tenant: int = 0) -> list[float]:
    """For a benchmark that has no loop of its own."""
    watching = delays_during(asyncio.sleep(seconds), proxy.port, upstream, streams=50, gap_ms=20, tenant=tenant)
    gc.disable()  # a collection here would look like the proxy's delay
    try:
        return asyncio.run(watching)
    finally:
        gc.enable()


def spread(seconds: list[float]) -> str:
    ordered = sorted(seconds)
    return " / ".join(f"{ordered[int(part * (len(ordered) - 1))] * 1000:.1f}" for part in (0.5, 0.99, 1))
