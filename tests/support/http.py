"""One blocking HTTP exchange, with no pool, retry or redirect in the way."""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage
from typing import Any
from urllib.parse import urlsplit


@dataclass
class Answer:
    status: int
    headers: HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    def chunks(self) -> list[dict[str, Any]]:
        """The JSON events of a stream, without [DONE]."""
        return [json.loads(line[5:]) for line in self.body.splitlines() if line.startswith(b"data: {")]


def fetch(url: str, body: Any = None, headers: Mapping[str, str] | None = None, timeout: float = 60) -> Answer:
    """GET, or POST if there is a body. A body that is not bytes is sent as JSON."""
    origin = urlsplit(url).netloc
    headers = dict(headers or {})
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
        headers.setdefault("Content-Type", "application/json")
    with closing(HTTPConnection(origin, timeout=timeout)) as connection:
        connection.request("GET" if body is None else "POST", url.partition(origin)[2] or "/", body, headers)
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
