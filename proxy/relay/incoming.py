"""Reading a request's body, within limits of size and time."""

import asyncio
import zlib

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from proxy.config import Config
from proxy.refusal import Refusal, bad_request
from proxy.wire.call import LARGE_BODY_BYTES

SLOWEST_BYTES_A_SECOND = 1024  # so that a trickle cannot hold a connection for ever


async def read_body(request: web.BaseRequest, config: Config) -> bytes:
    """The body, inflated if it was compressed."""
    limit = config.max_request_bytes
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    try:
        body = request.content.read_nowait() if request.content.is_eof() else await _receive(request, config)
    except (web.RequestPayloadError, HttpProcessingError):
        raise bad_request("The request body is not framed as its headers say.") from None
    if len(body) > limit:
        raise _too_large(limit)
    encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise Refusal(415, "unsupported_encoding", "Content-Encoding must be gzip, deflate or identity.")
    return await asyncio.to_thread(_inflate, body, limit)


async def join(pieces: list[bytes], size: int) -> bytes:
    # Joining releases the GIL, so in a thread a large body delays nobody.
    return await asyncio.to_thread(b"".join, pieces) if size > LARGE_BODY_BYTES else b"".join(pieces)


async def _receive(request: web.BaseRequest, config: Config) -> bytes:
    if request.version >= HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":  # noqa: SIM102
        if request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    loop, patience = asyncio.get_running_loop(), config.timeouts.client
    began = loop.time()
    pieces, size = [], 0
    try:
        async with asyncio.timeout(patience) as timeout:
            while piece := await request.content.readany():
                pieces.append(piece)
                size += len(piece)
                if size > config.max_request_bytes:
                    raise _too_large(config.max_request_bytes)
                if request.content.at_eof():
                    break
                timeout.reschedule(min(loop.time(), began + size / SLOWEST_BYTES_A_SECOND) + patience)
    except TimeoutError:
        raise Refusal(408, "request_timeout", f"The request body stalled for {patience:g} s.") from None
    return await join(pieces, size)


def _inflate(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header, gzip's or zlib's
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise bad_request(f"The request body cannot be inflated: {error}.") from None
    if len(inflated) > limit:
        raise _too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise bad_request("The request body cannot be inflated: it is not one whole compressed stream.")
    return inflated


def _too_large(limit: int) -> Refusal:
    return Refusal(413, "request_too_large", f"The request body is larger than the limit of {limit:,} bytes.")
