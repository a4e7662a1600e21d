"""The admin port's three routes. They take no key, so this port is never the one that customers use."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from proxy.metrics import CONTENT_TYPE


@dataclass(frozen=True)
class Admin:
    unready: Callable[[], str | None]
    scrape: Callable[[], Awaitable[bytes]]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="use GET\n", headers={"Allow": "GET, HEAD"})
        match request.path:
            case "/metrics":
                return web.Response(body=await self.scrape(), headers={"Content-Type": CONTENT_TYPE})
            case "/healthz":
                return web.Response(text="alive\n")
            case "/readyz":
                reason = self.unready()
                return web.Response(status=503 if reason else 200, text=f"{reason or 'ready'}\n")
        return web.Response(status=404, text="this is the admin port: /metrics, /healthz, /readyz\n")
