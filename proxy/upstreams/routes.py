"""Which servers may answer for a model name. A table is never changed; a new one replaces it."""

from collections.abc import Sequence

from proxy.refusal import Refusal, bad_request
from proxy.upstreams.catalog import other_spelling
from proxy.upstreams.upstream import Upstream


class Routes:
    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self._all = list(upstreams)
        self._by_name = {upstream.name: upstream for upstream in upstreams}
        self._servers: dict[str, list[Upstream]] = {}  # by every name that they answer to
        self._served: dict[str, str] = {}
        self._windows: dict[str, int] = {}
        for upstream in upstreams:
            self._add(upstream)
        models = {model for upstream in upstreams for model in upstream.models}
        self._served.update({model: model for model in models})  # a model's own name beats another's alias
        self._by_bare_name = {_bare(model): model for model in sorted(models)}
        self._only_model = models.pop() if len(models) == 1 else None
        # A name that nobody lists may yet be served by a lone server, or by one whose list could not be read.
        self._for_unlisted = [
            upstream
            for upstream in upstreams
            if upstream.settings.models is None and (upstream.catalog is None or len(upstreams) == 1)
        ]
        self._any_name = len(upstreams) == len(self._for_unlisted) == 1 and upstreams[0].profile.any_name

    def _add(self, upstream: Upstream) -> None:
        for name, model in _names(upstream).items():
            self._servers.setdefault(name, []).append(upstream)
            self._served.setdefault(name, model)
            if window := _window(upstream, model):
                self._windows[name] = max(window, self._windows.get(name, 0))

    def resolve(self, model: str) -> str | None:
        return self._served.get(model) or (self._only_model if self._any_name or not model else None)

    def likely_meant(self, unlisted: str) -> str | None:
        """What would answer, if anything does: servers may ignore a name's case, its namespace, or all of it."""
        return self._by_bare_name.get(_bare(unlisted)) or self._only_model

    def context_window(self, model: str) -> int | None:
        return self._windows.get(self.resolve(model) or model)

    def candidates(self, model: str | None, pinned: str | None = None, native: str | None = None) -> list[Upstream]:
        """Never empty: raises Refusal instead."""
        if pinned is not None:
            if pinned not in self._by_name:
                raise Refusal(404, "not_found", f"The upstream that held this, {pinned}, is no longer in service.")
            return [self._by_name[pinned]]
        servers = self._all if model is None else self._servers.get(model) or self._unlisted(model)
        if native is not None and len(servers) > 1:
            return [upstream for upstream in servers if upstream.profile.native_api == native] or servers
        return servers

    def _unlisted(self, model: str) -> list[Upstream]:
        if not model and self._only_model is not None:
            return self._servers[self._only_model]
        if self._for_unlisted:
            return self._for_unlisted
        if not model:
            raise bad_request("Several models are served here, so the request must name one in `model`.", "model")
        raise Refusal(404, "model_not_found", f"The model `{model[:200]}` does not exist.", param="model")


def _bare(name: str) -> str:
    return name.rpartition("/")[2].casefold().removesuffix(":latest")


def _names(upstream: Upstream) -> dict[str, str]:
    """Each name that the server answers to, and the model that it means."""
    models = dict.fromkeys(upstream.models)
    aliases = upstream.catalog.aliases if upstream.catalog else {}
    names = {alias: model for alias, model in aliases.items() if model in models}
    names |= {
        other_spelling(model): model for model in models if upstream.profile.tags_names or model.endswith(":latest")
    }
    return names | {model: model for model in models}


def _window(upstream: Upstream, model: str) -> int | None:
    if upstream.catalog is None:
        return None
    windows = upstream.catalog.windows
    if upstream.profile.any_name and len(upstream.catalog.entries) == 1:
        return next(iter(windows.values()), None)
    return windows.get(model)
