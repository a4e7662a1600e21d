"""A caller's own credit."""

import logging

import msgspec
from aiohttp import web

from proxy.billing.balances import balance_view
from proxy.caller import Caller
from proxy.ledger import LedgerError
from proxy.refusal import Refusal
from proxy.services import Services

log = logging.getLogger(__name__)


async def balance(request: web.BaseRequest, caller: Caller, services: Services) -> web.Response:
    try:
        spent = await services.ledger.credit_spent(caller.tenant, [caller.tenant])
    except LedgerError as error:
        log.error("cannot read a balance: %s", error)
        raise Refusal(503, "ledger_unavailable", "The balance cannot be read just now.", retry_after_ms=5000) from None
    body = msgspec.json.encode(balance_view(services.directory, caller.tenant, spent.get(caller.tenant, {})))
    return web.Response(body=body, content_type="application/json", headers={"Cache-Control": "no-store"})
