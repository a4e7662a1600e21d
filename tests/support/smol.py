"""SmolLM2's tokenizer, and text whose length in its tokens is known."""

from functools import cache
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
DEFAULT_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
WORDS = (" the", " river", " runs", " past", " a", " quiet", " town", " and", " into", " some", " green", " hills")


def words(tokens: int, start: int = 0) -> str:
    """Text of exactly this many tokens, however it is split between words or joined to more of the same."""
    return "".join(WORDS[index % len(WORDS)] for index in range(start, start + tokens))


@cache
def smol_folder() -> Path:
    """A folder with the tokenizer's files, downloaded on first use."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    paths = [try_to_load_from_cache(SMOL, name) or hf_hub_download(SMOL, name) for name in FILES]
    return Path(paths[-1]).parent


@cache
def smol_tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))


def encode(text: str) -> list[int]:
    return smol_tokenizer().encode_batch_fast([text], add_special_tokens=False)[0].ids


def render_chat(messages: list[dict[str, Any]], generation_prompt: bool = True) -> str:
    """The model's chat template, which ignores tools. Only the text of a message counts."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": DEFAULT_SYSTEM}, *messages]
    turns = "".join(f"<|im_start|>{turn['role']}\n{_text_of(turn.get('content'))}<|im_end|>\n" for turn in messages)
    return turns + ("<|im_start|>assistant\n" if generation_prompt else "")


def _text_of(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content or ""
