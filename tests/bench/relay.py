"""The baseline: the least that an aiohttp proxy on uvloop can do. It parses, counts and logs nothing.

Run as a script (relay.py PORT UPSTREAM_URL), so that its start-up imports nothing else.
"""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

HOP_BY_HOP = {"host", "connection", "keep-alive", "transfer-encoding"}


def end_to_end(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in HOP_BY_HOP]


async def serve(port: int, upstream: str) -> None:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())

    async def relay(request: web.BaseRequest) -> web.StreamResponse:
        body = await request.content.read()
        url = upstream + request.raw_path
        async with session.request(request.method, url, headers=end_to_end(request.headers), data=body) as answer:
            response = web.StreamResponse(status=answer.status, headers=end_to_end(answer.headers))
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
        await response.write_eof()
        return response

    runner = web.ServerRunner(web.Server(relay, handler_cancellation=True, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2]))
