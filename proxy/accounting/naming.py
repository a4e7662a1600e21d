"""Which model a request is for. Another name for the same model must not escape its price or its limits."""

from proxy.caller import Caller
from proxy.services import Services


def model_names(asked: str, caller: Caller, services: Services) -> tuple[str, str]:
    """The name to record and limit by, and the name whose price and tokenizer apply. Raises if it is not allowed."""
    configured, pool = services.config.models, services.pool
    name = asked or pool.resolve("") or ""
    caller.require(name)
    if name in configured or name in caller.model_limits:
        return name, name
    served = pool.resolve(name)
    meant = served or pool.likely_meant(name) or name
    for alias in (meant, meant.removesuffix(":latest"), name.removesuffix(":latest")):
        if alias in caller.model_limits:
            return alias, alias
        if alias in configured:
            return alias if served else name, alias
    return name, name
