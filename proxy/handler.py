"""A metered request: inspect, resolve, reserve, relay, settle. The gateway has identified its caller."""

import asyncio
import time
from functools import partial

from aiohttp import web

from proxy.accounting import Account, Books, Ticket
from proxy.config import Config
from proxy.refusal import Refusal, bad_request
from proxy.relay import headers
from proxy.relay.incoming import read_body
from proxy.relay.outlet import Outlet
from proxy.relay.streamed import StreamRelay
from proxy.relay.whole import read_whole, relay_whole
from proxy.services import Services
from proxy.upstreams import Outbound, Reply
from proxy.usage import Outcome
from proxy.wire.call import LARGE_BODY_BYTES, Call
from proxy.wire.framing import EventFramer, framer_for
from proxy.wire.routes import Metered


async def meter(request: web.BaseRequest, route: Metered, ticket: Ticket, books: Books) -> web.StreamResponse:
    services = books.services
    call, received = await _inspect(request, route, services.config)
    try:
        account = Account(books, ticket, call)
        pinned = await account.locate_earlier_turns()
        if not services.ledger.accepting:
            raise Refusal(503, "ledger_unavailable", "Usage cannot be recorded just now.", retry_after_ms=5000)
        await account.reserve()
    except Refusal as refusal:
        refusal.model = call.model
        raise

    try:
        outbound = _outbound(request, account, pinned, services.config)
        services.metrics.added_delay(time.monotonic() - received)
        reply = await account.send(outbound)
        try:
            return await _relay(request, route, reply, account, services)
        finally:
            reply.abort()  # if the answer is not whole, this is what stops the GPU
    except Refusal as refusal:
        refusal.model = account.resolution.asked
        account.refused(refusal)
        if account.upstream:  # it was forwarded, so it has a record
            refusal.headers = {**refusal.headers, headers.ID_HEADER: ticket.id}
        raise
    finally:
        account.close(Outcome.INTERRUPTED if books.stopping else Outcome.CLIENT_CLOSED)


async def _inspect(request: web.BaseRequest, route: Metered, config: Config) -> tuple[Call, float]:
    if request.query_string and "model" in request.query:  # some servers prefer it to the body's
        raise bad_request("The model must be named in the request body, not in the URL.", "model")
    body = await read_body(request, config)
    received, content_type = time.monotonic(), request.headers.get("Content-Type", "")
    if len(body) > LARGE_BODY_BYTES:
        return await asyncio.to_thread(route.api.inspect, body, content_type), received
    return route.api.inspect(body, content_type), received


def _outbound(request: web.BaseRequest, account: Account, pinned: str | None, config: Config) -> Outbound:
    call, ticket = account.call, account.ticket
    body = partial(call.body, account.hold.cap)
    return Outbound(
        method=request.method,
        target=headers.target(request, ticket.endpoint),
        headers=headers.for_upstream(request, ticket.credentials, config),
        model=account.resolution.routed_name,
        tenant=ticket.caller.tenant,
        body=body,
        body_by_profile=body,
        injects=call.injects,
        affinity=call.affinity,
        pinned=pinned,
        native=call.native,
    )


async def _relay(
    request: web.BaseRequest, route: Metered, reply: Reply, account: Account, services: Services
) -> web.StreamResponse:
    config = services.config
    passed = headers.for_client(reply.headers)
    passed.update(route.dialect.limit_headers(account.hold.standing, time.time()))
    passed[headers.ID_HEADER] = account.ticket.id
    framer = framer_for(passed.get("Content-Type", "")) if reply.status < 300 else None
    if framer is None and reply.status < 300 and account.call.stream:  # perhaps a stream under a wrong Content-Type
        reply.body = await read_whole(reply, config)
        framer = EventFramer() if reply.body.startswith((b"data:", b"event:")) else None
    stream = framer and account.call.open_stream(framer, reply.injected, config.usage_on_finish_chunk)
    if not stream:
        return await relay_whole(reply, account, passed, config)
    outlet = Outlet(request, reply, passed, config)
    services.metrics.streams += 1
    try:
        await StreamRelay(reply, stream, outlet, account, config.timeouts.idle).run()
    finally:
        services.metrics.streams -= 1
    return outlet.response
