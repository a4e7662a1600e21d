"""Anthropic's count_tokens. It generates nothing, so it is free, but only for a model that the caller may use."""

import asyncio

from aiohttp import web

from proxy.caller import Caller
from proxy.refusal import bad_request
from proxy.relay.forward import forward
from proxy.relay.incoming import read_body
from proxy.services import Services
from proxy.wire import jsontext
from proxy.wire.call import LARGE_BODY_BYTES
from proxy.wire.fields import Fields
from proxy.wire.hollow import Hollowed


async def count_tokens(request: web.BaseRequest, caller: Caller, services: Services) -> web.StreamResponse:
    if "model" in request.query:  # some servers prefer it to the body's
        raise bad_request("The model must be named in the request body, not in the URL.", "model")
    body = await read_body(request, services.config)
    fields = await asyncio.to_thread(_fields, body) if len(body) > LARGE_BODY_BYTES else _fields(body)
    resolution = services.pool.catalog.resolve(fields.model())
    caller.require(resolution)
    if resolution.sent_name != resolution.asked:
        body = b"".join(fields.edited({"model": jsontext.dumps(resolution.sent_name)}))
    return await forward(request, caller, services, path=request.path, model=resolution.routed_name, body=body)


def _fields(body: bytes) -> Fields:
    return Fields(body, Hollowed(body))
