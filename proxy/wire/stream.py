"""What every API's streamed answer has in common. Bytes go in; bytes for the client come out.

The caller feeds it until it has `ended` or is `waiting`, or the input ends. Then one of `finish`, `cut` and `fail`
gives the client's last bytes. Output is counted only as it is passed on, so a cut bills what the client received.
"""

from abc import ABC, abstractmethod
from collections import deque

from proxy.evidence import Choice, Evidence, Fragment
from proxy.usage import UNLIMITED, Usage
from proxy.wire.framing import Framer, Overrun

MAX_OUTPUT_BYTES = 64 << 20
MAX_CHOICES = 4096
UNSEEN = b"\0"  # admitted in place of a token that the server counted and did not show


class NoRoom(Exception):
    """Unwinds the handling of an event whose output does not fit. The event is handled afresh later."""


class Stream(ABC):
    def __init__(self, framer: Framer) -> None:
        self.framer = framer
        self.seen = Evidence()
        self.size = 0  # bytes of output passed on so far; no token is shorter than a byte
        self.size_allowed = UNLIMITED
        self.waiting = b""  # output that does not fit in size_allowed; raise that and resume, or cut
        self.ended = False  # the API's last event has arrived; whatever follows is ignored
        self.holding = False  # an event is kept back for the next one; release it if none comes soon
        self._events: deque[bytes] = deque()
        self._input_ended = False
        self._unterminated = False

    def feed(self, data: bytes) -> bytes:
        self._events.extend(self.framer.feed(data))
        return self.resume()

    def end_input(self) -> bytes:
        """The upstream's body has ended cleanly, perhaps without the terminator of its last event."""
        if rest := self.framer.remainder():
            self._events.append(rest)
            self._input_ended = True
        return self.resume()

    def resume(self) -> bytes:
        events = self._events
        output = []
        self.waiting = b""
        while events and not self.ended:
            try:
                output.append(self.on_event(events[0]))
            except NoRoom:
                break
            events.popleft()
        if self._input_ended and any(output):
            self._unterminated = True
        return b"".join(output)

    def finish(self, usage: Usage) -> bytes:
        return self._after_the_last_event(self.closing_events(usage))

    def cut(self, usage: Usage) -> bytes:
        return self._after_the_last_event(self.cut_events(usage))

    def fail(self, message: str) -> bytes:
        error = b"" if self.seen.failed else self.error_event(message)
        return self._after_the_last_event(self.release() + error)

    def _after_the_last_event(self, events: bytes) -> bytes:
        return self.framer.terminator + events if events and self._unterminated else events

    # What an API's own stream calls.

    def admit(self, output: bytes) -> None:
        """Call once for an event, with all of its output, before changing any state."""
        size = self.size + len(output)
        if size > self.size_allowed and output:
            self.waiting = output
            raise NoRoom
        if size > MAX_OUTPUT_BYTES:
            raise Overrun(f"its output is larger than {MAX_OUTPUT_BYTES >> 20} MiB")
        self.size = size

    def choice(self, index: int = 0) -> Choice:
        choices = self.seen.choices
        if index not in choices:
            if len(choices) >= MAX_CHOICES:
                raise Overrun(f"it has more than {MAX_CHOICES} choices")
            choices[index] = Choice()
        return choices[index]

    def take(self, fragment: Fragment) -> bool:
        """Admit and count an event's output, for an API with one choice. Whether there was any."""
        if output := fragment.joined():
            self.admit(output)
            self.choice().add(fragment.text, fragment.reasoning, fragment.calls)
        return bool(output)

    # What an API's own stream provides.

    @abstractmethod
    def on_event(self, event: bytes) -> bytes:
        """What the client may see now. Keep back any event that must carry the bill, and set `ended` at the last."""

    @abstractmethod
    def closing_events(self, usage: Usage) -> bytes:
        """The events that were kept back, carrying `usage`; their original bytes if they already did."""

    @abstractmethod
    def cut_events(self, usage: Usage) -> bytes:
        """A clean end, as if the output cap had been reached."""

    @abstractmethod
    def error_event(self, message: str) -> bytes:
        """An event on which this API's SDKs raise."""

    def evidence(self) -> Evidence:
        return self.seen

    @property
    def complete(self) -> bool:
        """Whether the answer is whole if the input ends here."""
        return self.ended

    def release(self) -> bytes:
        """Give up the event that `holding` speaks of."""
        return b""
