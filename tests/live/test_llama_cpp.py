"""The proxy directly in front of real llama.cpp and llama-cpp-python, with the official `openai` package."""

import json
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from tests.support import SMOL, fetch
from tests.support.rig import read_events

HI = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
PROMPT_TOKENS = 31


@pytest.fixture
def connect(parts):
    def client(proxy, key="sk-live"):
        return parts.start(openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=key, max_retries=0))

    return client


def test_a_hundred_streams_back_to_back_all_succeed(llama_cpp, start_proxy, connect):
    # llama.cpp closes its socket after every stream, although it advertises keep-alive.
    proxy = start_proxy({"upstreams": [llama_cpp.entry()]})
    client = connect(proxy)

    for _ in range(100):
        chunks = list(client.chat.completions.create(**HI, max_tokens=1, stream=True))
        assert chunks[-1].choices[0].finish_reason == "length"

    bills = [(r["outcome"], r["prompt_tokens"], r["completion_tokens"]) for r in proxy.records(at_least=100)]
    assert bills == [("completed", PROMPT_TOKENS, 1)] * 100


def test_a_tenant_over_its_limit_gets_a_429_from_every_replica_through_redis(
    llama_cpp, start_proxy, redis_server, connect
):
    tenants = {"acme": {"keys": ["sk-acme"], "limits": {"requests_per_minute": 1}}, "zenith": {"keys": ["sk-zenith"]}}
    config = {"upstreams": [llama_cpp.entry()], "redis": redis_server.url, "tenants": tenants}
    first, second = start_proxy(config), start_proxy(config)
    connect(second, "sk-zenith").chat.completions.create(**HI, max_tokens=1)

    connect(first, "sk-acme").chat.completions.create(**HI, max_tokens=1)
    with pytest.raises(openai.RateLimitError) as refusal:
        connect(second, "sk-acme").chat.completions.create(**HI, max_tokens=1)

    assert refusal.value.code == "rate_limit_exceeded"
    assert 0 < float(refusal.value.response.headers["retry-after-ms"]) <= 60_000
    connect(second, "sk-zenith").chat.completions.create(**HI, max_tokens=1)
    assert [record["tenant"] for record in first.records(at_least=1)] == ["acme"]
    assert [record["tenant"] for record in second.records(at_least=2)] == ["zenith", "zenith"]


def test_every_choice_is_billed_although_llama_cpp_counts_only_the_first(llama_cpp, start_proxy, connect):
    proxy = start_proxy({"upstreams": [llama_cpp.entry()]})
    request = HI | {"n": 2, "max_tokens": 4}
    assert fetch(f"{llama_cpp.url}/v1/chat/completions", request).json()["usage"]["completion_tokens"] == 4

    answer = connect(proxy).chat.completions.create(**request)

    [record] = proxy.records(at_least=1)
    assert (record["prompt_tokens"], record["completion_tokens"]) == (PROMPT_TOKENS, 8)
    assert answer.usage.completion_tokens == 8


def test_llama_cpp_python_streams_no_usage_and_the_client_gets_it_anyway(llama_cpp_python, start_proxy, connect):
    proxy = start_proxy({"upstreams": [llama_cpp_python.entry()], "models": {"smol": {"tokenizer": SMOL}}})
    client = connect(proxy)

    counted = client.chat.completions.create(**HI, max_tokens=5).usage
    *_, last = client.chat.completions.create(**HI, max_tokens=5, stream=True, stream_options={"include_usage": True})

    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (PROMPT_TOKENS, 5)
    assert last.usage.total_tokens == counted.total_tokens
    sources = {record["stream"]: record["completion_source"] for record in proxy.records(at_least=2)}
    assert sources == {False: "upstream", True: "tokenizer"}


def test_two_aliases_of_one_model_are_billed_and_allowed_alike(start_llama_cpp, start_proxy, connect):
    server = start_llama_cpp("--alias", "smol,chat-v2", slots=1)
    models = {"smol": {"price": {"input": 100, "output": 100}}, "tiny": {"price": {"input": 1, "output": 1}}}
    tenants = {"acme": {"keys": "sk-acme", "models": ["smol"]}, "zenith": {"keys": "sk-zenith", "models": ["tiny"]}}
    proxy = start_proxy({"upstreams": [server.entry()], "models": models, "tenants": tenants})
    client, names = connect(proxy, "sk-acme"), ["smol", "chat-v2", "tiny"]

    for name in names:
        client.chat.completions.create(**HI | {"model": name}, max_tokens=1)
    with pytest.raises(openai.PermissionDeniedError):
        connect(proxy, "sk-zenith").chat.completions.create(**HI | {"model": "tiny"}, max_tokens=1)

    bills = [(r["requested_model"], r["model"], r["cost"]) for r in proxy.records(at_least=3)]
    assert bills == [(name, "smol", 0.0032) for name in names]
    assert len(client.models.list().data) == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_running_timings_bill_a_cut_stream_and_are_unseen_by_the_client(llama_cpp, start_proxy, path):
    proxy = start_proxy({"upstreams": [llama_cpp.entry()]})
    prompt = {"messages": HI["messages"]} if "chat" in path else {"prompt": "Once upon a time there was"}
    request = {"model": "smol", **prompt, "temperature": 0, "stream": True, "ignore_eos": True, "max_tokens": 6}

    direct, through = fetch(llama_cpp.url + path, request), proxy.post(path, request)
    asked = proxy.post(path, request | {"timings_per_token": True})
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=60)) as connection:
        connection.request("POST", path, json.dumps(request | {"max_tokens": 1000}))
        with connection.getresponse() as response:
            read_events(response, 8)

    assert [set(each) for each in through.chunks()] == [set(each) - {"usage"} for each in direct.chunks()]
    assert sum("timings" in each for each in asked.chunks()) >= 6
    whole, _, cut = sorted(proxy.records(at_least=3), key=lambda record: record["id"])
    assert (cut["outcome"], cut["prompt_source"], cut["completion_source"]) == ("client_closed", "upstream", "upstream")
    assert cut["prompt_tokens"] == whole["prompt_tokens"] > cut["cached_tokens"] > 0
    assert cut["completion_tokens"] >= 7
