"""A batch of commands to a single node, to the master that Sentinels name, or to a Cluster. The only user of redis-py.

redis-py's own timeouts and retries are off: the link has the deadline, and knows what is safe to send again.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import hiredis
from redis import exceptions
from redis.asyncio import Connection, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from proxy import config

log = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 0.5

_Commands = Sequence[tuple[bytes | str | int, ...]]
_pack: Callable[[Any], bytes] = hiredis.pack_command  # redis-py's asyncio client packs in Python


class Topology(ABC):
    failures = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
    broken = exceptions.ConnectionError
    no_script = exceptions.NoScriptError

    @abstractmethod
    async def connect(self) -> None:
        """Start afresh."""

    @abstractmethod
    async def exchange(self, commands: _Commands) -> list[Any]:
        """The replies in order. An error reply is an exception in the list."""

    @abstractmethod
    async def close(self) -> None: ...

    async def moved(self) -> bool:
        return False


def topology_of(settings: config.Redis) -> Topology:
    if settings.cluster:
        return _Cluster(settings)
    return _Monitored(settings) if settings.sentinels else _Node(settings)


def _options(settings: config.Redis) -> dict[str, Any]:
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": None,
        "socket_connect_timeout": None,
        "retry": Retry(NoBackoff(), 0),
        **parse_url(settings.url),
    }
    if settings.password:
        options["password"] = settings.password
    if settings.ca_file and _uses_tls(settings):
        options["ssl_ca_certs"] = str(settings.ca_file)
    return options


def _uses_tls(settings: config.Redis) -> bool:
    return settings.url.startswith("rediss:")


class _Node(Topology):
    def __init__(self, settings: config.Redis) -> None:
        options = _options(settings)
        self._connection: Connection = options.pop("connection_class", Connection)(**options)

    async def connect(self) -> None:
        await self._connection.disconnect(nowait=True)
        await self._connection.connect()  # type: ignore[no-untyped-call]
        await self._connection.send_command("PING")
        await self._connection.read_response()

    async def exchange(self, commands: _Commands) -> list[Any]:
        connection, replies = self._connection, []
        await connection.send_packed_command(b"".join(map(_pack, commands)), check_health=False)
        for _ in commands:
            try:
                replies.append(await connection.read_response())
            except exceptions.ResponseError as error:
                replies.append(error)
        return replies

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)


class _Monitored(_Node):
    def __init__(self, settings: config.Redis) -> None:
        super().__init__(settings)
        self._name = urlsplit(settings.url).netloc.rpartition("@")[2].partition(":")[0]  # `hostname` folds its case
        options = {
            "password": settings.sentinel_password,
            "protocol": 2,
            "socket_timeout": _DISCOVERY_SECONDS,
            "socket_connect_timeout": _DISCOVERY_SECONDS,
            "retry": Retry(NoBackoff(), 0),
            "ssl": _uses_tls(settings),
            "ssl_ca_certs": _options(settings).get("ssl_ca_certs"),
        }
        self._sentinel = Sentinel(settings.sentinels, sentinel_kwargs=options)

    async def connect(self) -> None:
        self._connection.host, self._connection.port = await self._sentinel.discover_master(self._name)
        await super().connect()

    async def moved(self) -> bool:
        try:
            master = await self._sentinel.discover_master(self._name)
        except self.failures as error:
            log.debug("No Sentinel names a master (%s): keeping the one we have", error)
            return False
        return bool(master != (self._connection.host, self._connection.port))

    async def close(self) -> None:
        await super().close()
        for sentinel in self._sentinel.sentinels:
            await sentinel.aclose()


class _Cluster(Topology):
    def __init__(self, settings: config.Redis) -> None:
        options = _options(settings)
        options.pop("connection_class", None)
        # Retries are how redis-py follows a slot that has moved. The timeouts let it pass over a frozen node.
        options.update(retry=Retry(NoBackoff(), 2), socket_connect_timeout=_DISCOVERY_SECONDS)
        options.update(socket_timeout=max(_DISCOVERY_SECONDS, 2 * settings.timeout))
        self._configured = (options.pop("host"), options.pop("port", 6379))
        self._learned: list[tuple[str, int]] = []
        self._options: dict[str, Any] = options | {"ssl": _uses_tls(settings)}
        self._cluster = self._client()

    def _client(self) -> RedisCluster:
        """The configured node may be gone for good, or every address but its name may have changed."""
        addresses = dict.fromkeys([self._configured, *self._learned])
        return RedisCluster(startup_nodes=[ClusterNode(*address) for address in addresses], **self._options)

    async def connect(self) -> None:
        await self._cluster.aclose()
        self._cluster = self._client()
        await self._cluster.initialize()
        self._learned = [(node.host, int(node.port)) for node in self._cluster.get_nodes()]
        await self._cluster.ping(target_nodes=RedisCluster.PRIMARIES)

    async def exchange(self, commands: _Commands) -> list[Any]:
        pipeline = self._cluster.pipeline()
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute(raise_on_error=False)

    async def close(self) -> None:
        await self._cluster.aclose()
