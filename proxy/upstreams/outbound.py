"""A request on its way to some upstream."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from proxy.upstreams.upstream import Upstream


@dataclass(slots=True, kw_only=True)
class Outbound:
    method: str
    target: str  # the raw path and query
    headers: Mapping[str, str]  # free of hop-by-hop headers; an upstream's api_key replaces any credentials
    model: str | None  # "" if the client named none; None if the request is not about a model, so any server will do
    tenant: str
    body: Callable[[bool, bool], Sequence[bytes | memoryview]]  # (inject_usage, continuous_usage) -> pieces
    injects: bool = False  # the body depends on those two flags
    affinity: Callable[[], Hashable | None] | None = None  # the conversation's key; called only when there is a choice
    pinned: str | None = None  # the name of the only upstream that may answer
    native: str | None = None  # the kind of server whose own API this is
    upstream: Upstream | None = None  # where it is now, so that a cancelled send knows; None while it waits for a slot
    sent: bool = False  # that upstream has been given the request, rather than still being connected to

    def mark_sent(self) -> None:
        self.sent = True
