"""Many chats at once, over several proxies. A tenant's key is sk-TENANT."""

import asyncio
import json
from collections import Counter
from itertools import cycle

PRICE = {"input": "0.31", "output": "1.07"}


def post(session, proxy, tenant, **fields):
    body = {"model": "smol", "messages": [{"role": "user", "content": "Tell me a story."}], **fields}
    return session.post(f"{proxy.url}/v1/chat/completions", json=body, headers={"Authorization": f"Bearer sk-{tenant}"})


async def chat(session, proxy, tenant, **fields):
    """The finish reason, or the refusal's code."""
    async with post(session, proxy, tenant, **fields) as response:
        text = await response.text()
    if response.status != 200:
        assert response.status == 429, text
        return json.loads(text)["error"]["code"]
    if fields.get("stream"):
        *_, text, done = text.removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]"
    return json.loads(text.removeprefix("data: "))["choices"][0]["finish_reason"]


async def crowd(session, proxies, size, tenant, **fields):
    turns = zip(range(size), cycle(proxies))
    return Counter(await asyncio.gather(*(chat(session, proxy, tenant, **fields) for _, proxy in turns)))
