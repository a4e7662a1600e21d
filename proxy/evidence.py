"""What a response showed: its visible output, and what the server claimed. wire/ gathers it; counting/ judges it."""

from enum import Enum, auto

from msgspec import Struct, field

# Below this, a completion that exceeds its text by the prompt's size may as well have a stop sequence hidden in it.
SHORTEST_TELLING_PROMPT = 8


class Finish(Enum):
    STOP = auto()  # the model wrote its end token, or a stop sequence
    LENGTH = auto()
    OTHER = auto()


class Report(Struct, gc=False):
    """The server's claim. A count that is absent, negative or not a number is None."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    audio_ms: int = 0


class Choice(Struct, gc=False):
    """One generated sequence, as UTF-8, without any echo of the prompt."""

    text: bytearray = field(default_factory=bytearray)  # content, refusal and tool calls
    reasoning: bytearray = field(default_factory=bytearray)
    chunks: int = 0  # stream events that carried output; 0 for an answer that was read whole
    finish: Finish | None = None
    echoed_tokens: int = 0  # the echo of a token-id prompt, which cannot be told from output as text

    def add(self, text: bytes, reasoning: bytes = b"") -> None:
        self.text += text
        if reasoning:
            self.reasoning += reasoning
        self.chunks += 1

    @property
    def size(self) -> int:
        return len(self.text) + len(self.reasoning)


class Evidence(Struct):
    choices: dict[int, Choice] = field(default_factory=dict)
    report: Report = field(default_factory=Report)
    stale: bool = False  # output arrived after the report, so its completion count is only a floor
    prompt_in_completion: int = 0  # the server's running count began at the prompt's size, and still includes it
    last_total: int | None = None  # the report adds up several claims; this is the last, in case it was the total
    failed: bool = False  # the server reported an error
    stored_id: str | None = None  # the id under which the server keeps this response for later requests

    @property
    def size(self) -> int:
        return sum(choice.size for choice in self.choices.values())

    @property
    def chunks(self) -> int:
        return sum(choice.chunks for choice in self.choices.values())
