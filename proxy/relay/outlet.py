"""The client's end of a streamed answer. Writing never waits, so it can be done from a protocol's callback."""

import asyncio
from collections.abc import Callable
from typing import ClassVar

from aiohttp import HttpVersion11, web
from multidict import CIMultiDict

from proxy.config import Config
from proxy.relay.headers import allow_browsers
from proxy.upstreams import Reply

# Asked when a request's client leaves: whether its handler goes on, and is not cancelled.
OUTLIVES_CLIENT: web.RequestKey[Callable[[], bool]] = web.RequestKey("outlives_client")

# What may be kept for clients that are behind: some 50,000 chunks for each.
READ_AHEAD_BYTES = 16 << 20
READ_AHEAD_BYTES_IN_ALL = 256 << 20
_READ_AHEAD_STEP = 256 << 10


class Outlet:
    _lent_in_all: ClassVar[int] = 0

    def __init__(self, request: web.BaseRequest, reply: Reply, headers: CIMultiDict[str], config: Config) -> None:
        if request.transport is None:
            raise ConnectionResetError("the client has left")
        allow_browsers(request, headers, config)
        self.response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
        self._request = request
        self._transport: asyncio.Transport = request.transport
        _, self._pauses_at = self._transport.get_write_buffer_limits()
        self._chunked = request.version >= HttpVersion11
        self._lent = 0

    async def open(self) -> None:
        await self.response.prepare(self._request)

    def send(self, data: bytes) -> bool:
        """Whether the client is behind, so that the sender must `catch_up` before it reads any more."""
        if data:
            if self._transport.is_closing():
                raise ConnectionResetError("the client has left")
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        return self._transport.get_write_buffer_size() > self._pauses_at

    def read_ahead(self) -> bool:
        """Makes room for a client that is behind, if the bounds allow. False if the sender must `catch_up`."""
        over = self._transport.get_write_buffer_size() - self._pauses_at
        if over <= 0:
            return True
        more = over + _READ_AHEAD_STEP
        if self._lent + more > READ_AHEAD_BYTES or Outlet._lent_in_all + more > READ_AHEAD_BYTES_IN_ALL:
            return False
        self._lend(more)
        return True

    def stop_reading_ahead(self) -> None:
        if self._lent:
            self._lend(-self._lent)

    def _lend(self, size: int) -> None:
        self._lent += size
        self._pauses_at += size
        Outlet._lent_in_all += size

    async def catch_up(self) -> None:
        """The listener drops a client that takes nothing for too long, which ends this wait."""
        await self._request.writer.drain()

    async def end(self, data: bytes = b"") -> None:
        await self.response.write_eof(data)

    def break_off(self, data: bytes = b"") -> None:
        """Close without the end of the HTTP body, which is how any client can tell that something is missing."""
        self.send(data)
        self._transport.close()
