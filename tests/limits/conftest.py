from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import pytest

from tests.support.crowd import PRICE
from tests.support.replica import PATIENT, StartReplica, replicas


@pytest.fixture
async def start_replica(tmp_path: Path, parts: object) -> AsyncIterator[StartReplica]:
    """It asks for `parts` so as to close before the servers do."""
    async with replicas(tmp_path) as start:
        yield start


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as opened:
        yield opened


@pytest.fixture
def start_fleet(start_upstream, start_proxy, start_redis):
    def start(processes, limits, redis=None, tokenizer=None, **behaviour):
        upstream = start_upstream(process=True, **behaviour)
        tenants = {name: {"keys": [f"sk-{name}"], "limits": each} for name, each in limits.items()}
        config = {
            "upstreams": [upstream.entry()],
            "models": {"smol": {"price": PRICE, "tokenizer": tokenizer}},
            "tenants": tenants,
        }
        if processes > 1:
            config["redis"] = {"url": start_redis().url, "timeout": PATIENT, **(redis or {})}
        return upstream, [start_proxy(config) for _ in range(processes)]

    return start
