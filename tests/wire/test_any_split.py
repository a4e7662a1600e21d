"""However the network splits a stream, the client reads the same bytes and the tenant gets the same bill."""

import json
from itertools import pairwise
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.counting.judge import Case
from proxy.refusal import Refusal
from proxy.usage import Counts, Source
from proxy.wire import routes
from proxy.wire.framing import framer_for


def streamed_captures():
    for file in sorted((Path(__file__).parents[1] / "captures").glob("*.jsonl")):
        for capture in map(json.loads, file.read_text().splitlines()):
            content_type = {name.lower(): value for name, value in capture["headers"]}.get("content-type", "")
            route = routes.find(capture["method"], capture["path"])
            if isinstance(route, routes.Metered) and framer_for(content_type) and capture["body"]:
                try:
                    call = route.api.inspect(capture["request"].encode(), "application/json")
                except Refusal:
                    continue
                yield call, content_type, capture["body"].encode()


CAPTURES = list(streamed_captures())
SPELLINGS = {
    "as sent": lambda body: body,
    "CRLF": lambda body: body.replace(b"\n", b"\r\n"),
    "CR": lambda body: body.replace(b"\n", b"\r"),
    "no space": lambda body: body.replace(b"data: ", b"data:"),
    "comments": lambda body: body.replace(b"\n\n", b"\n\n: keep-alive\n\n"),
    "ids": lambda body: body.replace(b"data: ", b"id: 7\ndata: "),
    "two lines": lambda body: body.replace(b"data: {", b"data: {\ndata: "),
    "BOM": lambda body: b"\xef\xbb\xbf" + body,
    "unterminated": lambda body: body.rstrip(b"\n"),
}


def relay(call, content_type, pieces):
    stream = call.open_stream(framer_for(content_type), True, False)
    output = b"".join(stream.feed(piece) for piece in pieces if not stream.ended)
    output += b"" if stream.ended else stream.end_input()
    assert stream.complete
    case = Case(stream.evidence(), call.prompt, call.choices, call.cap, True)
    by_words = Counts([len(text.split()) for text in case.texts()], Source.TOKENIZER)
    prompt = Counts([9] * max(1, len(call.prompt.inputs)), Source.TOKENIZER)
    bill = case.bill(
        prompt if case.doubts_prompt() else None, case.output(by_words) if case.doubts_completion() else None
    )
    return output + stream.finish(bill.usage), bill


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(st.sampled_from(CAPTURES), st.sampled_from(sorted(SPELLINGS)), st.data())
def test_any_split_gives_the_same_output_and_bill(capture, spelling, data):
    call, content_type, as_sent = capture
    body = SPELLINGS[spelling](as_sent) if "event-stream" in content_type else as_sent
    near_line_ends = [at + step for at, byte in enumerate(body) if byte in b"\r\n" for step in (0, 1)]
    cuts = data.draw(st.sets(st.integers(0, len(body)) | st.sampled_from(near_line_ends), max_size=60))
    pieces = [body[start:end] for start, end in pairwise(sorted({0, len(body), *cuts}))]

    output, bill = relay(call, content_type, pieces)

    assert (output, bill) == relay(call, content_type, [body])
    assert bill == relay(call, content_type, [as_sent])[1]


def test_one_byte_at_a_time_is_the_same_too():
    assert len(CAPTURES) > 100
    for call, content_type, body in CAPTURES:
        assert relay(call, content_type, [bytes([byte]) for byte in body]) == relay(call, content_type, [body])
