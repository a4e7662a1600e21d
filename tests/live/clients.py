"""One call of each API with its official client. Each returns what it read: the text and the two counts."""

import json
import subprocess
from pathlib import Path

import anthropic
import ollama
import openai

from tests.live import provision
from tests.support import fetch

Reading = tuple[str, int, int]
MESSAGES = [{"role": "user", "content": "Hi"}]
OPENING = "The capital of France is"
INPUTS = ["The river runs past a town.", "Grüße!"]


def _cap(stream: bool) -> int:
    """A streamed chat has room to end by itself; the rest end at their cap, which is quicker."""
    return 16 if stream else 3


def _openai(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="sk-live", max_retries=0)


def openai_chat(url: str, stream: bool) -> Reading:
    request = {"model": "smol", "messages": MESSAGES, "max_tokens": _cap(stream), "temperature": 0}
    with _openai(url) as client:
        if stream:
            with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                answer = events.get_final_completion()
        else:
            answer = client.chat.completions.create(**request)
    return answer.choices[0].message.content, answer.usage.prompt_tokens, answer.usage.completion_tokens


def openai_completions(url: str, stream: bool) -> Reading:
    request = {"model": "smol", "prompt": OPENING, "max_tokens": 2, "temperature": 0}
    with _openai(url) as client:
        if stream:
            chunks = list(client.completions.create(**request, stream=True, stream_options={"include_usage": True}))
        else:
            chunks = [client.completions.create(**request)]
    text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    return text, chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens


def openai_responses(url: str, stream: bool) -> Reading:
    request = {"model": "smol", "input": "Hi", "max_output_tokens": _cap(stream), "temperature": 0}
    with _openai(url) as client:
        if stream:
            events = list(client.responses.create(**request, stream=True))
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            usage = events[-1].response.usage
        else:
            answer = client.responses.create(**request)
            text, usage = answer.output_text, answer.usage
    return text, usage.input_tokens, usage.output_tokens


def openai_embeddings(url: str, stream: bool) -> Reading:
    with _openai(url) as client:
        answer = client.embeddings.create(model="smol", input=INPUTS)
    return str([len(item.embedding) for item in answer.data]), answer.usage.prompt_tokens, 0


def node_chat(url: str, stream: bool) -> Reading:
    return _node(url, "chat", stream)


def node_responses(url: str, stream: bool) -> Reading:
    return _node(url, "responses", stream)


def _node(url: str, api: str, stream: bool) -> Reading:
    arguments = [
        Path(__file__).with_name("client.mjs"),
        provision.node_project(),
        f"{url}/v1",
        api,
        stream,
        _cap(stream),
    ]
    return tuple(json.loads(subprocess.check_output([provision.node(), *map(str, arguments)])))


def anthropic_messages(url: str, stream: bool) -> Reading:
    request = {"model": "smol", "messages": MESSAGES, "max_tokens": _cap(stream), "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=url, api_key="sk-live", max_retries=0) as client:
        if stream:
            with client.messages.stream(**request) as events:
                answer = events.get_final_message()
        else:
            answer = client.messages.create(**request)
    usage = answer.usage
    prompt = usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return answer.content[0].text, prompt, usage.output_tokens


def ollama_chat(url: str, stream: bool) -> Reading:
    with ollama.Client(url) as client:
        answer = client.chat("smol", MESSAGES, stream=stream, options={"temperature": 0, "num_predict": _cap(stream)})
        parts = list(answer) if stream else [answer]
    return "".join(part.message.content for part in parts), parts[-1].prompt_eval_count, parts[-1].eval_count


def ollama_generate(url: str, stream: bool) -> Reading:
    with ollama.Client(url) as client:
        answer = client.generate("smol", "Hi", stream=stream, options={"temperature": 0, "num_predict": _cap(stream)})
        parts = list(answer) if stream else [answer]
    return "".join(part.response for part in parts), parts[-1].prompt_eval_count, parts[-1].eval_count


def ollama_embed(url: str, stream: bool) -> Reading:
    with ollama.Client(url) as client:
        answer = client.embed("smol", INPUTS)
    return str([len(embedding) for embedding in answer.embeddings]), answer.prompt_eval_count, 0


def llama_cpp_completion(url: str, stream: bool) -> Reading:
    """This API has no client of its own."""
    answer = fetch(f"{url}/completion", {"prompt": OPENING, "n_predict": 2, "temperature": 0, "stream": stream})
    parts = answer.chunks() if stream else [answer.json()]
    return "".join(part["content"] for part in parts), parts[-1]["tokens_evaluated"], parts[-1]["tokens_predicted"]
