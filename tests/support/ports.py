"""Ports that nobody else will take between our choosing them and a server binding them.

They lie below the kernel's ephemeral range, so no outgoing connection lands on one. A process claims a block of them by
holding the block's first port until it exits, which keeps concurrent test runs apart. No port is given out twice.
"""

import random
import socket
import threading
from collections.abc import Iterator

FIRST, LAST, BLOCK = 12_000, 32_000, 50


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def _unclaimed_ports() -> Iterator[int]:
    starts = list(range(FIRST, LAST, BLOCK))
    random.SystemRandom().shuffle(starts)
    for start in starts:
        claim = socket.socket()
        try:
            claim.bind(("127.0.0.1", start))
        except OSError:
            claim.close()
            continue
        claim.detach()
        yield from filter(_is_free, range(start + 1, start + BLOCK))
    raise RuntimeError(f"no free port is left between {FIRST} and {LAST}")


_ports = _unclaimed_ports()
_lock = threading.Lock()


def free_port() -> int:
    with _lock:
        return next(_ports)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
