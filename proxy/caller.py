"""Who is asking, and on what terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from proxy.config import Limits


@dataclass(frozen=True, slots=True)
class Caller:
    """A tenant as seen through one key, with its plan already applied."""

    tenant: str
    key_id: str = ""
    limits: Limits | None = None
    key_limits: Limits | None = None
    model_limits: Mapping[str, Limits] = field(default_factory=dict)
    models: frozenset[str] | None = None  # None allows every model
    observe_only: bool = False
    invented: bool = False  # the client chose this name, by its key; so it must not become a metric label
    admin: bool = False

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models
