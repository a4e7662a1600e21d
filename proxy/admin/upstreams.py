"""Upstreams, and draining one: it finishes what it has and takes nothing new, on every replica."""

import msgspec

from proxy.admin.session import Session, in_the_file, not_found, now_ms
from proxy.admin.views import Page, Paging, page_in_order
from proxy.directory import Change, Directory
from proxy.directory.entries import Drain
from proxy.upstreams import Pool


class UpstreamView(msgspec.Struct, kw_only=True):
    """`in_flight` and `queued` count the requests of the worker that answers; the metrics have every worker's."""

    name: str
    healthy: bool
    draining: bool
    models: list[str]
    in_flight: int
    queued: int


async def list_upstreams(session: Session, query: Paging, pool: Pool) -> Page[UpstreamView]:
    """List the upstreams, in the config file's order."""
    session.require_admin()
    return page_in_order(_views(session.directory, pool), query, lambda view: view.name)


async def drain_upstream(session: Session, name: str, pool: Pool) -> UpstreamView:
    """Send nothing new to an upstream."""

    def decide(directory: Directory) -> Change:
        _drains_in_the_file(directory, name)
        marks = [] if directory.entries.get(Drain, name) else [Drain(name=name, created_ms=now_ms(directory))]
        return Change("upstream.drained", "", name, put=marks)

    await session.commit(decide)
    return _view(session.directory, pool, name)


async def resume_upstream(session: Session, name: str, pool: Pool) -> UpstreamView:
    """Send requests to a drained upstream again."""

    def decide(directory: Directory) -> Change:
        if _drains_in_the_file(directory, name):
            raise in_the_file(f"The draining of {name!r}")
        mark = directory.entries.get(Drain, name)
        return Change("upstream.resumed", "", name, remove=[mark] if mark else [])

    await session.commit(decide)
    return _view(session.directory, pool, name)


def _drains_in_the_file(directory: Directory, name: str) -> bool:
    for upstream in directory.config.upstreams:
        if upstream.name == name:
            return upstream.draining
    raise not_found("upstream", name)


def _view(directory: Directory, pool: Pool, name: str) -> UpstreamView:
    for view in _views(directory, pool):
        if view.name == name:
            return view
    raise not_found("upstream", name)


def _views(directory: Directory, pool: Pool) -> list[UpstreamView]:
    draining = directory.draining()
    return [
        UpstreamView(
            name=each.name,
            healthy=each.healthy,
            draining=each.name in draining,
            models=list(each.models),
            in_flight=each.in_flight,
            queued=each.queued,
        )
        for each in pool.upstreams
    ]
