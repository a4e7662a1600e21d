"""Agent traffic as real llama.cpp answers it, with the server's counts taken out and kept as the truth."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tests.live import agent_traffic
from tests.live.agent_traffic import CHAT, Scene
from tests.live.families import Family
from tests.live.stub_model import ScriptedLlamaCpp
from tests.support import Answer, fetch

PROMPTS, WHOLE, CUT = "prompts", "whole answers", "cut answers"
CUT_AT = (0.55, 0.8)  # of an answer's tokens; earlier, some families have shown nothing yet

_ENDING = re.compile(r'"finish_reason": "|content_block_stop|message_delta|\.done"|response\.(completed|incomplete)')


@dataclass
class Exchange:
    family: str
    kind: str
    scene: str
    path: str
    request: dict[str, Any]
    answer: Answer
    tokens: int  # the server's own count of the prompt, or of the answer


def exchanges(server: ScriptedLlamaCpp, family: Family) -> Iterator[Exchange]:
    for scene in agent_traffic.prompts(family):
        for path in scene.paths:
            request, answer = _ask(server, family, scene, path)
            yield Exchange(family.name, PROMPTS, scene.name, path, request, _spoiled(answer), _prompt_tokens(answer))
    for scene in agent_traffic.answers(family):
        for path in scene.paths:
            yield from _answers(server, family, scene, path)


def _answers(server: ScriptedLlamaCpp, family: Family, scene: Scene, path: str) -> Iterator[Exchange]:
    prompt_tokens = _prompt_tokens(_ask(server, family, scene, path)[1])
    tokens = server.script(prompt_tokens, family.answer(scene.reasoning, scene.text, scene.calls))
    for stream in (False, True):
        request = scene.request(path, family.name, stream)
        answer = _generate(server, path, request, tokens)
        yield Exchange(family.name, WHOLE, scene.name, path, request, _spoiled(answer), tokens)
    for cap in (round(share * tokens) for share in CUT_AT):
        answer = _generate(server, path, scene.request(path, family.name, True, cap), cap)
        yield Exchange(family.name, CUT, scene.name, path, request, _spoiled(answer, cut=True), cap)


def _ask(server: ScriptedLlamaCpp, family: Family, scene: Scene, path: str) -> tuple[dict[str, Any], Answer]:
    """With an answer that ends at once."""
    server.script(1, "")
    request = scene.request(path, family.name, stream=False)
    answer = fetch(server.url + path, request)
    assert answer.status == 200, (family.name, scene.name, path, answer.body)
    return request, answer


def _generate(server: ScriptedLlamaCpp, path: str, request: dict[str, Any], tokens: int) -> Answer:
    usage = {"stream_options": {"include_usage": True}} if request["stream"] and path == CHAT else {}
    answer = fetch(server.url + path, request | usage)
    counted = re.findall(rb'"(?:completion|output)_tokens":(\d+)', answer.body)
    assert counted[-1:] == [b"%d" % tokens], (request, answer.body[-1000:])
    return answer


def _prompt_tokens(answer: Answer) -> int:
    usage = answer.json()["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


def _spoiled(answer: Answer, cut: bool = False) -> Answer:
    """With no counts; and if `cut`, with none of the events that end a stream."""
    if "event-stream" not in answer.headers["Content-Type"]:
        return replace(answer, body=_without_counts(answer.body.decode()).encode())
    text = re.sub(r"(?m)(?<=^data: )\{.*", lambda data: _without_counts(data[0]), answer.body.decode())
    events = [f"{event}\n\n" for event in text.split("\n\n") if event]
    if cut:
        events = events[: next(number for number, event in enumerate(events) if _ENDING.search(event))]
    return replace(answer, body="".join(events).encode())


def _without_counts(text: str) -> str:
    def drop(pairs):
        return {key: value for key, value in pairs if key not in ("usage", "timings")}

    return json.dumps(json.loads(text, object_pairs_hook=drop))
