"""With `workers: N` the admin port is the supervisor's, which has no app. It hands management requests to a worker."""

import socket
from pathlib import Path

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from proxy.server.admin import unavailable
from proxy.server.engine import ServerError

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "expect", "upgrade"}
_FIRST_BYTE_SECONDS = 300


class Handover:
    def __init__(self, folder: Path) -> None:
        """Only this user can enter `folder`. Every worker accepts from `socket`."""
        self._path = str(folder / "admin.sock")
        try:
            self.socket = socket.create_server(self._path, family=socket.AF_UNIX)
        except OSError as error:
            raise ServerError(f"cannot make the workers' socket {self._path}: {error}") from None

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        response = web.StreamResponse()
        client = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(self._path),
            timeout=aiohttp.ClientTimeout(sock_read=_FIRST_BYTE_SECONDS),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        url = URL(f"http://worker{request.rel_url.raw_path_qs}", encoded=True)
        if request.transport and request.headers.get("Expect", "").lower() == "100-continue":
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, headers = request.content if request.body_exists else None, _end_to_end(request.headers)
        try:
            async with client:
                answer = await client.request(request.method, url, headers=headers, data=body, allow_redirects=False)
                response.set_status(answer.status)
                response.headers.extend(_end_to_end(answer.headers))
                await response.prepare(request)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
        except (aiohttp.ClientError, TimeoutError):
            if not response.prepared:
                return unavailable("no worker answered")
            if request.transport:
                request.transport.abort()  # the client must be able to tell that the answer is not whole
        return response


def _end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    """aiohttp reads bytes that are not UTF-8, and cannot write them."""
    kept = ((name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP)
    return CIMultiDict((name, value.encode("utf-8", "backslashreplace").decode()) for name, value in kept)
