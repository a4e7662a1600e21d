"""A streamed answer: each event goes on as soon as it is whole, and the last ones wait only for the bill."""

import asyncio
import logging

from proxy.accounting import Account
from proxy.relay.outlet import Outlet
from proxy.relay.pump import BrokeOff, Pump
from proxy.upstreams import Reply
from proxy.usage import Outcome
from proxy.wire.framing import Overrun
from proxy.wire.stream import Stream

log = logging.getLogger(__name__)

HOLD_SECONDS = 0.05  # the longest that a finish chunk waits for the usage chunk behind it


class StreamRelay:
    def __init__(self, reply: Reply, stream: Stream, outlet: Outlet, account: Account, idle_seconds: float) -> None:
        self._reply = reply
        self._stream = stream
        self._outlet = outlet
        self._account = account
        self._guard = account.follow(stream, reply.status)
        self._pump = Pump(reply.response, idle_seconds)
        self._input_ended = False
        self._release_at: float | None = None

    async def run(self) -> None:
        reply, stream, outlet, account = self._reply, self._stream, self._outlet, self._account
        await outlet.open()
        try:
            fits = await self._pass_on()
        except (BrokeOff, Overrun) as error:
            await self._break_off(
                f"The upstream {error}." if isinstance(error, BrokeOff) else f"Stream ended: {error}."
            )
            return
        if not fits:
            reply.abort()
            await outlet.end(stream.cut((await account.settle(Outcome.QUOTA_CUT)).usage))
            return
        reply.release()
        whole = stream.complete and not stream.seen.failed
        bill = await account.settle(Outcome.COMPLETED if whole else Outcome.UPSTREAM_ERROR)
        if stream.complete:
            await outlet.end(stream.finish(bill.usage))
        else:
            # With no output, an empty body is the server's own way to fail, and the client reads it as it was.
            await outlet.end(
                stream.fail("The upstream ended its answer before it was finished.") if stream.size else b""
            )

    async def _pass_on(self) -> bool:
        """Until the answer or the input ends. False if a quota ended it first."""
        stream = self._stream
        if self._reply.body is not None:
            self._step(self._reply.body)
        while not stream.ended:
            await self._outlet.catch_up()
            if stream.waiting:
                if not await self._guard.make_room():
                    return False
                self._send(stream.resume())
            elif self._input_ended:
                break
            elif await self._pump.run(self._step, self._hold_deadline()):
                self._input_ended = True
                self._send(stream.end_input())
            elif self._release_at and asyncio.get_running_loop().time() >= self._release_at - 0.002:
                self._send(stream.release())
        return True

    def _hold_deadline(self) -> float | None:
        if not self._stream.holding:
            self._release_at = None
        elif self._release_at is None:
            self._release_at = asyncio.get_running_loop().time() + HOLD_SECONDS
        return self._release_at

    def _step(self, data: bytes) -> bool:
        stream = self._stream
        behind = self._outlet.send(stream.feed(data))
        if self._account.ttft_ms is None:
            self._account.note_first_token()
        return behind or stream.ended or stream.holding or stream.waiting != b""

    def _send(self, data: bytes) -> None:
        self._outlet.send(data)
        self._account.note_first_token()

    async def _break_off(self, message: str) -> None:
        log.warning("request %s on %s: %s", self._account.ticket.id, self._reply.upstream.name, message)
        self._reply.broke()
        self._reply.abort()
        await self._account.settle(Outcome.UPSTREAM_ERROR)
        self._outlet.break_off(self._stream.fail(message))
