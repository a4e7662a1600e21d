"""The parts of an answer that are the same whether it is streamed or whole."""

from typing import Any

from proxy.evidence import Finish, Fragment, Report, ToolCall
from proxy.usage import Usage
from proxy.wire import jsontext
from proxy.wire.jsontext import count, utf8

CACHE_READ = "cache_read_input_tokens"
CACHE_WRITTEN = "cache_creation_input_tokens"
_FINISHES = {"end_turn": Finish.STOP, "stop_sequence": Finish.STOP, "max_tokens": Finish.LENGTH}


def block_output(block: dict[str, Any]) -> Fragment:
    """The output in a content block, or in a delta to one."""
    if text := utf8(block.get("text")):
        return Fragment(text)
    name, given = utf8(block.get("name")), block.get("input")
    arguments = jsontext.dumps(given) if given else utf8(block.get("partial_json"))
    calls = [ToolCall.read(name, arguments, block.get("id"))] if name or arguments else []
    return Fragment(b"", utf8(block.get("thinking")), calls)


def read_finish(holder: dict[str, Any]) -> Finish | None:
    reason = holder.get("stop_reason")
    return _FINISHES.get(reason, Finish.OTHER) if reason and type(reason) is str else None


def read_usage(usage: dict[str, Any]) -> Report:
    fresh, cached, written = (count(usage.get(key)) for key in ("input_tokens", CACHE_READ, CACHE_WRITTEN))
    prompt = None if fresh is None else fresh + (cached or 0) + (written or 0)
    return Report(prompt, count(usage.get("output_tokens")), cached or 0)


def corrections(theirs: dict[str, Any], usage: Usage) -> dict[str, int]:
    """The members that must change for the server's usage to state the bill."""
    report = read_usage(theirs)
    changes = {} if report.completion_tokens == usage.completion_tokens else {"output_tokens": usage.completion_tokens}
    if (report.prompt_tokens, report.cached_tokens) != (usage.prompt_tokens, usage.cached_tokens):
        changes["input_tokens"] = usage.prompt_tokens - usage.cached_tokens
        if usage.cached_tokens or theirs.get(CACHE_READ):
            changes[CACHE_READ] = usage.cached_tokens
        if theirs.get(CACHE_WRITTEN):
            changes[CACHE_WRITTEN] = 0
    return changes
