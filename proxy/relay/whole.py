"""An answer that is read whole: judged, repaired if its usage is wrong, and otherwise passed on untouched."""

import asyncio

from proxy.accounting import Account
from proxy.buffers import Lease
from proxy.config import Config
from proxy.refusal import Refusal
from proxy.relay.pump import BrokeOff, Pump
from proxy.upstreams import Reply
from proxy.usage import Outcome
from proxy.wire.call import LARGE_BODY_BYTES


async def judged(reply: Reply, body: bytes, account: Account) -> bytes:
    """Settles the account, and returns the body for the client."""
    answer = account.read(reply.status, reply.headers, body)
    failed = answer is None or answer.failed
    bill = await account.settle(Outcome.UPSTREAM_ERROR if failed else Outcome.COMPLETED)
    if answer and not failed and (bill.reason or answer.report.outside_usage):
        return account.call.repaired(body, bill.usage)
    return body


async def read_whole(reply: Reply, config: Config, lease: Lease) -> bytes:
    if reply.body is not None:
        reply.release()
        return reply.body
    pieces: list[bytes] = []
    size = 0

    def keep(data: bytes) -> bool:
        nonlocal size
        size += len(data)
        check_size(size, config)
        pieces.append(data)
        return not lease.covers(size)

    pump = Pump(reply.response, config.timeouts.idle)
    try:
        while not await pump.run(keep):
            await lease.cover(size)
    except BrokeOff as error:
        raise refusal_for(error, reply) from None
    reply.release()
    return await join(pieces, size)


async def join(pieces: list[bytes], size: int) -> bytes:
    # Joining releases the GIL, so in a thread a large body delays nobody.
    return await asyncio.to_thread(b"".join, pieces) if size > LARGE_BODY_BYTES else b"".join(pieces)


def check_size(size: int, config: Config) -> None:
    if size > config.max_response_bytes:
        raise BrokeOff(f"sent an answer larger than the limit of {config.max_response_bytes:,} bytes")


def refusal_for(error: BrokeOff, reply: Reply) -> Refusal:
    """A silent server may still be generating, and would do it all again for a retry."""
    reply.broke()
    status, code = (504, "upstream_timeout") if error.silent else (502, "upstream_error")
    return Refusal(status, code, f"The upstream {error}.", final=error.silent)
