"""POST /v1/embeddings."""

from proxy.evidence import Evidence, Report
from proxy.usage import Usage
from proxy.wire import jsontext, prompts
from proxy.wire.call import JsonCall
from proxy.wire.fields import Fields
from proxy.wire.jsontext import count
from proxy.wire.openai.chat import read_conversation


class InputOnly(JsonCall):
    """A call that generates nothing, and whose usage is `prompt_tokens` or only `total_tokens`."""

    choices = 0

    def read(self, answer: bytes) -> Evidence:
        members = jsontext.readable_members(answer)  # leaves the vectors unparsed
        usage = jsontext.load_object(members.get("usage"))
        prompt = count(usage.get("prompt_tokens"))
        report = Report(prompt or count(usage.get("total_tokens")) or prompt, 0)
        return Evidence(report=report, failed=members.get("error", jsontext.NULL) != jsontext.NULL)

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
