"""Which names become label values. A configured name always does; a name that a client made up never does."""

from collections.abc import Container

OTHER = "other"
MAX_UNLISTED_TENANTS = 10_000  # named by a trusted header, and not in the config
MAX_UNLISTED_MODELS = 1_000  # listed by an upstream, and not in the config
MAX_NAME_LENGTH = 256


class Names:
    """The configured names, and the first `bound` others that a trusted party supplies."""

    def __init__(self, bound: int) -> None:
        self.configured: Container[str] = ()
        self._bound = bound
        self._admitted: set[str] = set()

    def label(self, name: str) -> str:
        if name in self:
            return name
        if len(self._admitted) >= self._bound or not 0 < len(name) <= MAX_NAME_LENGTH:
            return OTHER
        self._admitted.add(name)
        return name

    def __contains__(self, name: str) -> bool:
        return name in self.configured or name in self._admitted
