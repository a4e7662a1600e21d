"""Crowds of real requests, through real proxy processes."""

import asyncio
import json
from collections import Counter
from decimal import Decimal
from itertools import cycle

import aiohttp
import pytest
from redis import Redis

from tests.support import eventually, eventually_async
from tests.support.replica import PATIENT

PROMPT, ANSWER = 35, 120  # tokens
PRICE = {"input": "0.31", "output": "1.07"}
A_THIRD = 200 * (PROMPT + ANSWER) // 3
A_THIRD_OF_THE_COST = round(200 * (PROMPT * Decimal(PRICE["input"]) + ANSWER * Decimal(PRICE["output"])) / 3) / Decimal(
    10**6
)

CROWDS = {
    "streams": ({"tokens_per_month": A_THIRD}, {"stream": True}),
    "streams-of-fat-chunks": ({"tokens_per_day": A_THIRD}, {"stream": True, "behaviour": {"tokens_per_chunk": 7}}),
    "streams-by-cost": ({"cost_per_month": A_THIRD_OF_THE_COST}, {"stream": True}),
    "non-streams": ({"tokens_per_month": A_THIRD}, {"behaviour": {"tokens_per_chunk": 60}}),
    "non-streams-by-cost": ({"cost_per_day": A_THIRD_OF_THE_COST}, {"behaviour": {"tokens_per_chunk": 60}}),
}


def tenants(**limits):
    return {name: {"keys": [f"sk-{name}"], "limits": each} for name, each in limits.items()}


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as opened:
        yield opened


@pytest.fixture
def start_fleet(start_upstream, start_proxy, start_redis):
    def start(processes, limits, redis=None, **behaviour):
        upstream = start_upstream(process=True, **behaviour)
        config = {"upstreams": [upstream.entry()], "models": {"smol": {"price": PRICE}}, "tenants": tenants(**limits)}
        if processes > 1:
            config["redis"] = {"url": start_redis().url, "timeout": PATIENT, **(redis or {})}
        return upstream, [start_proxy(config) for _ in range(processes)]

    return start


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


def limit_of(proxy, tenant, name):
    return next(
        each for each in proxy.get("/v1/tallygate/limits", f"sk-{tenant}").json()["data"] if each["name"] == name
    )


@pytest.mark.parametrize("processes", [3, 1], ids=["three processes and Redis", "one process"])
async def test_200_requests_at_once_use_a_quota_up_and_no_more(start_fleet, session, processes):
    limits = {name: limit for name, (limit, _) in CROWDS.items()}
    upstream, proxies = start_fleet(processes, limits, output_tokens=ANSWER, chunk_delay=0.005)
    served = 0
    for tenant, (_, fields) in CROWDS.items():
        endings = await crowd(session, proxies, 200, tenant, **fields)
        print(tenant, "at first:", dict(endings))
        for proxy in cycle(proxies):
            if endings["insufficient_quota"]:
                break
            endings[await chat(session, proxy, tenant, **fields)] += 1
        assert set(endings) <= {"stop", "length", "quota_held", "insufficient_quota"}
        served += endings["stop"] + endings["length"]
    await eventually_async(lambda: upstream.truth().open == 0)

    def all_records():
        records = [record for proxy in proxies for record in proxy.records()]
        return len(records) == served and records

    records = eventually(all_records)
    for tenant, (limit, _) in CROWDS.items():
        [(name, quota)] = limit.items()
        own = [record for record in records if record["tenant"] == tenant]
        tokens = sum(record["prompt_tokens"] + record["completion_tokens"] for record in own)
        billed = sum(Decimal(str(record["cost"])) for record in own) if name.startswith("cost") else tokens
        print(f"{tenant}: billed {billed / quota:.4f} of the quota")
        assert 0.95 <= billed / quota <= 1.01, tenant


@pytest.mark.parametrize("processes", [2, 1])
async def test_100_at_once_against_20_a_minute_admit_20_and_refuse_nobody_else(start_fleet, session, processes):
    _, proxies = start_fleet(processes, {name: {"requests_per_minute": 20} for name in ("flood", "calm")})
    loop = asyncio.get_running_loop()
    began = loop.time()
    flood, calm = await asyncio.gather(crowd(session, proxies, 100, "flood"), crowd(session, proxies, 20, "calm"))
    refilled = int((loop.time() - began) / 3)  # none, unless the machine is overloaded
    print(flood)
    assert 20 <= flood["stop"] <= 20 + refilled
    assert flood["stop"] + flood["rate_limit_exceeded"] == 100
    assert calm == {"stop": 20}


async def test_a_live_replica_keeps_its_holds_and_a_killed_one_loses_them(start_fleet, session):
    limits = {"acme": {"concurrent_requests": 2, "tokens_per_month": 1_000_000}}
    _, (doomed, other) = start_fleet(2, limits, {"lease": 3}, output_tokens=10_000, chunk_delay=0.1)
    silent = await post(session, doomed, "acme", stream=True, behaviour={"prefill_delay": 600})
    talking = await post(session, doomed, "acme", stream=True)
    for _ in range(70):  # over two leases
        await talking.content.readuntil(b"\n\n")
    assert await chat(session, other, "acme") == "rate_limit_exceeded"
    assert limit_of(other, "acme", "tokens_per_month")["held"] > 2_000

    doomed.kill()
    silent.close()
    talking.close()
    redis_url = other.config["redis"]["url"]
    assert max(lease_times_left(redis_url)) <= 3_000
    await eventually_async(lambda: limit_of(other, "acme", "concurrent_requests")["remaining"] == 2)
    assert limit_of(other, "acme", "tokens_per_month")["held"] == 0

    doomed.start()
    records = doomed.records(at_least=2)
    assert {record["outcome"] for record in records} == {"interrupted"}
    used = sum(record["prompt_tokens"] + record["completion_tokens"] for record in records)
    await eventually_async(lambda: limit_of(other, "acme", "tokens_per_month")["remaining"] == 1_000_000 - used)


def lease_times_left(url):
    with Redis.from_url(url) as redis:
        leases = redis.zrange("tallygate:v1:{acme}:leases", 0, -1, withscores=True)
        seconds, microseconds = redis.time()
    assert len(leases) == 2
    return [expiry - (seconds * 1000 + microseconds // 1000) for _, expiry in leases]
