"""HTTP/1.1 to one server, on aiohttp's connector and response parser.

There is no ClientSession, because its conveniences are a proxy's faults: a total timeout, a cookie jar, added headers,
redirects, re-quoted URLs, and a task for each body. What goes out is what the caller gave, plus Host, Content-Length
and `Accept-Encoding: identity`. This is the one module that leans on aiohttp below its documented surface.

A request is sent twice only when a reused connection ends at once without a byte of answer: the server had closed it.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from weakref import WeakSet

import aiohttp
from aiohttp import ClientResponse
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.helpers import TimerNoop
from aiohttp.http import HttpProcessingError, StreamWriter
from yarl import URL

from proxy.upstreams.failure import Failure, Fault, cannot_connect, silent

log = logging.getLogger(__name__)

Pieces = Sequence[bytes | memoryview]

IDLE_SECONDS = 4  # uvicorn and llama.cpp drop an idle connection at 5
STALE_SECONDS = 2.0  # a connection that outlives the request by this long was not already closed
READ_BUFFER = 16 * 1024  # reading pauses at twice this
WRITE_SLICE = 128 * 1024
MAX_HEADER = 32 * 1024

_OURS = frozenset({"host", "content-length", "accept-encoding", "transfer-encoding", "expect"})
_CREDENTIALS = frozenset({"authorization", "x-api-key", "api-key"})
_READ_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)
_NO_TIMER = TimerNoop()


class Connections:
    """The sockets to every server. They outlive any one config, so a reload disturbs no stream."""

    def __init__(self) -> None:
        self.used: WeakSet[ResponseHandler] = WeakSet()

    @cached_property
    def pooled(self) -> aiohttp.TCPConnector:
        return aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS)

    @cached_property
    def fresh(self) -> aiohttp.TCPConnector:
        return aiohttp.TCPConnector(limit=0, force_close=True)

    async def close(self) -> None:
        await self.pooled.close(abort_ssl=True)
        await self.fresh.close(abort_ssl=True)


class Link:
    def __init__(
        self, connections: Connections, url: URL, api_key: str | None, tls: ssl.SSLContext | None, connect: float
    ) -> None:
        self._connections = connections
        self._origin = url.origin()
        self._prefix = url.raw_path.rstrip("/")
        self._tls = tls
        self._connect_seconds = connect
        self._timeout = aiohttp.ClientTimeout(total=None, connect=connect)
        self._dropped = _OURS | _CREDENTIALS if api_key else _OURS
        self._own_headers = [f"Host: {url.host_port_subcomponent}", "Accept-Encoding: identity"]
        if api_key:
            self._own_headers.append(f"Authorization: Bearer {api_key}")

    @cached_property
    def _address(self) -> aiohttp.ClientRequest:
        """The connector takes its destination in the form of a request. This one is never sent."""
        return aiohttp.ClientRequest("GET", self._origin, loop=asyncio.get_running_loop(), ssl=self._tls or True)

    async def request(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Pieces,
        seconds: float,
        on_sent: Callable[[], None] = lambda: None,
    ) -> ClientResponse:
        """Returns once the response's headers are in, or raises Failure. The response does not refer to the body."""
        size = sum(map(len, body))
        pieces = [self._head(method, target, headers, size), *body]
        response = await self._attempt(self._connections.pooled, method, pieces, size, seconds, on_sent)
        if response is None:
            try:
                response = await self._attempt(self._connections.fresh, method, pieces, size, seconds, on_sent)
            except Failure as failure:
                failure.sent = True  # what looked like a stale connection may have been a crash
                raise
        assert response is not None, "a fresh connection is never stale"
        return response

    def _head(self, method: str, target: str, headers: Mapping[str, str], size: int) -> bytes:
        dropped = self._dropped
        lines = [f"{method} {self._prefix}{target} HTTP/1.1", *self._own_headers]
        lines += [f"{name}: {value}" for name, value in headers.items() if name.lower() not in dropped]
        if size or method in ("POST", "PUT", "PATCH"):
            lines.append(f"Content-Length: {size}")
        head = "\r\n".join(lines)
        if not head.count("\n") == head.count("\r") == len(lines) - 1:
            raise Failure(Fault.LOCAL, "was not asked, because a header holds a line break")
        return f"{head}\r\n\r\n".encode("utf-8", "surrogateescape")

    async def _attempt(
        self,
        connector: aiohttp.TCPConnector,
        method: str,
        pieces: Pieces,
        size: int,
        seconds: float,
        on_sent: Callable[[], None],
    ) -> ClientResponse | None:
        """None means that the connection was stale."""
        try:
            connection = await connector.connect(self._address, [], self._timeout)
        except (aiohttp.ClientError, OSError) as error:
            raise cannot_connect(error, self._connect_seconds) from None
        protocol = connection.protocol
        assert protocol is not None
        reused = protocol in self._connections.used
        if not reused:
            self._connections.used.add(protocol)
        loop = asyncio.get_running_loop()
        response = self._write(connection, protocol, method, pieces, size)
        on_sent()
        began = loop.time()
        timer = loop.call_later(seconds, _time_out, protocol, seconds)
        try:
            return await response.start(connection)
        except BaseException as error:
            abort(response)
            if not isinstance(error, _READ_ERRORS):
                raise
            if isinstance(error, aiohttp.ClientResponseError):
                raise Failure(Fault.BROKEN, "answered with something that is not HTTP") from None
            if reused and loop.time() - began < STALE_SECONDS and not _began_to_answer(error):
                return None
            raise Failure(Fault.BROKEN, "closed the connection without answering") from None
        finally:
            timer.cancel()

    def _write(
        self, connection: Connection, protocol: ResponseHandler, method: str, pieces: Pieces, size: int
    ) -> ClientResponse:
        loop = asyncio.get_running_loop()
        protocol.set_response_params(
            skip_payload=method == "HEAD",
            read_until_eof=True,
            read_bufsize=READ_BUFFER,
            max_line_size=MAX_HEADER,
            max_field_size=MAX_HEADER,
        )
        writer = StreamWriter(protocol, loop)
        upload = None
        if size > WRITE_SLICE:  # in a task, since a server may answer without reading it all
            upload = loop.create_task(_upload(writer, protocol, pieces))
        elif protocol.transport is not None and not protocol.transport.is_closing():
            protocol.transport.write(b"".join(pieces))
        return ClientResponse(
            method,
            self._origin,
            writer=upload,
            continue100=None,
            timer=_NO_TIMER,
            request_info=self._request_info,
            traces=[],
            loop=loop,
            session=None,  # type: ignore[arg-type]
            stream_writer=writer,
        )

    @cached_property
    def _request_info(self) -> aiohttp.RequestInfo:
        return self._address.request_info


async def _upload(writer: StreamWriter, protocol: ResponseHandler, pieces: Pieces) -> None:
    try:
        for piece in pieces:
            for start in range(0, len(piece), WRITE_SLICE):
                await writer.write(bytes(piece[start : start + WRITE_SLICE]))
                await asyncio.sleep(0)  # a fast reader never makes the write wait
    except _READ_ERRORS as error:
        protocol.force_close()
        log.debug("an upload ended early, which the reader of the response will report: %r", error)
    except asyncio.CancelledError:
        if protocol.transport is not None:  # half a request has been sent, so the connection is of no further use
            protocol.transport.abort()
        protocol.force_close()
        raise


def _time_out(protocol: ResponseHandler, seconds: float) -> None:
    protocol.set_exception(silent(seconds))


def _began_to_answer(error: BaseException) -> bool:
    return isinstance(error, aiohttp.ServerDisconnectedError) and not isinstance(error.message, str)


def abort(response: ClientResponse) -> None:
    """Closes now. A plain close would wait for unsent bytes, and for a TLS goodbye."""
    if response.connection is not None and response.connection.transport is not None:
        response.connection.transport.abort()
    response.close()


def do_not_reuse(response: ClientResponse) -> None:
    if response.connection is not None and response.connection.protocol is not None:
        response.connection.protocol.force_close()


async def await_body(response: ClientResponse, seconds: float) -> None:
    """Waits until the body has begun or ended, and reads none of it."""
    content = response.content
    try:
        async with asyncio.timeout(seconds):
            while not (content.is_eof() or content.total_bytes or content.exception()):
                await content._wait("await_body")
    except TimeoutError:
        raise silent(seconds) from None
    except (*_READ_ERRORS, RuntimeError):  # RuntimeError is aiohttp's word for waiting on a closed connection
        raise Failure(Fault.BROKEN, "broke off its answer") from None
    if content.exception():
        raise Failure(Fault.BROKEN, "broke off its answer")


async def read_body(response: ClientResponse, limit: int, seconds: float) -> bytes:
    parts: list[bytes] = []
    try:
        async with asyncio.timeout(seconds):
            while part := await response.content.readany():
                parts.append(part)
                if response.content.total_bytes > limit:
                    raise Failure(Fault.BROKEN, f"sent an answer of more than {limit} bytes")
    except TimeoutError:
        raise silent(seconds) from None
    except (*_READ_ERRORS, RuntimeError):
        raise Failure(Fault.BROKEN, "broke off its answer") from None
    return b"".join(parts)
