"""Choosing among servers that have room.

A conversation ranks the servers by rendezvous hashing of its key and their names, so every replica agrees without
sharing anything, and a server's loss moves only its own conversations. It gets the first that is not overloaded.
"""

import hashlib
from collections.abc import Hashable, Sequence

from proxy.upstreams.upstream import Upstream

# A server keeps its conversations while it has no more requests than the least loaded one x RATIO + SLACK.
SLACK = 2
RATIO = 1.25

_MIX = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1


def usable(servers: list[Upstream]) -> list[Upstream]:
    """The healthy ones; but when all seem down, trying costs less than refusing in error."""
    return [server for server in servers if server.health.up] or servers


def choose(servers: Sequence[Upstream], key: Hashable | None) -> Upstream:
    loads = _loads(servers)
    least = min(loads)
    if key is None:
        return min((server for server, load in zip(servers, loads, strict=True) if load == least), key=_last_turn)
    digest = hashlib.blake2b(key if isinstance(key, bytes) else ascii(key).encode(), digest_size=8).digest()
    point, most = int.from_bytes(digest), least * RATIO + SLACK
    return max(
        (server for server, load in zip(servers, loads, strict=True) if load <= most),
        key=lambda server: (point ^ server.seed) * _MIX & _MASK,
    )


def _last_turn(server: Upstream) -> int:
    return server.last_turn


def _loads(servers: Sequence[Upstream]) -> list[float]:
    """Requests in flight; in proportion to capacity, if every server states one."""
    capacities = [server.capacity for server in servers if server.capacity]
    if len(capacities) < len(servers):
        return [server.in_flight for server in servers]
    smallest = min(capacities)
    return [server.in_flight * smallest / capacity for server, capacity in zip(servers, capacities, strict=True)]
