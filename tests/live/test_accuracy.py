"""The bill against real llama.cpp's own count, through the official `openai` package. Prints its figures."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import mean

import openai
import pytest

from tests.live.chats import CHATS
from tests.live.servers import LlamaCpp
from tests.live.tampering import Recording, Relay, removed, untouched, zeroed
from tests.support import SMOL, Proxy


@dataclass
class Result:
    chat: dict
    server: tuple[int, int]
    billed: tuple[int, int]
    sources: set[str]


def counts(usage: dict) -> tuple[int, int]:
    return usage["prompt_tokens"], usage["completion_tokens"]


def text_of(messages: list[dict]) -> str:
    choices = [choice for message in messages for choice in message["choices"]]
    return "".join((choice.get("message") or choice["delta"]).get("content") or "" for choice in choices)


def run_chats(folder, relay: Relay, tokenizer: str | None, at_once: int = 4) -> list[Result]:
    """Sends every chat, and checks that the client read the server's text and just the usage that it asked for."""
    config = {"upstreams": [{"name": "gpu", "url": relay.url}], "models": {"smol": {"tokenizer": tokenizer}}}
    env = {"TIKTOKEN_CACHE_DIR": ""}  # a vocabulary that happens to be on this machine would replace the estimate
    with (
        relay,
        Proxy(folder, config, env) as proxy,
        openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="sk-live", max_retries=0, timeout=800) as client,
        ThreadPoolExecutor(at_once) as threads,
    ):

        def send(chat: dict) -> tuple[str, list[dict]]:
            response = client.chat.completions.with_raw_response.create(**chat)
            messages = response.parse() if chat.get("stream") else [response.parse()]
            return response.headers["x-tallygate-id"], [message.to_dict() for message in messages]

        answers = list(threads.map(send, CHATS))
        records = {record["id"]: record for record in proxy.records(at_least=len(CHATS))}

    assert len(records) == len(CHATS) >= 60
    results = []
    for chat, (record_id, read) in zip(CHATS, answers, strict=True):
        record, sent = records[record_id], relay.recording.messages(chat)
        asked = not chat.get("stream") or "stream_options" in chat
        assert text_of(read) == text_of(sent)
        assert [counts(message["usage"]) for message in read if message.get("usage")] == [counts(record)] * asked
        assert record["outcome"] == "completed"
        sources = {record["prompt_source"], record["completion_source"]}
        results.append(Result(chat, counts(sent[-1]["usage"]), counts(record), sources))
    return results


def inexact(results: list[Result], title: str) -> list[Result]:
    wrong = [result for result in results if result.billed != result.server]
    print(f"\n{title}: {len(results) - len(wrong)} of {len(results)} chats billed exactly")
    return wrong


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    # Generating all the chats in one batch is several times quicker than one after another.
    options = ["--kv-unified", "--ctx-size", 6144, "--cache-ram", 0]
    with LlamaCpp(tmp_path_factory.mktemp("llama-cpp"), *options, slots=len(CHATS)) as server:
        yield Recording(server.url)


@pytest.fixture(scope="module", autouse=True)
def honest(recording, tmp_path_factory) -> list[Result]:
    return run_chats(tmp_path_factory.mktemp("proxy"), Relay(recording, untouched), SMOL, at_once=len(CHATS))


def test_an_honest_servers_count_is_billed(honest):
    assert inexact(honest, "usage as the server sent it") == []
    assert all(result.sources == {"upstream"} for result in honest)


@pytest.mark.parametrize("tokenizer", [SMOL, None], ids=["configured tokenizer", "server's tokenize routes"])
@pytest.mark.parametrize("tamper", [removed, zeroed])
def test_spoiled_usage_is_recounted_exactly(recording, tamper, tokenizer, tmp_path):
    # With a tokenizer configured the server's routes are hidden, so each way of counting is measured alone.
    results = run_chats(tmp_path, Relay(recording, tamper, tokenize_routes=tokenizer is None), tokenizer)

    wrong = inexact(results, f"usage {tamper.__name__}, {'configured' if tokenizer else 'no configured'} tokenizer")
    assert len(wrong) <= 0.02 * len(results), wrong
    assert all(result.sources == {"tokenizer"} for result in results)


def test_with_no_tokenizer_at_all_the_bill_is_an_estimate(recording, tmp_path):
    results = run_chats(tmp_path, Relay(recording, removed, tokenize_routes=False), None)

    def error(part: int, among: list[Result]) -> float:
        return mean(abs(result.billed[part] / result.server[part] - 1) for result in among)

    # Without a system message this model's template adds its own, of 21 tokens, which no estimate can see.
    instructed = [result for result in results if result.chat["messages"][0]["role"] in ("system", "developer")]
    inexact(results, "usage removed, estimate only")
    print(f"mean error: prompt {error(0, results):.0%}, with a system message {error(0, instructed):.0%};", end=" ")
    print(f"completion {error(1, results):.0%}")
    assert all("estimate" in result.sources for result in results)
    assert error(0, instructed) < 0.25
    assert error(1, results) < 0.25
