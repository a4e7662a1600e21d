"""The active health check, which is also how a server's models and kind are learned.

Any answer below 500 shows life: a server need not have a model list, and may guard it with a key that only clients
hold. What was learned is kept while the server is away, so its models give 502 and not 404.
"""

from collections.abc import Callable

from proxy.catalog.profiles import recognised
from proxy.upstreams.catalog import MAX_LISTING, read_catalog
from proxy.upstreams.failure import Failure
from proxy.upstreams.upstream import Answer, Upstream

MODELS = "/v1/models"


async def probe(upstream: Upstream, seconds: float, models_changed: Callable[[], None]) -> None:
    path = _path(upstream)
    try:
        answer = await upstream.ask("GET", path, None, {}, seconds, MAX_LISTING)
    except Failure as failure:
        upstream.health.probe_failed(failure)
        return
    if answer.status >= 500 and answer.status != 501:
        upstream.health.fall(f"answered {answer.status} to GET {path}")
    elif answer.status == 401 and upstream.settings.api_key:
        upstream.health.fall("refused its api_key")
    else:
        if path == MODELS and _learn(upstream, answer):
            models_changed()
        upstream.health.probe_passed()


def _path(upstream: Upstream) -> str:
    return (upstream.healthy and upstream.profile.health_path) or MODELS


def _learn(upstream: Upstream, answer: Answer) -> bool:
    """True if routing is affected."""
    old = upstream.catalog
    new = read_catalog(answer.body, answer.headers) if answer.status == 200 else None
    upstream.recognise(new.kind if new else recognised({}, answer.headers).kind)
    if new is None:
        return False
    upstream.catalog = new
    return old is None or (old.kind, list(old.entries), old.aliases, old.windows) != (
        new.kind,
        list(new.entries),
        new.aliases,
        new.windows,
    )
