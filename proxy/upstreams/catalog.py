"""What a server's model list says about it. No I/O, and no shape of list is an error."""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

UNKNOWN = "unknown"
MAX_LISTING = 8 << 20

_KINDS_BY_OWNER = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "library": "ollama",
    "me": "llama-cpp-python",
    "local": "transformers",
    "organization_owner": "lm-studio",
    "tensorrt_llm": "tensorrt-llm",
}

Entry = dict[str, Any]


class Catalog(Struct, frozen=True):
    kind: str
    entries: dict[str, Entry]  # by model name
    aliases: dict[str, str]
    windows: dict[str, int]


def read_catalog(body: bytes, headers: Mapping[str, str]) -> Catalog | None:
    """None if the body is not a model list."""
    document = read_document(body)
    if document is None or "data" not in document:
        return None
    entries = entries_of(document["data"], "id")
    aliases = {alias: name for name, entry in entries.items() for alias in _aliases(entry)}
    windows = {name: window for name, entry in entries.items() if (window := _window(entry))}
    return Catalog(_kind(entries, headers), entries, aliases, windows)


def read_document(body: bytes) -> Entry | None:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def entries_of(items: object, key: str) -> dict[str, Entry]:
    if not isinstance(items, list):  # Ollama lists no models as null
        return {}
    return {item[key]: item for item in items if isinstance(item, dict) and isinstance(item.get(key), str)}


def other_spelling(name: str) -> str:
    """To Ollama, `smol` and `smol:latest` are one model."""
    return name.removesuffix(":latest") if name.endswith(":latest") else f"{name}:latest"


def kind_by_headers(headers: Mapping[str, str]) -> str:
    return "llama.cpp" if headers.get("Server") == "llama.cpp" else UNKNOWN


def _kind(entries: dict[str, Entry], headers: Mapping[str, str]) -> str:
    kinds = {_KINDS_BY_OWNER.get(str(entry.get("owned_by")), UNKNOWN) for entry in entries.values()}
    if len(kinds) == 1 and UNKNOWN not in kinds:
        return kinds.pop()
    # Ollama gives a model's namespace as its owner, tags every name, and sends no Server header.
    if entries and "Server" not in headers and all(":" in name for name in entries):
        return "ollama"
    return kind_by_headers(headers)


def _aliases(entry: Entry) -> list[str]:
    aliases = entry.get("aliases")
    return [alias for alias in aliases if isinstance(alias, str)] if isinstance(aliases, list) else []


def _window(entry: Entry) -> int | None:
    meta = entry.get("meta")
    window = entry.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return window if type(window) is int and window > 0 else None
