"""Quotas under crowds of real requests, through real proxy processes."""

from decimal import Decimal
from itertools import cycle

import pytest

from tests.support import eventually, eventually_async
from tests.support.crowd import PRICE, chat, crowd

PROMPT, ANSWER = 35, 120  # tokens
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


@pytest.mark.parametrize("processes", [3, 1], ids=["three processes and Redis", "one process"])
async def test_200_requests_at_once_use_a_quota_up_and_no_more(start_fleet, session, smol_tokenizer_folder, processes):
    limits = {name: limit for name, (limit, _) in CROWDS.items()}
    upstream, proxies = start_fleet(
        processes, limits, tokenizer=smol_tokenizer_folder, output_tokens=ANSWER, chunk_delay=0.005
    )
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
