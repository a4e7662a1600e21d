"""Recounts of tool calls, reasoning and cut streams against real llama.cpp's own counts. Prints its figures."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from statistics import mean

import pytest

from tests.live.agent_exchanges import CUT, PROMPTS, WHOLE, Exchange, exchanges
from tests.live.families import FAMILIES, HELD_OUT
from tests.live.stub_model import ScriptedLlamaCpp
from tests.live.tampering import Relay, Replay, recorded, untouched
from tests.support import Proxy

GROUPS = {"built with": FAMILIES, "held out": HELD_OUT}
CONFIGURED, ROUTES, BOTH = "a configured tokenizer", "the server's routes", "both"
# Whether a tokenizer is configured, and whether the server's routes can be reached.
WAYS = {ROUTES: (False, True), CONFIGURED: (True, False), BOTH: (True, True)}
SAMPLE = 3  # with both, one exchange in this many is sent


@dataclass
class Result:
    exchange: Exchange
    billed: int

    @property
    def error(self) -> float:
        return abs(self.billed / self.exchange.tokens - 1)

    def __repr__(self) -> str:
        it = self.exchange
        return f"{it.family}, {it.scene}, {it.path}: {self.billed} for {it.tokens}"


def bill(folder, servers, traffic, configured, routes) -> list[Result]:
    replays = {name: Replay(server.url) for name, server in servers.items()}
    with ExitStack() as stack:
        relays = {
            name: stack.enter_context(Relay(replays[name], untouched, tokenize_routes=routes)) for name in servers
        }
        config = {
            "upstreams": [{"name": name, "url": relay.url} for name, relay in relays.items()],
            "models": {name: {"tokenizer": server.folder} for name, server in servers.items() if configured},
            "ledger": {"audit_sample": 0},
        }
        proxy = stack.enter_context(Proxy(folder, config))
        ids = []
        for exchange in traffic:
            replays[exchange.family].next_answer = exchange.answer
            ids.append(proxy.post(exchange.path, exchange.request, "sk-live").headers["x-tallygate-id"])
        records = recorded(proxy, ids)
    return [
        Result(exchange, record.prompt_tokens if exchange.kind == PROMPTS else record.completion_tokens)
        for exchange, record in zip(traffic, records, strict=True)
    ]


@pytest.fixture(scope="module")
def results(tmp_path_factory) -> dict[str, list[Result]]:
    families = [*FAMILIES, *HELD_OUT]
    folders = {name: tmp_path_factory.mktemp("agents") for name in (*(family.name for family in families), *WAYS)}
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        servers = {it.name: stack.enter_context(ScriptedLlamaCpp(folders[it.name], it)) for it in families}
        traffic = [*chain(*threads.map(lambda family: list(exchanges(servers[family.name], family)), families))]

        def billed(way):
            return bill(folders[way], servers, traffic[:: SAMPLE if way == BOTH else 1], *WAYS[way])

        return dict(zip(WAYS, threads.map(billed, WAYS), strict=True))


def measure(results, way, group, kind) -> tuple[float, float, list[Result]]:
    """The share that is exact, the mean error, and those that are not exact."""
    names = {family.name for family in GROUPS[group]}
    chosen = [result for result in results[way] if result.exchange.kind == kind and result.exchange.family in names]
    wrong, error = [result for result in chosen if result.error], mean(result.error for result in chosen)
    print(f"\n{kind}, {len(names)} families {group}, by {way}:", end=" ")
    print(f"{len(chosen) - len(wrong)} of {len(chosen)} exact, mean error {error:.2%}")
    return 1 - len(wrong) / len(chosen), error, wrong


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("way", [CONFIGURED, ROUTES])
class TestRecounts:
    def test_prompts(self, results, way, group):
        exact, _, wrong = measure(results, way, group, PROMPTS)
        assert exact >= 0.95, wrong

    def test_whole_answers(self, results, way, group):
        exact, error, wrong = measure(results, way, group, WHOLE)
        assert exact >= 0.9 and error < 0.01, wrong

    def test_cut_answers(self, results, way, group):
        _, error, wrong = measure(results, way, group, CUT)
        assert error < 0.03, wrong


def test_configuring_a_tokenizer_makes_no_count_worse(results):
    pairs = zip(results[BOTH], results[ROUTES][::SAMPLE], strict=True)
    assert [configured for configured, unconfigured in pairs if configured.error > unconfigured.error] == []
