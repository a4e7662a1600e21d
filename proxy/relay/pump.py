"""Handing an upstream's bytes to a function as they arrive.

Parsing a chunk is cheap, and waking a task for it is not. So where it can, a `Tap` stands before aiohttp's protocol
and calls the function from the socket's own callback. It is in place only while the task would otherwise be asleep
in a read: whenever the function asks to stop, bytes gather in aiohttp's buffer, whose back-pressure then applies.
This is the only module that leans on how aiohttp reads a body, and the plain loop serves wherever a tap cannot.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from aiohttp import ClientError, ClientResponse, StreamReader
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError

Step: TypeAlias = Callable[[bytes], bool]  # takes the next bytes, and says whether to stop

RECHECK_SECONDS = 1.0


class BrokeOff(Exception):
    """The upstream's body did not reach its end. The message completes 'The upstream ...'."""

    def __init__(self, message: str, silent: bool = False) -> None:
        super().__init__(message)
        self.silent = silent


class Pump:
    def __init__(self, response: ClientResponse, idle_seconds: float) -> None:
        self._response = response
        self._content = response.content
        self._idle_seconds = idle_seconds
        self._loop = asyncio.get_running_loop()
        self.last_read = 0.0

    async def run(self, step: Step, deadline: float | None = None) -> bool:
        """Returns when `step` asks to stop or at the deadline, or with True at the body's end."""
        while not self._content.at_eof():
            if data := self._take():
                if step(data):
                    return False
                continue
            self.last_read = self._loop.time()
            try:
                if await self._wait(step, deadline):
                    return False
            except TimeoutError:
                if deadline is not None:
                    return False
                raise BrokeOff(f"sent nothing for {self._idle_seconds:g} s", silent=True) from None
        return True

    async def _wait(self, step: Step, deadline: float | None) -> bool:
        """Waits for more, and may handle any amount of it. Whether `step` asked to stop."""
        async with asyncio.timeout_at(deadline) as timeout:
            self._watch = None if deadline else self._loop.call_later(self._idle_seconds, self._check_idle, timeout)
            try:
                if transport := tappable(self._response):
                    return await Tap(self, transport, self._content, step).stopped()
                data = await self._read()
                return bool(data) and step(data)
            finally:
                if self._watch:
                    self._watch.cancel()

    def _check_idle(self, timeout: asyncio.Timeout) -> None:
        # One timer that looks back, rather than one set anew for every chunk.
        due = self.last_read + self._idle_seconds
        if due > self._loop.time() + 0.002:
            self._watch = self._loop.call_at(due, self._check_idle, timeout)
        else:
            timeout.reschedule(0)

    def _take(self) -> bytes:
        content = self._content
        if (error := content.exception()) is None:
            return content.read_nowait()
        # aiohttp raises at once and drops what it has buffered, but that was generated and belongs to the client.
        content.set_exception(None)  # type: ignore[arg-type]
        data = content.read_nowait()
        content.set_exception(error)
        if data:
            return data
        raise BrokeOff("broke off its answer") from error

    async def _read(self) -> bytes:
        try:
            while True:
                # aiohttp closes on a malformed chunk without waking the reader; only a new read finds that out.
                with suppress(TimeoutError):
                    async with asyncio.timeout(RECHECK_SECONDS):
                        return await self._content.readany()
        except (ClientError, HttpProcessingError, OSError, RuntimeError) as error:
            if self._content.exception() is None:
                raise BrokeOff("broke off its answer") from error
            return self._take()


def tappable(response: ClientResponse) -> asyncio.Transport | None:
    # Inflating re-enters the protocol from a read, so a compressed body takes the plain loop.
    transport = response.connection.transport if response.connection else None
    if transport is None or transport.is_closing() or "Content-Encoding" in response.headers:
        return None
    return transport if isinstance(transport.get_protocol(), ResponseHandler) else None


class Tap(asyncio.Protocol):
    def __init__(self, pump: Pump, transport: asyncio.Transport, content: StreamReader, step: Step) -> None:
        protocol = transport.get_protocol()
        assert isinstance(protocol, ResponseHandler)
        self._protocol = protocol
        self._transport = transport
        self._content = content
        self._step = step
        self._pump = pump
        self._between_chunks = False
        loop = asyncio.get_running_loop()
        self._now = loop.time
        self._result: asyncio.Future[bool] = loop.create_future()

    async def stopped(self) -> bool:
        """True when `step` asks to stop; False when the body ends or fails, for the task to look into."""
        self._transport.set_protocol(self)
        try:
            return await self._result
        finally:
            self._step_aside()

    def data_received(self, data: bytes) -> None:
        if self._result.done():  # the task was cancelled, and has yet to wake
            self._protocol.data_received(data)
            return
        self._pump.last_read = self._now()
        payload = data[data.find(b"\n") + 1 : -2]
        if data != b"%x\r\n%b\r\n" % (len(payload), payload):
            payload = b""
        try:
            if payload and self._between_chunks:
                # One whole HTTP chunk would leave aiohttp's parser just as it is, so the parser need not see it.
                if not self._step(payload):
                    return
                self._result.set_result(True)
            elif not self._parse(data, payload):
                return
        except Exception as error:  # noqa: BLE001 - raised in the task
            self._result.set_exception(error)
        self._step_aside()  # at once: the connection may already be back in the pool

    def _parse(self, data: bytes, payload: bytes) -> bool:
        """Whether the task is to wake. `payload` is what `data` holds if it is one whole chunk."""
        self._protocol.data_received(data)
        content, stop = self._content, False
        self._between_chunks = False
        # Reading can make aiohttp parse more of what it was given.
        while not stop and not content.exception() and (body := content.read_nowait()):
            self._between_chunks = body == payload
            stop = self._step(body)
        if stop or content.is_eof() or content.exception():
            self._result.set_result(stop)
        return self._result.done()

    def eof_received(self) -> None:
        self._protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)
        if not self._result.done():
            self._result.set_result(False)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def _step_aside(self) -> None:
        if not self._transport.is_closing() and self._transport.get_protocol() is self:
            self._transport.set_protocol(self._protocol)
