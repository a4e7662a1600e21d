"""Accepting connections on one socket, watching them, and letting them go.

Accepting is done here rather than by the loop: libuv takes one connection a turn, which starves a burst on a busy loop,
and when descriptors run out it hangs up on everyone who is waiting. Here they wait in the kernel's backlog instead.
"""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import Callable

from proxy.server.connection import Connection, Handler, server_for

log = logging.getLogger(__name__)

_ACCEPTS_A_TURN = 16  # few enough that workers share a burst
_PAUSE_SECONDS = 0.1
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.02
_WARN_EVERY_SECONDS = 10
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Listener:
    def __init__(self, listening: socket.socket, handler: Handler, most_connections: int) -> None:
        self.connections: set[Connection] = set()
        self.tls: ssl.SSLContext | None = None  # these three may change at any time
        self.patience = 60.0
        self.largest_body = 1 << 20
        self._socket = listening
        self._most_connections = most_connections
        self._loop = asyncio.get_running_loop()
        self._server = server_for(handler, self)
        self._greetings: set[asyncio.Task[None]] = set()
        self.accepting = False
        self._next_inspection: asyncio.TimerHandle | None = None
        self._next_warning = 0.0

    def start(self) -> None:
        self._socket.setblocking(False)
        self.accepting = True
        self._resume()
        self._inspect()

    async def wind_down(self) -> None:
        """Refuses new connections and closes idle ones. The others close as their responses end."""
        if self.accepting:
            self._accept(self._most_connections)  # closing would reset those that the kernel has already taken
        self._close_socket()
        for connection in self.connections:
            connection.last = True
        await self._until(self._nobody_is_about_to_ask, _GRACE_SECONDS)
        self._close_unused()

    async def close(self, seconds: float) -> None:
        """Waits this long for the last bytes to be sent."""
        self._close_socket()
        for greeting in self._greetings:
            greeting.cancel()
        self._close_unused()
        await self._until(lambda: not self.connections, seconds)
        for connection in list(self.connections):
            connection.abort()
        await self._until(lambda: not self.connections, _GRACE_SECONDS)
        if self._next_inspection:
            self._next_inspection.cancel()

    def _accept(self, at_most: int = _ACCEPTS_A_TURN) -> None:
        for _ in range(at_most):
            if len(self.connections) + len(self._greetings) >= self._most_connections:
                return self._pause(f"{self._most_connections:,} connections are open")
            try:
                client, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return None
            except OSError as error:
                return self._pause(str(error.strerror), exhausted=error.errno in _EXHAUSTED)
            greeting = self._loop.create_task(self._greet(client))
            self._greetings.add(greeting)
            greeting.add_done_callback(self._greetings.discard)
        return None

    async def _greet(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: Connection(self._server, self.connections, self._loop),
                client,
                ssl=self.tls,
                ssl_handshake_timeout=self.patience if self.tls else None,
            )
        except OSError as error:
            log.debug("a connection failed before its first request (%s)", type(error).__name__)
            client.close()

    def _pause(self, why: str, exhausted: bool = True) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._resume)
        now = self._loop.time()
        if exhausted:
            for connection in list(self.connections):
                if not connection.busy and not connection.arriving and now - connection.since > _GRACE_SECONDS:
                    connection.force_close()
        if now >= self._next_warning:
            self._next_warning = now + _WARN_EVERY_SECONDS
            advice = "; raise the open-file limit (ulimit -n) or add workers" if exhausted else ""
            log.warning("new connections have to wait: %s%s", why, advice)

    def _resume(self) -> None:
        if self.accepting:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _inspect(self) -> None:
        self._next_inspection = self._loop.call_later(min(1.0, self.patience / 4), self._inspect)
        now = self._loop.time()
        for connection in list(self.connections):
            connection.inspect(now, self.patience)

    def _close_socket(self) -> None:
        if self.accepting:
            self.accepting = False
            self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _nobody_is_about_to_ask(self) -> bool:
        lately = self._loop.time() - _GRACE_SECONDS
        return not self._greetings and all(each.busy or each.since < lately for each in self.connections)

    def _close_unused(self) -> None:
        for connection in list(self.connections):
            if not connection.busy:
                connection.force_close()

    async def _until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while not done() and self._loop.time() < deadline:  # noqa: ASYNC110 - no event says that a buffer has emptied
            await asyncio.sleep(_POLL_SECONDS)
