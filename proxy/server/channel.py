"""Messages between the supervisor and one worker, over a socket pair that nobody else holds.

The pair also ties their lives together: when either dies, the other reads the end of the stream.
"""

import asyncio
import pickle
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass
class Start:
    config: bytes  # pickled apart, so that it is done once for all workers and undone off their loops
    shared_metrics: Path


@dataclass
class Reconfigure:
    config: bytes


@dataclass
class Rejection:
    rejected: bool


@dataclass
class Stop:
    hurry: bool


@dataclass
class Acknowledgement:
    """To a Start or a Reconfigure, in the order in which they were sent."""

    error: str | None = None
    banner: tuple[str, ...] = ()


@dataclass
class Pulse:
    unready: str | None


@dataclass
class Leaving:
    """The worker was sent SIGTERM: it is draining, and will answer nothing more."""


Message = Start | Reconfigure | Rejection | Stop | Acknowledgement | Pulse | Leaving

PULSE_SECONDS = 0.25


@dataclass
class Channel:
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(8) + data)

    async def receive(self) -> Message | None:
        """None once the other side is gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(8))
            message: Message = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()
