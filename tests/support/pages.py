"""Reading the console or the portal without a browser."""

import re
from urllib.parse import urlencode

from tests.support.http import Answer, fetch


class Visitor:
    def __init__(self, site_url: str, key: str) -> None:
        """`site_url` ends in a slash."""
        self.url, self.cookie = site_url, ""
        answer = self.send("sign-in", {"key": key})
        assert answer.status == 303, answer.body
        self.cookie = answer.headers["Set-Cookie"].partition(";")[0]

    def get(self, address: str) -> Answer:
        return fetch(self.url + address, headers={"Cookie": self.cookie})

    def send(self, address: str, fields: dict[str, str], headers: dict[str, str] | None = None) -> Answer:
        return fetch(self.url + address, urlencode(fields).encode(), {"Cookie": self.cookie, **(headers or {})})

    def hidden_fields(self, address: str) -> dict[str, str]:
        return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', self.get(address).body.decode()))
