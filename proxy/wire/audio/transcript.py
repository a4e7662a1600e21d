"""A transcript as JSON, which is both a whole answer and a stream's last event, and the stream that builds one."""

from typing import Any

from proxy.evidence import Finish, Fragment, Report
from proxy.usage import Usage
from proxy.wire import jsontext
from proxy.wire.dialects import OPENAI, broken_stream
from proxy.wire.framing import Framer, is_error_line
from proxy.wire.jsontext import as_object, count, utf8
from proxy.wire.stream import Stream

_LONGEST_SECONDS = 10**7


def read_report(transcript: dict[str, Any]) -> Report:
    usage = as_object(transcript.get("usage"))
    return Report(
        count(usage.get("input_tokens", usage.get("prompt_tokens"))),
        count(usage.get("output_tokens", usage.get("completion_tokens"))),
        audio_ms=_milliseconds(usage.get("seconds")) or _milliseconds(transcript.get("duration")),
    )


def _milliseconds(seconds: Any) -> int:
    try:
        value = float(seconds)  # vLLM writes a duration as a string
    except (TypeError, ValueError, OverflowError):
        return 0
    return round(value * 1000) if 0 < value < _LONGEST_SECONDS else 0


def with_billed_usage(transcript: bytes, usage: Usage) -> bytes:
    """The same bytes if they state the bill, or state seconds alone: those are what the tokens were estimated from."""
    document = jsontext.load_object(transcript)
    report = read_report(document)
    stated = (report.prompt_tokens, report.completion_tokens)
    in_seconds = report.audio_ms and stated == (None, None)
    if not document or in_seconds or stated == (usage.prompt_tokens, usage.completion_tokens):
        return transcript
    billed = {
        "type": "tokens",
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }
    theirs = as_object(document.get("usage"))
    if "prompt_tokens" in theirs:
        billed.update(prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens)
    return jsontext.assemble(jsontext.readable_members(transcript), {"usage": jsontext.dumps({**theirs, **billed})})


class TranscriptStream(Stream):
    def __init__(self, framer: Framer) -> None:
        super().__init__(framer)
        self._done = b""

    def on_event(self, event: bytes) -> bytes:
        data = jsontext.load_object(self.framer.payload(event))
        if data.get("type") == "transcript.text.delta":
            self.take(Fragment(utf8(data.get("delta"))))
        elif data.get("type") == "transcript.text.done":
            if not self.size:
                self.take(Fragment(utf8(data.get("text"))))
            self.choice().finish = Finish.OTHER
            self.seen.report = read_report(data)
            self.ended, self._done = True, event
            return b""
        elif data.get("error") or is_error_line(event):
            self.seen.failed = True
        return event

    def closing_events(self, usage: Usage) -> bytes:
        theirs = self.framer.payload(self._done) or b""
        billed = with_billed_usage(theirs, usage)
        return self._done if billed == theirs else self.framer.rewritten(self._done, billed)

    def cut_events(self, usage: Usage) -> bytes:
        done = {"type": "transcript.text.done", "text": self.choice().text.decode(errors="replace")}
        return self.framer.event(with_billed_usage(jsontext.dumps(done), usage))

    def error_event(self, message: str) -> bytes:
        return self.framer.event(OPENAI.error_body(broken_stream(message)))
