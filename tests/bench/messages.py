"""Just enough HTTP/1.1 for well-behaved peers, so that the load and the upstream leave the CPU to what is measured."""

import asyncio
import re

CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.IGNORECASE)


class Messages(asyncio.Protocol):
    """Calls on_head, on_body for each piece, and on_end, for each request or response on a connection."""

    def connection_made(self, transport) -> None:
        self.transport = transport
        self._unread = b""
        self._chunked = False  # within a chunked body
        self._left = 0  # of a body with a length, or of a chunk

    def data_received(self, data: bytes) -> None:
        data, at = self._unread + data, 0
        while at < len(data):
            read = self._read_body if self._left else self._read_size if self._chunked else self._read_head
            if (after := read(data, at)) is None:
                break
            at = after
        self._unread = data[at:]

    def _read_head(self, data: bytes, at: int) -> int | None:
        if (end := data.find(b"\r\n\r\n", at)) < 0:
            return None
        head = data[at:end]
        length = CONTENT_LENGTH.search(head)
        self._left = int(length[1]) if length else 0
        self._chunked = not length and bool(CHUNKED.search(head))
        self.on_head(head)
        if not (self._left or self._chunked):
            self.on_end()
        return end + 4

    def _read_size(self, data: bytes, at: int) -> int | None:
        """A size line, and before it the line end that closes the previous chunk."""
        if (end := data.find(b"\r\n", at + 1)) < 0:
            return None
        self._left = int(data[at:end], 16)
        if self._left:
            return end + 2
        if len(data) < end + 4:
            return None
        self._chunked = False
        self.on_end()
        return end + 4

    def _read_body(self, data: bytes, at: int) -> int:
        piece = data[at : at + self._left]
        self._left -= len(piece)
        self.on_body(piece)
        if not (self._left or self._chunked):
            self.on_end()
        return at + len(piece)

    def on_head(self, head: bytes) -> None:
        raise NotImplementedError

    def on_body(self, piece: bytes) -> None:
        raise NotImplementedError

    def on_end(self) -> None:
        raise NotImplementedError
