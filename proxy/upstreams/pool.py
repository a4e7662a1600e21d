"""The fleet behind one address.

A request moves to another server only while nothing has reached the client, and never after a silence, when the first
may still be generating. However `send` ends, it leaves no slot taken and no connection open but the reply's own.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from functools import partial

from proxy.config import Config
from proxy.refusal import Refusal
from proxy.upstreams.attempt import WORTH_ANOTHER_SERVER, attempt
from proxy.upstreams.balance import choose
from proxy.upstreams.failure import Failure, Fault
from proxy.upstreams.link import Connections
from proxy.upstreams.listing import listing
from proxy.upstreams.outbound import Outbound
from proxy.upstreams.probe import probe
from proxy.upstreams.reply import Reply
from proxy.upstreams.routes import Routes
from proxy.upstreams.slots import Slots
from proxy.upstreams.upstream import Upstream, link_to, public_url

log = logging.getLogger(__name__)

FIRST_PROBE_SECONDS = 1.0
MAX_SERVERS = 3  # for one request, which might itself be what crashes them


class Pool:
    def __init__(self, config: Config) -> None:
        self.upstreams: list[Upstream] = []
        self._connections = Connections()
        self._slots = Slots()
        self._watchers: dict[Upstream, asyncio.Task[None]] = {}
        self._probed: dict[Upstream, asyncio.Event] = {}  # those whose first probe is still out
        self._started = False
        self.reconfigure(config)

    async def start(self) -> None:
        self._started = True
        self._watch_the_fleet()
        await self.probed(FIRST_PROBE_SECONDS)

    async def probed(self, seconds: float) -> None:
        """Waits until every server has been probed once, or for `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for event in list(self._probed.values()):
                    await event.wait()

    def reconfigure(self, config: Config) -> None:
        """A server that keeps its name and URL keeps its state. Raises ConfigError before changing anything."""
        links = [link_to(settings, config, self._connections) for settings in config.upstreams]
        known = {(upstream.name, upstream.url): upstream for upstream in self.upstreams}
        self._config = config
        self.upstreams = []
        for settings, link in zip(config.upstreams, links, strict=True):
            if upstream := known.get((settings.name, public_url(settings))):
                upstream.configure(settings, config, link)
            self.upstreams.append(upstream or Upstream(settings, config, link, self._slots.reconsider))
        self._reroute()
        if self._started:
            self._watch_the_fleet()

    async def close(self) -> None:
        self._started = False
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)
        self._watchers.clear()
        await self._connections.close()

    def resolve(self, model: str) -> str | None:
        """The served name that a client's name means, or None if nobody lists it."""
        return self._routes.resolve(model)

    def context_window(self, model: str) -> int | None:
        return self._routes.context_window(model)

    def serving(self, model: str) -> Upstream:
        """The least loaded server for a model, healthy if any is. Raises Refusal if there is none."""
        servers = self._routes.candidates(model)
        return servers[0] if len(servers) == 1 else choose(_untried(servers, []), None)

    async def listing(self, path: str, credentials: Mapping[str, str], allowed: Callable[[str], bool]) -> bytes:
        return await listing(self.upstreams, path, credentials, allowed)

    async def send(self, outbound: Outbound) -> Reply:
        """Returns the first good reply, or else the last error that a server gave. Raises Refusal if none answered."""
        tried: list[Upstream] = []
        errors: list[Reply] = []
        refusal: Refusal | None = None
        while True:
            try:
                upstream, has_spare = self._claim(outbound, tried) or await self._queue(outbound, tried)
            except Refusal:
                if not tried:
                    raise
                outbound.upstream = tried[-1]
                break
            outbound.upstream = upstream
            tried.append(upstream)
            try:
                reply = await attempt(upstream, outbound, self._config, has_spare)
            except Failure as failure:
                refusal = self._failed(upstream, outbound, failure)
                if has_spare and failure.fault in (Fault.UNREACHABLE, Fault.BROKEN):
                    continue
                break
            except BaseException:
                self._slots.free(upstream, outbound.tenant)
                raise
            if not (has_spare and reply.status in WORTH_ANOTHER_SERVER):
                if errors and reply.status < 400:
                    _blame(errors)
                reply.hold(partial(self._slots.free, upstream, outbound.tenant))
                return reply
            self._slots.free(upstream, outbound.tenant)
            errors.append(reply)
        if errors:
            outbound.upstream = errors[-1].upstream
            return errors[-1]
        assert refusal is not None
        raise refusal

    def _eligible(self, outbound: Outbound, tried: list[Upstream]) -> list[Upstream]:
        servers = self._routes.candidates(outbound.model, outbound.pinned, outbound.native)
        if len(servers) > 1 or tried:
            servers = _untried(servers, tried)
        if not servers:
            raise Refusal(502, "upstream_error", "No other upstream serves this model.")
        return servers

    def _claim(self, outbound: Outbound, tried: list[Upstream]) -> tuple[Upstream, bool] | None:
        """A server on which a slot has been taken, and whether there is a spare. None if all are full."""
        servers = self._eligible(outbound, tried)
        free = [upstream for upstream in servers if upstream.has_room]
        if not free:
            return None
        upstream = free[0]
        if len(free) > 1:
            affinity = outbound.affinity if self._config.routing.prefix_affinity else None
            upstream = choose(free, affinity() if affinity else None)
        self._slots.take(upstream, outbound.tenant)
        return upstream, len(servers) > 1 and len(tried) + 1 < MAX_SERVERS

    async def _queue(self, outbound: Outbound, tried: list[Upstream]) -> tuple[Upstream, bool]:
        outbound.upstream = None
        routing = self._config.routing
        find = partial(self._eligible, outbound, tried)
        has_spare = len(find()) > 1 and len(tried) + 1 < MAX_SERVERS
        return await self._slots.wait(outbound.tenant, find, routing.queue_timeout, routing.queue_size), has_spare

    def _failed(self, upstream: Upstream, outbound: Outbound, failure: Failure) -> Refusal:
        if upstream.healthy:
            log.warning("upstream %s %s", upstream.name, failure.cause)
        upstream.health.request_failed(failure)  # first, so that the slot is not handed to a waiter in vain
        self._slots.free(upstream, outbound.tenant)
        return failure.refusal(upstream.name)

    def _reroute(self) -> None:
        self._routes = Routes(self.upstreams)
        self._slots.reconsider()

    def _watch_the_fleet(self) -> None:
        for gone in self._watchers.keys() - set(self.upstreams):
            self._watchers.pop(gone).cancel()
            self._probed.pop(gone, None)
        for upstream in self.upstreams:
            if upstream not in self._watchers:
                self._probed[upstream] = asyncio.Event()
                self._watchers[upstream] = asyncio.create_task(self._watch(upstream), name=f"probe {upstream.name}")

    async def _watch(self, upstream: Upstream) -> None:
        while True:
            try:
                await probe(upstream, self._config.timeouts.connect * 2, self._reroute)
            except Exception:
                log.exception("could not probe upstream %s", upstream.name)
            if first := self._probed.pop(upstream, None):
                first.set()
            await asyncio.sleep(self._config.routing.health_interval)


def _untried(servers: list[Upstream], tried: list[Upstream]) -> list[Upstream]:
    """The healthy ones; but when all seem down, trying costs less than refusing in error."""
    healthy = [upstream for upstream in servers if upstream.health.up]
    return [upstream for upstream in healthy or servers if upstream not in tried]


def _blame(errors: list[Reply]) -> None:
    """Another server took the same request, so these errors were not the client's doing."""
    for error in errors:
        if error.status >= 500:
            error.upstream.health.stumbled(f"answered {error.status} to requests that another server took")
