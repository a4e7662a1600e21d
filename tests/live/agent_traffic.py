"""What an agent sends and is answered, and the same request in each API's words."""

import json
from dataclasses import dataclass, field
from typing import Any

from tests.live.families import Call, Family

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def _tool(name, description, required, **types):
    properties = {key: {"type": kind, "description": f"The {key.replace('_', ' ')}"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": description, "parameters": parameters}


TOOLS = [
    _tool("get_weather", "Get the weather in a city, such as Zürich.", ["city"], city="string", unit="string"),
    _tool("search_code", "Search the repository.", ["pattern"], pattern="string", limit="integer", exact="boolean"),
    _tool("write_file", "Write a file.", ["path", "text"], path="string", text="string"),
]
CODE = 'def greet(name):\n    """Say it."""\n    if not name:\n        return "\\n"\n\n    print(f"Grüezi, {name}!")'
WEATHER: Call = ("get_weather", {"city": "Zürich", "unit": "celsius"})
SEARCH: Call = ("search_code", {"pattern": r"def \w+\(", "limit": 25, "exact": True})
WRITE: Call = ("write_file", {"path": "src/greet.py", "text": CODE})
THOUGHT = "The user wants the weather in Zürich. I have a tool for that, so I will call it with celsius as the unit."
REPLY = "It is about 4 °C and overcast in Zürich, so take a warm coat."

SYSTEM = {"role": "system", "content": "You are a careful assistant. Use tools when they help."}
QUESTION = {"role": "user", "content": "What is the weather in Zürich right now?"}
EARLIER = [{"role": "user", "content": "Name two rivers."}, {"role": "assistant", "content": "The Rhône and the Po."}]


def _tool_round(*calls: Call, **more: str) -> list[dict[str, Any]]:
    made = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for number, (name, given) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": '{"degrees": 4}'} for call in made]
    return [{"role": "assistant", "content": None, "tool_calls": made, **more}, *results]


@dataclass
class Scene:
    name: str
    messages: list[dict[str, Any]] = field(default_factory=lambda: [SYSTEM, QUESTION])
    tools: list[dict[str, Any]] = field(default_factory=lambda: TOOLS)
    thinking: bool | None = None  # None leaves it to the server
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    paths: tuple[str, ...] = (CHAT,)

    def request(self, path: str, model: str, stream: bool, cap: int = 400) -> dict[str, Any]:
        body = {CHAT: self._chat, MESSAGES: self._messages, RESPONSES: self._responses}[path](cap)
        if self.thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": self.thinking}
        return {"model": model, "stream": stream} | {key: value for key, value in body.items() if value != []}

    def _chat(self, cap):
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        return {"messages": self.messages, "tools": tools, "max_tokens": cap}

    def _messages(self, cap):
        turns = []
        for message in self.messages[1:]:
            blocks = [{"type": "thinking", "thinking": thought} for thought in _given(message, "reasoning_content")]
            if message["role"] == "tool":
                blocks += [
                    {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
                ]
            else:
                blocks += [{"type": "text", "text": text} for text in _given(message, "content")]
            for call in message.get("tool_calls", ()):
                name, given = call["function"]["name"], json.loads(call["function"]["arguments"])
                blocks += [{"type": "tool_use", "id": call["id"], "name": name, "input": given}]
            turns.append({"role": message["role"].replace("tool", "user"), "content": blocks})
        tools = [{**tool, "input_schema": tool["parameters"]} for tool in self.tools]
        return {"system": self.messages[0]["content"], "messages": turns, "tools": tools, "max_tokens": cap}

    def _responses(self, cap):
        items = []
        for message in self.messages[1:]:
            for thought in _given(message, "reasoning_content"):
                items += [
                    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
                ]
            if message["role"] == "tool":
                items += [
                    {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
                ]
            elif message["content"]:
                items += [{"type": "message", "role": message["role"], "content": message["content"]}]
            for call in message.get("tool_calls", ()):
                items += [{"type": "function_call", "call_id": call["id"], **call["function"]}]
        tools = [{"type": "function", **tool} for tool in self.tools]
        return {"instructions": self.messages[0]["content"], "input": items, "tools": tools, "max_output_tokens": cap}


def _given(message, key):
    return [message[key]] if message.get(key) else []


_EVERY_API = (CHAT, MESSAGES, RESPONSES)


def prompts(family: Family) -> list[Scene]:
    """Requests of which only the prompt is judged."""
    asked = [SYSTEM, *EARLIER, QUESTION]
    parts = {
        "role": "user",
        "content": [{"type": "text", "text": "Two things."}, {"type": "text", "text": "Be brief."}],
    }
    scenes = [
        Scene("no system message", [QUESTION], tools=[]),
        Scene("several turns", asked, tools=[], paths=_EVERY_API),
        Scene("thinking off", asked, thinking=False),
        Scene("developer", [SYSTEM | {"role": "developer"}, QUESTION]),
        Scene("parts", [SYSTEM, parts]),
        Scene("strict tools", tools=[{"strict": True, **tool} for tool in TOOLS], paths=(CHAT, RESPONSES)),
        Scene("a bare tool", tools=[{"name": "ping", "parameters": {"type": "object", "properties": {}}}]),
        Scene("prefill", [*asked, {"role": "assistant", "content": "The weather is"}], paths=(CHAT, MESSAGES)),
        Scene("a result", [*asked, *_tool_round(WRITE)], paths=_EVERY_API),
        Scene("a reasoned call", [*asked, *_tool_round(WEATHER, reasoning_content=THOUGHT)], paths=_EVERY_API),
        Scene("past reasoning", [SYSTEM, EARLIER[0], EARLIER[1] | {"reasoning_content": THOUGHT}, QUESTION]),
    ]
    return scenes + [Scene("two results", [*asked, *_tool_round(WEATHER, SEARCH)])] * family.parallel_calls


def answers(family: Family) -> list[Scene]:
    """Requests with an answer, for those shapes that the family's models write."""
    scenes = [
        Scene("text", thinking=False, text=REPLY),
        Scene("one call", thinking=False, calls=[WEATHER], paths=_EVERY_API),
        Scene("escaped code", thinking=False, calls=[WRITE], paths=(CHAT, MESSAGES)),
        Scene("numbers", thinking=False, calls=[SEARCH]),
    ]
    if family.parallel_calls:
        scenes += [Scene("parallel calls", thinking=False, calls=[WEATHER, SEARCH], paths=(CHAT, RESPONSES))]
    if family.text_beside_calls:
        scenes += [Scene("text and a call", thinking=False, text="I will look that up.", calls=[WEATHER])]
    if family.reasons:
        scenes += [
            Scene("reasoning and text", reasoning=THOUGHT, text=REPLY),
            Scene("reasoning and a call", reasoning=THOUGHT, calls=[WEATHER], paths=_EVERY_API),
        ]
    return scenes
