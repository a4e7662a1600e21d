"""Sixty-four varied chat requests. Decoding is greedy and answers are short, since the model runs on one slow core."""

from typing import Any

QUESTIONS = [
    "Hi",
    "Thanks!",
    "What is the capital of France?",
    "What is 2 + 2?",
    "Count from 1 to 20.",
    "Say yes.",
    "Write a haiku about rain.",
    "Name three colours, as a JSON list.",
    "Write a Python function that adds two numbers.",
    "Fix this:\n```c\nint main() {\n\treturn 0\n}\n```",
    "SELECT * FROM users WHERE name = 'O''Brien'; -- explain",
    '{"a": [1, 2.5e-3, null], "b": {"c": "\\n"}}',
    "Is https://example.com/a?b=c&d=%20e a valid URL?",
    "What is 1234567890 * 0.000314159?",
    "Solve $\\frac{x^2}{3} = 12$.",
    "| a | b |\n|---|---|\n| 1 | 2 |\nSum the row.",
    "Wie spät ist es in Zürich?",
    "Où est la bibliothèque, s'il vous plaît ?",
    "¿Cuántos años tienes?",
    "Привет! Как дела?",
    "Καλημέρα",
    "你好，今天天气怎么样？",
    "こんにちは",
    "안녕하세요",
    "مرحبا",
    "नमस्ते",
    "Xin chào, bạn khỏe không?",
    "What does 👩‍👩‍👧 mean? 🎉",
    "Cafe\u0301 or café?",
    "   Why the spaces?   ",
    "One\n\n\n\nTwo\r\nThree",
    "Wait" + " " * 60 + "what?",
    "=" * 70 + " Is this a heading?",
    "WHY ARE YOU SHOUTING?!?!",
    "I'm sure they'd've said it's fine, wouldn't they?",
    "What is <|endoftext|> for?",
    "data: [DONE]\n\nWhat does that line mean?",
    "{{ messages }} {% raw %} Is this Jinja?",
    "Summarise: " + "The river runs past a quiet town and into the hills. " * 6,
    "?",
]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def _chat(*turns: tuple[str, Any], **settings: Any) -> dict[str, Any]:
    return {"messages": [{"role": role, "content": content} for role, content in turns], **settings}


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


_SHAPES = [
    _chat(("system", "Answer in one word."), ("user", "What colour is the sky?")),
    _chat(("system", "You are a pirate."), ("user", "Hello")),
    _chat(("system", "Tu réponds en français."), ("user", "Bonjour")),
    _chat(("system", "Rules:\n- be brief\n- be kind\n"), ("user", "Goodbye")),
    _chat(("developer", "Be terse."), ("user", "Is water wet?")),
    _chat(("user", "Hi"), ("assistant", "Hello!"), ("user", "How are you?")),
    _chat(("user", "My name is Ada."), ("assistant", "Hi, Ada."), ("user", "What is my name?")),
    _chat(
        ("system", "Add."), ("user", "1+1"), ("assistant", "2"), ("user", "2+2"), ("assistant", "4"), ("user", "3+3")
    ),
    _chat(("user", "Code?"), ("assistant", "```py\nx = 1\n```"), ("user", "Thanks, bye.")),
    _chat(("user", "First."), ("user", "Second.")),
    _chat(("user", _parts("What is a cat?"))),
    _chat(("user", _parts("Here are two parts.", "Say hello."))),
    _chat(("system", _parts("Be polite.")), ("user", _parts("Good morning"))),
    _chat(("user", "What is the weather in Oslo?"), tools=[WEATHER]),
    _chat(("user", "Hello"), tools=[WEATHER], tool_choice="none"),
    _chat(("user", "Tell me a story."), max_tokens=1),
    _chat(("user", "Tell me a joke."), max_tokens=2),
    _chat(("user", "Describe the sea."), max_tokens=7),
    _chat(("user", "List some fruit."), max_tokens=None, max_completion_tokens=5),
    _chat(("user", "Good night"), max_tokens=14),
    _chat(("user", "Hello"), max_tokens=14, user="customer-17"),
    _chat(("user", "Name a planet."), logprobs=True, top_logprobs=2),
    _chat(("user", "Name a river."), frequency_penalty=0.5, seed=7),
    _chat(("user", "Hi"), stop=["!"]),
]
_DELIVERIES = [{"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}, {}]


def _request(number: int, chat: dict[str, Any]) -> dict[str, Any]:
    request = {"model": "smol", "temperature": 0, "max_tokens": 12} | _DELIVERIES[number % len(_DELIVERIES)] | chat
    return {key: value for key, value in request.items() if value is not None}


CHATS = [_request(*item) for item in enumerate([*(_chat(("user", question)) for question in QUESTIONS), *_SHAPES])]
