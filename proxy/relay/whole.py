"""An answer that is read whole: judged, repaired if its usage is wrong, and otherwise passed on untouched."""

from aiohttp import web
from multidict import CIMultiDict

from proxy.accounting import Account
from proxy.config import Config
from proxy.refusal import Refusal
from proxy.relay.incoming import join
from proxy.relay.pump import BrokeOff, Pump
from proxy.upstreams import Reply
from proxy.usage import Outcome


async def relay_whole(reply: Reply, account: Account, headers: CIMultiDict[str], config: Config) -> web.Response:
    body = await read_whole(reply, config)
    answer = account.read(reply.status, body)
    failed = answer is None or answer.failed
    bill = await account.settle(Outcome.UPSTREAM_ERROR if failed else Outcome.COMPLETED)
    if bill.reason and not failed:
        body = account.call.repaired(body, bill.usage)
    return web.Response(status=reply.status, reason=reply.reason, headers=headers, body=body)


async def read_whole(reply: Reply, config: Config) -> bytes:
    if reply.body is not None:
        reply.release()
        return reply.body
    pieces: list[bytes] = []
    size = 0

    def keep(data: bytes) -> bool:
        nonlocal size
        size += len(data)
        if size > config.max_response_bytes:
            raise BrokeOff(f"sent an answer larger than the limit of {config.max_response_bytes:,} bytes")
        pieces.append(data)
        return False

    try:
        await Pump(reply.response, config.timeouts.idle).run(keep)
    except BrokeOff as error:
        reply.broke()
        status, code = (504, "upstream_timeout") if error.silent else (502, "upstream_error")
        raise Refusal(status, code, f"The upstream {error}.") from None
    reply.release()
    return await join(pieces, size)
