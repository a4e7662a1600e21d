"""Who is asking, and on what terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from proxy.config import Limits, Plan
from proxy.refusal import Refusal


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
    owner: bool = False  # an admin who may also change things
    manages_keys: bool = False
    prepaid: bool = False
    low_balance: int | None = None  # in picos
    own_prices: tuple[Plan, ...] = ()  # its plan and then itself, where they set any price

    def may_use(self, model: str) -> bool:
        """Ollama answers to a name with and without :latest, so the two are one model."""
        name = model.removesuffix(":latest")
        return self.models is None or name in self.models or f"{name}:latest" in self.models

    def require(self, model: str) -> None:
        if not self.may_use(model):
            raise Refusal(403, "model_not_found", f"This key has no access to the model {model!r}.", param="model")
