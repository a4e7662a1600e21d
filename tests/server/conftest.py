import aiohttp
import pytest

from tests.server.paced import PacedUpstream


@pytest.fixture
async def paced():
    async with PacedUpstream() as upstream:
        yield upstream


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        yield client
