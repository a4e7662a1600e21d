"""A model's own tokenizer and chat template, from a folder or the Hugging Face hub.

Importing this module takes seconds, so only a config that names such a tokenizer does. A model's code is never run,
and a request can set a template's variables but never the template or the tokenizer's options.
"""

import inspect
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from proxy.counting.tokenizer import Tokenizer, TokenizerError
from proxy.prompt import Prompt

# Both are read on import. The first silences a warning that PyTorch is missing; the second keeps the pool bounded.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

from transformers import AutoTokenizer, PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LIBRARY_OPTIONS = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {
    "add_generation_prompt",
    "continue_final_message",
    "documents",
}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str) -> None:
        self.name = name
        self._model = _load(name)
        self._backend = self._model.backend_tokenizer
        # A tokenizer.json may cut or pad every text to the length that the model was trained on.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.special_tokens = len(self._backend.encode("", add_special_tokens=True))
        self.has_template = bool(self._model.chat_template)
        self._knows_developer_role = "developer" in str(self._model.chat_template)

    def count(self, texts: Sequence[str]) -> list[int]:
        try:
            return self._lengths(list(texts))
        except TypeError:
            return self._lengths([_SURROGATE.sub("\ufffd", text) for text in texts])

    def render(self, prompt: Prompt) -> str:
        arguments = {key: value for key, value in prompt.template_arguments.items() if key not in _LIBRARY_OPTIONS}
        arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
        messages = [self._for_template(message) for message in prompt.messages or ()]
        return str(self._model.apply_chat_template(messages, tools=prompt.tools or None, tokenize=False, **arguments))

    def _lengths(self, texts: list[str]) -> list[int]:
        # Unlike encode, this releases the GIL.
        return [len(encoding) for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _for_template(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message as servers hand it to a template."""
        if message.get("role") == "developer" and not self._knows_developer_role:
            return message | {"role": "system"}
        if isinstance(calls := message.get("tool_calls"), list):
            return message | {"tool_calls": [_with_parsed_arguments(call) for call in calls]}
        return message


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            try:
                return call | {"function": function | {"arguments": json.loads(arguments or "{}")}}
            except ValueError:
                return call  # a model may have written broken JSON, and some templates print it as it is
    return call


def _load(name: str) -> Any:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return _read(str(folder), offline=True)
    if not _HUB_NAME.fullmatch(name):
        raise TokenizerError("there is no such folder")
    try:
        return _read(name, offline=True)  # a cached tokenizer must not wait for a hub that cannot be reached
    except (OSError, ValueError, TokenizerError):
        log.info("downloading the tokenizer %s", name)
    return _read(name, offline=False)


def _read(name: str, *, offline: bool) -> Any:
    model: Any = AutoTokenizer.from_pretrained(name, local_files_only=offline, trust_remote_code=False)
    backend = getattr(model, "backend_tokenizer", None)
    # Given only a config, the library makes a tokenizer of nothing but special tokens, and does not complain.
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + 1:
        raise TokenizerError("it has no tokenizer.json, nor a vocabulary that can be converted to one")
    return model
