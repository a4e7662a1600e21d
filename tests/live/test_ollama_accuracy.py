"""Cut streams against real Ollama's own counts, after 20 requests that it reported soundly. Prints its figures."""

import json
import random
from dataclasses import replace
from statistics import mean

import pytest

from tests.live.agent_traffic import CODE, REPLY, THOUGHT, TOOLS, WEATHER
from tests.live.chats import QUESTIONS
from tests.live.families import FAMILIES
from tests.live.stub_model import StubModel
from tests.live.tampering import Relay, Replay, recorded, untouched
from tests.support import Proxy, fetch

LESSONS = 20
# The stub is quick enough for long prompts with tools. This is not the template of its tokenizer's folder.
AGENT = '''FROM %s
TEMPLATE """<|im_start|>system
{{ if .System }}{{ .System }}{{ else }}You are an agent, made to test a proxy. Answer as well as you can.{{ end }}
{{- if .Tools }}
These tools are at hand. To use one, write its name and arguments as JSON between tags.
{{ range .Tools }}Tool: {{ .Function }}
{{ end }}{{ end }}<|im_end|>
{{ range .Messages }}{{ if ne .Role "system" }}<|im_start|>{{ .Role }}
{{ .Content }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""
PARAMETER num_thread 1
PARAMETER num_ctx 2048
'''


@pytest.fixture(scope="module")
def agent_folder(ollama_server, tmp_path_factory):
    model = StubModel(folder := tmp_path_factory.mktemp("agent"), FAMILIES[0])
    model.script(1, f"{REPLY} {THOUGHT} {CODE} " * 20)
    ollama_server.create("agent", AGENT % model.file)
    return folder


def request(chance: random.Random, model: str) -> tuple[str, dict]:
    """One of varied shape, on any of the APIs."""
    path = chance.choice(["/api/chat", "/v1/chat/completions"] * 3 + ["/api/generate", "/v1/completions"])
    cap, question = chance.randint(6, 10 if model == "smol" else 60), chance.choice(QUESTIONS[2:16])
    native = path.startswith("/api")
    body = {"model": model, "stream": True}
    body |= {"options": {"num_predict": cap, "temperature": 0}} if native else {"max_tokens": cap, "temperature": 0}
    if "chat" not in path:
        return path, body | {"prompt": question}
    messages = [{"role": "system", "content": "Be exact."}] * chance.randint(0, 1)
    for _ in range(chance.randint(0, 1 if model == "smol" else 5)):
        messages += [{"role": "user", "content": chance.choice(QUESTIONS[:8])}, {"role": "assistant", "content": "So."}]
    messages += [{"role": "user", "content": question}]
    if model == "agent" and chance.random() < 0.6:
        body["tools"] = [{"type": "function", "function": tool} for tool in chance.sample(TOOLS, chance.randint(1, 3))]
        function = {"name": WEATHER[0], "arguments": WEATHER[1] if native else json.dumps(WEATHER[1])}
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        }
        messages += [call, {"role": "tool", "content": '{"degrees": 4}', "tool_call_id": "c"}] * chance.randint(0, 2)
    return path, body | {"messages": messages}


def send(proxy, replay, path, body, cut) -> tuple[str, tuple[int, int]]:
    """The record's id, and Ollama's own counts. A cut takes away the stream's end, and so the counts."""
    answer = fetch(replay.server_url + path, body | {"stream_options": {"include_usage": True}}, timeout=600)
    assert answer.status == 200, answer.body
    if path.startswith("/api"):
        *output, last = answer.body.splitlines(keepends=True)
        counts = json.loads(last)["prompt_eval_count"], json.loads(last)["eval_count"]
    else:
        output = [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in answer.chunks()[:-2]]
        counts = answer.chunks()[-1]["usage"]["prompt_tokens"], answer.chunks()[-1]["usage"]["completion_tokens"]
    replay.next_answer = replace(answer, body=b"".join(output)) if cut else answer
    return proxy.post(path, body, "sk-live").headers["x-tallygate-id"], counts


@pytest.mark.parametrize(
    ("model", "cuts", "configured"), [("smol", 20, False), ("agent", 60, False), ("agent", 20, True)]
)
def test_cut_streams_are_billed_within_5_percent(ollama_server, agent_folder, tmp_path, model, cuts, configured):
    chance, replay = random.Random(11), Replay(ollama_server.url)
    models = {"models": {model: {"tokenizer": agent_folder}}} if configured else {}
    with (
        Relay(replay, untouched) as relay,
        Proxy(tmp_path, {"upstreams": [{"name": "ollama", "url": relay.url}], **models}) as proxy,
    ):
        send(proxy, replay, *request(chance, model), cut=True)  # its bill waits for the vocabulary
        for _ in range(LESSONS - 1):
            send(proxy, replay, *request(chance, model), cut=False)
        ids, truths = zip(*(send(proxy, replay, *request(chance, model), cut=True) for _ in range(cuts)), strict=True)
        records = recorded(proxy, ids)

    billed = [(record.prompt_tokens, record.completion_tokens) for record in records]
    pairs = list(zip(billed, truths, strict=True))
    prompt_errors = [abs(ours[0] / theirs[0] - 1) for ours, theirs in pairs]
    far = [
        (ours, theirs)
        for ours, theirs in pairs
        if max(abs(ours[0] / theirs[0] - 1), abs(sum(ours) / sum(theirs) - 1)) > 0.05
    ]
    print(
        f"\n{model}, {'a' if configured else 'no'} tokenizer configured: {cuts - len(far)} of {cuts} within 5%;",
        end=" ",
    )
    print(f"the prompts' mean error {mean(prompt_errors):.2%}; {sum(ours == theirs for ours, theirs in pairs)} exact")
    assert len(far) <= 0.05 * cuts, far
    assert {(record.prompt_source, record.completion_source) for record in records} == {("estimate", "tokenizer")}
