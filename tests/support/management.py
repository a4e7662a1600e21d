"""Calling the management API of a running proxy."""

import json
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from tests.support.http import Answer
from tests.support.proxy import Proxy

OWNER, READER = "sk-owner-0001", "sk-reader-0001"
ADMIN_KEYS = [READER, {"key": OWNER, "role": "owner", "name": "olga"}]


class Manager:
    """A path that does not begin with a slash is under /v1/tallygate/. The proxy's config needs ADMIN_KEYS."""

    def __init__(self, proxy: Proxy, key: str | None = OWNER) -> None:
        self.proxy, self.key = proxy, key

    def send(self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Answer:
        credentials = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        target = path if path.startswith("/") else f"/v1/tallygate/{path}"
        with closing(HTTPConnection(urlsplit(self.proxy.admin_url).netloc, timeout=60)) as connection:
            connection.request(method, target, content, {**credentials, **(headers or {})})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def __call__(self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Any:
        """The JSON of an answer that must be a 200."""
        answer = self.send(method, path, body, headers)
        assert answer.status == 200, (answer.status, answer.body)
        return answer.json()

    def new_tenant(self, name: str, **settings: Any) -> str:
        """Makes a tenant, and returns a key of its."""
        self("PUT", f"tenants/{name}", settings)
        return self("POST", f"tenants/{name}/keys")["key"]
