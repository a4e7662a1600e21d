"""Building a Prompt from the shapes that several APIs share."""

from collections.abc import Sequence
from typing import Any

from proxy.prompt import Media, Prompt
from proxy.refusal import bad_request
from proxy.wire import jsontext
from proxy.wire.fields import Fields


def conversation(
    messages: list[dict[str, Any]],
    media: Sequence[Media] = (),
    tools: list[Any] | None = None,
    template_arguments: dict[str, Any] | None = None,
) -> Prompt:
    """`messages` are in OpenAI's chat form, and each `content` is a string."""
    size = 0
    for message in messages:
        size += _utf8_length(message["content"])
        if len(message) > 2:
            size += _json_length({key: value for key, value in message.items() if key not in ("role", "content")})
    for extra in (tools, template_arguments):
        if extra:
            size += _json_length(extra)
    return Prompt(
        messages=messages,
        tools=tools or None,
        template_arguments=template_arguments or {},
        media=media,
        text_bytes=size,
    )


def plain(inputs: Sequence[str | int], media: Sequence[Media] = ()) -> Prompt:
    size = sum(_utf8_length(text) for text in inputs if isinstance(text, str))
    return Prompt(inputs=inputs, media=media, text_bytes=size)


def read_inputs(fields: Fields, key: str) -> Prompt:
    """A text, token ids, or a list of either. llama.cpp also takes objects that carry media beside a text."""
    value = fields.value(key)
    if value is None:
        return plain(())
    # One id among the items makes them one sequence.
    several = type(value) is list and not any(type(item) is int for item in value)
    inputs: list[str | int] = []
    media: list[Media] = []
    for item in value if several else [value]:
        if type(item) is dict and type(item.get("prompt_string")) is str:
            media += (fields.media("image", data) for data in jsontext.as_list(item.get("multimodal_data")))
            item = item["prompt_string"]
        if type(item) is str:
            inputs.append(item)
        elif type(item) is list and set(map(type, item)) <= {int}:
            inputs.append(len(item))
        else:
            raise fields.wrong_type(key, "a string, an array of token ids, or an array of either")
    return plain(inputs, media)


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(jsontext.utf8(text))


def _json_length(value: object) -> int:
    try:
        return len(jsontext.dumps(value))
    except RecursionError:
        raise bad_request("The request body cannot be read: it is nested too deeply.") from None
