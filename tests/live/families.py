"""Families of chat template, and how the models of each write an answer.

The forms are spelled out here, not derived from the templates, so that a recount is not compared with itself.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Call = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Family:
    name: str
    template: str
    begin: str
    ends: tuple[str, ...]  # of a turn of text; then, if it is another, of a turn of calls
    markers: str
    write: Callable[[str, str, list[Call]], str]  # reasoning, text and calls, less the end token
    reasons: bool = True
    parallel_calls: bool = True
    text_beside_calls: bool = True

    def answer(self, reasoning: str, text: str, calls: list[Call]) -> str:
        return self.write(reasoning, text, calls) + self.ends[-1 if calls else 0]


def _json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def _bare(value):
    return value if isinstance(value, str) else _json(value)


def _around(before, text, after):
    return before + text + after if text else ""


def _lines(*parts):
    return "\n".join(filter(None, parts))


def _hermes(reasoning, text, calls):
    blocks = [f"<tool_call>\n{_json({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls]
    return _around("<think>\n", reasoning, "\n</think>\n\n") + _lines(text, *blocks)


def _qwen_coder(reasoning, text, calls):
    def block(name, given):
        parameters = "".join(f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in given.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    thought = _around("", reasoning, "\n</think>\n\n")
    return thought + _lines(text + "\n" if text and calls else text, *(block(*call) for call in calls))


def _llama(_, text, calls):
    return text + "".join(_json({"name": name, "parameters": given}) for name, given in calls)


def _harmony(reasoning, text, calls):
    written = _around("<|channel|>analysis<|message|>", reasoning, "<|end|><|start|>assistant")
    for name, given in calls:  # the model's order and spacing are not its template's
        arguments = _json(given, separators=(",", ":"))
        written += f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"
    return written + _around("<|channel|>final<|message|>", text, "")


def _glm(reasoning, text, calls):
    def block(name, given):
        pairs = (f"<arg_key>{key}</arg_key>\n<arg_value>{_bare(value)}</arg_value>" for key, value in given.items())
        return _lines(f"<tool_call>{name}", *pairs, "</tool_call>")

    return _around("\n<think>", reasoning, "</think>") + "\n" + _lines(text, *(block(*call) for call in calls))


def _mistral(reasoning, text, calls):
    blocks = "".join(f"[TOOL_CALLS]{name}[ARGS]{_json(given)}" for name, given in calls)
    return _around("[THINK]", reasoning, "[/THINK]") + text + blocks


def _deepseek(reasoning, text, calls):
    blocks = "".join(
        f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_json(given)}<｜tool▁call▁end｜>" for name, given in calls
    )
    return _around("", reasoning, "</think>") + text + _around("<｜tool▁calls▁begin｜>", blocks, "<｜tool▁calls▁end｜>")


def _gemma(reasoning, text, calls):
    def block(name, given):
        values = {key: f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value) for key, value in given.items()}
        return f"<|tool_call>call:{name}{{{','.join(f'{key}:{values[key]}' for key in sorted(values))}}}<tool_call|>"

    return _around("<|channel>thought\n", reasoning, "\n<channel|>") + text + "".join(block(*call) for call in calls)


def _minimax(reasoning, text, calls):
    def block(name, given):
        parameters = (f'<parameter name="{key}">{_bare(value)}</parameter>' for key, value in given.items())
        return _lines(f'<invoke name="{name}">', *parameters, "</invoke>")

    blocks = _around("<minimax:tool_call>\n", _lines(*(block(*call) for call in calls)), "\n</minimax:tool_call>")
    # Its prompt always opens a thought, so it always closes one.
    return _around("", reasoning, "\n") + "</think>\n\n" + text + _around("\n", blocks, "")


def _kimi(_, text, calls):
    blocks = "".join(
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{_json(given)}<|tool_call_end|>"
        for number, (name, given) in enumerate(calls)
    )
    return text + _around("<|tool_calls_section_begin|>", blocks, "<|tool_calls_section_end|>")


_CHATML = {"begin": "<|endoftext|>", "ends": ("<|im_end|>",)}
_TOOL_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response>"

FAMILIES = [
    Family("qwen3", "Qwen-Qwen3-0.6B.jinja", **_CHATML, markers=f"{_TOOL_TAGS} <think> </think>", write=_hermes),
    Family("qwen3-coder", "Qwen3-Coder.jinja", **_CHATML, markers=_TOOL_TAGS, write=_qwen_coder, reasons=False),
    Family(
        "hermes-3",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use.jinja",
        "<|begin_of_text|>",
        ("<|im_end|>",),
        _TOOL_TAGS,
        _hermes,
        reasons=False,
    ),
    Family(
        "llama-3.1",
        "meta-llama-Llama-3.1-8B-Instruct.jinja",
        "<|begin_of_text|>",
        ("<|eot_id|>",),
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        _llama,
        reasons=False,
        parallel_calls=False,
        text_beside_calls=False,
    ),
    Family(
        "gpt-oss",
        "openai-gpt-oss-120b.jinja",
        "<|startoftext|>",
        ("<|return|>", "<|call|>"),
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        _harmony,
        parallel_calls=False,
        text_beside_calls=False,
    ),
    Family(
        "glm-4.6",
        "GLM-4.6.jinja",
        "[gMASK]",
        ("<|user|>", "<|observation|>"),
        f"<sop> <|system|> <|assistant|> <think> </think> {_TOOL_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
        _glm,
    ),
    Family(
        "ministral-3",
        "mistralai-Ministral-3-14B-Reasoning-2512.jinja",
        "<s>",
        ("</s>",),
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS]"
        " [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
        _mistral,
    ),
    Family(
        "deepseek-v3.1",
        "deepseek-ai-DeepSeek-V3.1.jinja",
        "<｜begin▁of▁sentence｜>",
        ("<｜end▁of▁sentence｜>",),
        "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜>"
        " <｜tool▁call▁end｜> <｜tool▁sep｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜>",
        _deepseek,
    ),
    Family(
        "gemma-4",
        "google-gemma-4-31B-it.jinja",
        "<bos>",
        ("<turn|>", "<|tool_response>"),
        '<|turn> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|channel> <channel|> <|think|> <|"|>',
        _gemma,
    ),
    Family(
        "minimax-m2",
        "MiniMax-M2.jinja",
        "]~!b[",
        ("[e~[",),
        "]~b] <think> </think> <minimax:tool_call> </minimax:tool_call>",
        _minimax,
        parallel_calls=False,  # llama.cpp's grammar for it allows one
    ),
]

# The recount was written without being measured on these.
HELD_OUT = [
    Family("qwen3.5", "Qwen3.5-4B.jinja", **_CHATML, markers=f"{_TOOL_TAGS} <think> </think>", write=_qwen_coder),
    Family(
        "kimi-k2",
        "moonshotai-Kimi-K2.jinja",
        "[BOS]",
        ("<|im_end|>",),
        "<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|tool_calls_section_begin|> <|tool_call_begin|>"
        " <|tool_call_argument_begin|> <|tool_call_end|> <|tool_calls_section_end|>",
        _kimi,
        reasons=False,
    ),
]
