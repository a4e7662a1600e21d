"""A request's input in one form for every API: wire/ builds it and counting/ counts it."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field


class Media(Struct, frozen=True):
    """An image, sound or file in a prompt. A URL is never fetched."""

    kind: Literal["image", "audio", "video", "file"]
    size: int = 0  # decoded bytes; 0 for a URL
    head: bytes | memoryview = b""  # an image's first bytes; all of a sound's, until it has been measured
    length_ms: int = 0  # a sound's, once it has been measured


class Prompt(Struct, kw_only=True):
    """Either one conversation (`messages`), or one or more plain inputs (`inputs`)."""

    # OpenAI chat messages whose `content` is always a string. Everything else in them is as the client sent it.
    messages: list[dict[str, Any]] | None = None
    tools: list[Any] | None = None
    # Arguments for the chat template, such as add_generation_prompt, documents and enable_thinking.
    template_arguments: dict[str, Any] = field(default_factory=dict)
    # Each is a text, or the length of an input that was given as token ids.
    inputs: Sequence[str | int] = ()
    media: Sequence[Media] = ()
    # UTF-8 bytes of all the text above, tools included.
    text_bytes: int = 0
    # The client asked the server to cut each input short.
    truncated: bool = False


class ServerTokenizer(Protocol):
    """An inference server's own tokenize routes. Both methods answer None when the server cannot help."""

    async def count_prompt(self, prompt: Prompt) -> list[int] | None:
        """The tokens of the templated conversation, or of each input, less media."""

    async def count_texts(self, texts: Sequence[str]) -> list[int] | None:
        """The tokens of each text, with no special tokens added."""
