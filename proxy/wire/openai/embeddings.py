"""POST /v1/embeddings."""

from proxy.evidence import Evidence, read_id
from proxy.usage import Usage
from proxy.wire import jsontext, prompts
from proxy.wire.call import JsonCall
from proxy.wire.counts import OUTSIDE_USAGE, read_report
from proxy.wire.fields import Fields
from proxy.wire.jsontext import count
from proxy.wire.openai.chat import read_conversation

_TRUNCATION_KEYS = ("truncate_prompt_tokens", "max_tokens_per_doc", "truncate")  # vLLM's, Cohere's and TEI's


class InputOnly(JsonCall):
    """A call that generates nothing, and whose usage is `prompt_tokens` or only `total_tokens`."""

    choices = 0

    def read(self, answer: bytes) -> Evidence:
        members = jsontext.readable_members(answer)  # leaves the vectors unparsed
        stated = {key: jsontext.load_object(members[key]) for key in members.keys() & {"usage", *OUTSIDE_USAGE}}
        report = read_report(stated)
        total = count(stated.get("usage", {}).get("total_tokens"))
        report.prompt_tokens, report.completion_tokens = report.prompt_tokens or total or report.prompt_tokens, 0
        failed = members.get("error", jsontext.NULL) != jsontext.NULL
        return Evidence(report=report, failed=failed, answer_id=read_id(jsontext.load_value(members.get("id"))))

    def repaired(self, answer: bytes, usage: Usage) -> bytes:
        members = jsontext.readable_members(answer)
        if not members:
            return answer
        billed = jsontext.load_object(members.get("usage"))
        billed.update(prompt_tokens=usage.prompt_tokens, total_tokens=usage.prompt_tokens)
        return jsontext.assemble(members, {"usage": jsontext.dumps(billed)})


class Embeddings(InputOnly):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        if fields.raw("input"):
            self.prompt = prompts.read_inputs(fields, "input")
        elif fields.raw("messages"):  # vLLM
            self.prompt = read_conversation(fields)
            self.prompt.template_arguments.setdefault("add_generation_prompt", False)
        else:  # llama.cpp
            self.prompt = prompts.read_inputs(fields, "content")
        self.prompt.truncated = asks_to_truncate(fields)


def asks_to_truncate(fields: Fields) -> bool:
    return any(fields.value(key) for key in _TRUNCATION_KEYS)
