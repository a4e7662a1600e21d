"""A request's input in one form for every API: wire/ builds it and counting/ counts it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from msgspec import Struct

OPENING_CHARACTERS = 2048


class Media(Struct, frozen=True):
    """An image, sound or file in a prompt. A URL is never fetched."""

    kind: Literal["image", "audio", "video", "file"]
    size: int = 0  # decoded bytes; 0 for a URL
    head: bytes | memoryview = b""  # an image's first bytes; all of a sound's, until it has been measured
    length_ms: int = 0  # a sound's, once it has been measured


@dataclass(slots=True, kw_only=True)
class Prompt:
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

    @property
    def message_count(self) -> int | None:
        """None for plain inputs."""
        return None if self.messages is None else len(self.messages)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools)

    @property
    def opening(self) -> list[str]:
        """The start of each message, up to the first user's: what every turn of one conversation has in common."""
        texts = []
        for message in self.messages or ():
            texts.append(message["content"][:OPENING_CHARACTERS])
            if message.get("role") == "user":
                break
        return texts

    def unpacked(self) -> "Prompt":
        return self


class PackedPrompt(Prompt):
    """A long conversation that is kept as JSON, since only a recount reads it. Its sizes may be a little too high.

    Each use of `messages`, `tools` or `template_arguments` parses it anew, so a recount takes `unpacked()` once.
    """

    __slots__ = ("_read", "has_tools", "message_count", "opening")
    message_count: int
    has_tools: bool
    opening: list[str]

    def __init__(
        self,
        read: Callable[[], Prompt],
        message_count: int,
        has_tools: bool,
        opening: list[str],
        text_bytes: int,
        media: Sequence[Media] = (),
    ) -> None:
        self._read = read
        self.message_count, self.has_tools, self.opening = message_count, has_tools, opening
        self.inputs, self.media, self.text_bytes, self.truncated = (), media, text_bytes, False

    def unpacked(self) -> Prompt:
        return replace(self._read(), media=self.media, truncated=self.truncated)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._read(), name)


class ServerTokenizer(Protocol):
    """An inference server's own tokenize routes. Both methods answer None when the server cannot help."""

    async def count_prompt(self, prompt: Prompt) -> list[int] | None:
        """The tokens of the templated conversation, or of each input, less media."""

    async def count_texts(self, texts: Sequence[str]) -> list[int] | None:
        """The tokens of each text, with no special tokens added."""
