"""The `usage` object: reading a server's, and writing the billed one over it."""

from typing import Any

from proxy.evidence import Report
from proxy.usage import Usage
from proxy.wire import jsontext
from proxy.wire.jsontext import as_object, count


def read_usage(usage: dict[str, Any]) -> Report:
    cached = as_object(usage.get("prompt_tokens_details")).get("cached_tokens")
    # SGLang puts reasoning tokens at the top.
    reasoning = as_object(usage.get("completion_tokens_details")).get("reasoning_tokens") or usage.get(
        "reasoning_tokens"
    )
    return Report(
        count(usage.get("prompt_tokens")),
        count(usage.get("completion_tokens")),
        count(cached) or 0,
        count(reasoning) or 0,
    )


def billed_usage(original: dict[str, Any], usage: Usage) -> dict[str, Any]:
    """The server's object with the billed figures. It equals the original if they were already there."""
    billed = {
        **original,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }
    reported = read_usage(original)
    for details, key, theirs, ours in (
        ("prompt_tokens_details", "cached_tokens", reported.cached_tokens, usage.cached_tokens),
        ("completion_tokens_details", "reasoning_tokens", reported.reasoning_tokens, usage.reasoning_tokens),
    ):
        if theirs != ours:
            billed[details] = {**as_object(original.get(details)), key: ours}
    return billed


def with_billed_usage(answer: bytes, usage: Usage) -> bytes:
    members = jsontext.readable_members(answer)
    if not members:
        return answer
    billed = billed_usage(jsontext.load_object(members.get("usage")), usage)
    return jsontext.assemble(members, {"usage": jsontext.dumps(billed)})
