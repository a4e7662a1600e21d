import asyncio

import aiohttp
import pytest

from tests.metrics.samples import values
from tests.server.paced import PacedUpstream, open_stream, said, tokens_of
from tests.support import eventually_async


@pytest.mark.parametrize(
    ("successor", "meanwhile"), [("other", {"paced": 1, "other": 0}), ("paced", {"paced": 1})], ids=["removed", "moved"]
)
async def test_an_upstream_shows_until_its_last_request_ends(start_proxy, successor, meanwhile):
    def in_flight():
        return values(proxy.metrics(), "tallygate_upstream_in_flight", "upstream")

    async with PacedUpstream() as paced, PacedUpstream() as other, aiohttp.ClientSession() as session:
        proxy = await asyncio.to_thread(start_proxy, {"upstreams": [paced.entry]})
        stream = await open_stream(session, proxy)
        proxy.rewrite(upstreams=[other.entry | {"name": successor}])
        await eventually_async(lambda: said(proxy, "reloaded /"))
        assert in_flight() == meanwhile

        paced.finish()
        assert await tokens_of(stream) == 1
        await eventually_async(lambda: in_flight() == {successor: 0})
