"""A stream of chat or completion chunks: counted on the way in, and showing the client just the usage it asked for."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from proxy.evidence import Evidence
from proxy.usage import Usage
from proxy.wire import jsontext
from proxy.wire.dialects import OPENAI, broken_stream
from proxy.wire.framing import CR, LF, Framer, is_error_line
from proxy.wire.jsontext import Piece, as_list, as_object, count
from proxy.wire.openai.choices import Echo, is_error, read_finish, read_index, read_output
from proxy.wire.openai.plain import decode_plain
from proxy.wire.openai.reports import Reports, is_placeholder
from proxy.wire.openai.usage import billed_usage
from proxy.wire.stream import MAX_OUTPUT_BYTES, UNSEEN, Stream

_ENVELOPE_KEYS = ("id", "object", "created", "model", "system_fingerprint")
_TRAILER_KEYS = {*_ENVELOPE_KEYS, "choices", "usage", "timings", "service_tier", "obfuscation"}
_MOST_UNSEEN = 1 << 16  # in one chunk


class View(Enum):
    """The usage that the client is to read."""

    NONE = auto()
    NONE_THOUGH_INJECTED = auto()  # as NONE, but our asking has moved fields from the finish chunk to the trailer
    ON_FINISH = auto()
    TRAILER = auto()
    RUNNING = auto()  # and the trailer


_ASKED = (View.TRAILER, View.RUNNING)


class ChunkStream(Stream):
    def __init__(
        self,
        framer: Framer,
        view: View,
        envelope: dict[str, Any],
        choices_per_prompt: int,
        echo_of: Callable[[int], Echo] | None,
    ) -> None:
        super().__init__(framer)
        self._view = view
        self._envelope = envelope  # for chunks of our own making; the server's first chunk replaces it
        self._has_envelope = False
        self._is_chat = envelope["object"] != "text_completion"
        self._reports = Reports(self.seen.choices, choices_per_prompt)
        self._echo_of = echo_of
        self._echoes: dict[int, Echo] = {}
        self._last_finished: int | None = None
        self._last_usage: dict[str, Any] = {}
        self._arriving = [0]  # the choices in the latest chunk, which may not have been admitted
        self._unread_usage = b""
        self._plain_sailing = False
        self._hidden_usage = b',"usage":null' if view in _ASKED else b""
        self._finish_chunk = self._trailer = self._done = b""  # events that are kept back

    def feed(self, data: bytes) -> bytes:
        if self._plain_sailing and not (self.framer.buffer or self.waiting):
            return self._on_plain_chunk(data) or super().feed(data)
        return super().feed(data)

    def on_event(self, event: bytes) -> bytes:
        if self._plain_sailing and (output := self._on_plain_chunk(event)):
            return output
        self._read_last_usage()
        output = self._on_any_event(event, self.framer.payload(event))
        choices = self.seen.choices
        one_is_open = len(choices) == 1 and 0 in choices and not (choices[0].finish or self.ended)
        self._plain_sailing = one_is_open and self._view is not View.RUNNING and not self._echo_of
        return output

    def _on_plain_chunk(self, event: bytes) -> bytes:
        """What `_on_any_event` would do, in one pass, leaving a running count unparsed until it is wanted.

        Empty, with nothing changed, unless `event` is one whole plain chunk that fits.
        """
        if event[:6] != b"data: " or event.find(b"\n") != len(event) - 2 or event[-1] != LF or CR in event:
            return b""
        try:
            chunk = decode_plain(event[6:])
        except (ValueError, RecursionError):
            return b""
        entry, usage = chunk.choices[0], bytes(chunk.usage)
        delta = entry.delta
        text = (delta.content or entry.text or "").encode()
        reasoning = (delta.reasoning_content or delta.reasoning or "").encode()
        size = self.size + len(text) + len(reasoning)
        if not self.size < size <= self.size_allowed or size > MAX_OUTPUT_BYTES:
            return b""
        if usage[:1] == b"{":
            self._unread_usage = usage
        elif self._unread_usage:
            self._read_last_usage()
        self.size = size
        self.seen.choices[0].add(text, reasoning)
        return self._without_running_usage(event, usage) if usage else event

    def _read_last_usage(self) -> None:
        if self._unread_usage:
            self._last_usage, self._unread_usage = jsontext.load_object(self._unread_usage), b""
            self._reports.saw_running(self._last_usage, 0)

    def _on_any_event(self, event: bytes, payload: bytes | None) -> bytes:
        chunk = jsontext.load_object(payload) if payload != b"[DONE]" else None
        if not payload or not chunk:
            return self._on_other_event(event, payload)
        if not self._has_envelope and chunk.get("choices"):
            self._envelope.update({key: chunk[key] for key in _ENVELOPE_KEYS if key in chunk})
            self._has_envelope = True
        index, has_news, finishes = self._take_choices(as_list(chunk.get("choices")), chunk.get("usage"))
        if is_error(chunk):
            self.seen.failed = has_news = True
        if "usage" in chunk:
            usage = chunk["usage"]
            if type(usage) is dict and not (has_news or self._says_more(chunk)):
                return self._on_trailer(event, payload, usage)
            event = self._on_running_usage(event, payload, usage, index)
        if self._finish_chunk:
            return self.release() + self._pass_or_hold(event, finishes)
        return self._pass_or_hold(event, finishes) if finishes else event

    def _says_more(self, chunk: dict[str, Any]) -> bool:
        """Whether a chunk with no output has news of the server's own. After a finish, that was moved off it."""
        return self._last_finished is None and any(chunk[key] for key in chunk.keys() - _TRAILER_KEYS)

    def _on_other_event(self, event: bytes, payload: bytes | None) -> bytes:
        if payload and payload.strip() == b"[DONE]":
            self.ended, self._done = True, event
            return b""
        if is_error_line(event):
            self.seen.failed = True
        elif payload is None and self._view is View.ON_FINISH:
            return event  # a keep-alive must not cost the client its usage
        return self.release() + event

    def _take_choices(self, entries: list[Any], usage: object) -> tuple[int | None, bool, bool]:
        """The last choice's index, whether any choice is still under way, and whether one finishes here."""
        found = []
        output = b""
        for position, entry in enumerate(entries):
            if type(entry) is dict:
                index = read_index(entry, position)
                sent = read_output(entry)
                new = self._echo(index).output_of(sent) if self._echo_of else sent
                output += new.joined()
                found.append((index, entry, sent, new))
        if not output and len(found) == 1 and type(usage) is dict and not read_finish(found[0][1]):
            output = UNSEEN * min(self._reports.rise(usage, found[0][0]), _MOST_UNSEEN)
        self._arriving = [index for index, *_ in found]
        self.admit(output)
        has_news = finishes = False
        for index, entry, sent, new in found:
            choice = self.choice(index)
            if self._echo_of:
                self._echo(index).advance(sent.text, choice)
            if new.joined():
                choice.add(new.text, new.reasoning, new.calls)
                has_news = True
            if not choice.finish:
                has_news = True
                if finish := read_finish(entry):
                    choice.finish, self._last_finished, finishes = finish, index, True
        return found[-1][0] if found else None, has_news, finishes

    def _echo(self, index: int) -> Echo:
        if index not in self._echoes and self._echo_of:
            self._echoes[index] = self._echo_of(index)
        return self._echoes[index]

    def _on_running_usage(self, event: bytes, payload: bytes, usage: object, index: int | None) -> bytes:
        if type(usage) is dict:
            self._last_usage = usage
            if index is None:
                self._reports.saw_trailer(usage, self.size, None)
            else:
                self._reports.saw_running(usage, index)
                if self._view is View.RUNNING and not is_placeholder(usage):
                    shown = self._put_right(usage, index)
                    return event if shown == usage else self._edited(event, {"usage": jsontext.dumps(shown)})
        return self._without_running_usage(event, bytes(jsontext.members(payload)["usage"]))

    def _put_right(self, usage: dict[str, Any], index: int) -> dict[str, Any]:
        completion = self._reports.running_count(usage, index)
        total = (count(usage.get("prompt_tokens")) or 0) + completion
        return {**usage, "completion_tokens": completion, "total_tokens": total}

    def _on_trailer(self, event: bytes, payload: bytes, usage: dict[str, Any]) -> bytes:
        self._reports.saw_trailer(usage, self.size, self._last_finished)
        self._trailer, self._last_usage = event, usage
        if not self._finish_chunk:
            return b""
        own = jsontext.members(self.framer.payload(self._finish_chunk) or b"")
        moved = {
            key: value
            for key, value in jsontext.members(payload).items()
            if key not in own and key != "usage" and value != jsontext.NULL
        }
        if moved:
            self._finish_chunk = self._edited(self._finish_chunk, dict(moved))
        return self.release() if self.holding else b""

    def _pass_or_hold(self, event: bytes, finishes: bool) -> bytes:
        if finishes and self._view is View.NONE_THOUGH_INJECTED:
            self.holding = True
        elif not (finishes and self._view is View.ON_FINISH and self.complete):
            return event
        self._finish_chunk = event
        return b""

    def _without_running_usage(self, event: bytes, usage: bytes) -> bytes:
        """Null for a client that asked for usage, and no key for one that did not."""
        if self._hidden_usage and usage == b"null":
            return event
        # With continuous usage this is every chunk, so the common form is cut out where it stands.
        if event.count(b'"usage"') == 1 and (cut := event.replace(b',"usage":' + usage, self._hidden_usage)) != event:
            return cut
        return self._edited(event, {"usage": b"null" if self._hidden_usage else None})

    def _edited(self, event: bytes, changes: dict[str, Piece | None]) -> bytes:
        return self.framer.rewritten(event, jsontext.edit(self.framer.payload(event) or b"", changes))

    def release(self) -> bytes:
        event, self._finish_chunk, self.holding = self._finish_chunk, b"", False
        return event

    @property
    def complete(self) -> bool:
        choices = self.seen.choices.values()
        return self.ended or (bool(choices) and all(choice.finish for choice in choices))

    def evidence(self) -> Evidence:
        self._read_last_usage()
        self._reports.summarise(self.seen, self.size, self.ended)
        return self.seen

    def closing_events(self, usage: Usage) -> bytes:
        billed = billed_usage(self._last_usage, usage)
        if self._view is View.ON_FINISH and self._finish_chunk:
            self._finish_chunk = self._edited(self._finish_chunk, {"usage": jsontext.dumps(billed)})
        wants_trailer = self._view in _ASKED and not (self.seen.failed and not usage.total_tokens)
        return self.release() + (self._billed_trailer(billed) if wants_trailer else b"") + self._done

    def _billed_trailer(self, billed: dict[str, Any]) -> bytes:
        if not self._trailer:
            return self.framer.event(jsontext.dumps({**self._envelope, "choices": [], "usage": billed}))
        theirs = jsontext.load_object(self.framer.payload(self._trailer))
        if theirs.get("choices") == [] and as_object(theirs.get("usage")) == billed:
            return self._trailer
        return self._edited(self._trailer, {"choices": b"[]", "usage": jsontext.dumps(billed)})

    def cut_events(self, usage: Usage) -> bytes:
        events = self.release()
        nothing: dict[str, Any] = {"delta": {}} if self._is_chat else {"text": ""}
        finished = {index for index, choice in self.seen.choices.items() if choice.finish}
        for index in sorted({*self.seen.choices, *self._arriving} - finished):
            choice = {"index": index, **nothing, "logprobs": None, "finish_reason": "length"}
            events += self.release()
            self._finish_chunk = self.framer.event(jsontext.dumps({**self._envelope, "choices": [choice]}))
        self._done = self.framer.event(b"[DONE]")
        return events + self.closing_events(usage)

    def error_event(self, message: str) -> bytes:
        return self.framer.event(OPENAI.error_body(broken_stream(message)))
