"""What a server's model list says about it. No I/O, and no shape of list is an error."""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from proxy.catalog.profiles import recognised

MAX_LISTING = 8 << 20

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
    return Catalog(recognised(entries, headers).kind, entries, aliases, windows)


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


def _aliases(entry: Entry) -> list[str]:
    aliases = entry.get("aliases")
    return [alias for alias in aliases if isinstance(alias, str)] if isinstance(aliases, list) else []


def _window(entry: Entry) -> int | None:
    meta = entry.get("meta")
    window = entry.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return window if type(window) is int and window > 0 else None
