"""Anthropic's count_tokens. It generates nothing, so it is free, but only for a model that the caller may use."""

import asyncio

from aiohttp import web

from proxy.caller import Caller
from proxy.refusal import bad_request
from proxy.relay.forward import forward
from proxy.relay.incoming import read_body
from proxy.services import Services
from proxy.wire.call import LARGE_BODY_BYTES
from proxy.wire.fields import Fields
from proxy.wire.hollow import Hollowed


async def count_tokens(request: web.BaseRequest, caller: Caller, services: Services) -> web.StreamResponse:
    if "model" in request.query:  # some servers prefer it to the body's
        raise bad_request("The model must be named in the request body, not in the URL.", "model")
    body = await read_body(request, services.config)
    model = await asyncio.to_thread(_model, body) if len(body) > LARGE_BODY_BYTES else _model(body)
    caller.require(model or services.pool.resolve("") or "")
    return await forward(request, caller, services, path=request.path, model=model, body=body)


def _model(body: bytes) -> str:
    return Fields(body, Hollowed(body)).model()
