"""Real parts for tests: the proxy as a process, Redis, PostgreSQL, and an upstream that knows what it generated.

Everything listens on loopback. The helpers are synchronous, and none needs the caller's event loop to run, so they
serve sync and async tests alike. tests/conftest.py has the fixtures that start them and clean up.
"""

from tests.support.generator import Behaviour, Seen, Truth
from tests.support.http import Answer, fetch
from tests.support.ports import free_port
from tests.support.postgres import PostgresServer
from tests.support.programs import program
from tests.support.proxy import Proxy, Scrape, run_tallygate
from tests.support.redis_server import RedisServer
from tests.support.smol import SMOL, smol_folder, smol_tokenizer, words
from tests.support.upstream import Upstream, UpstreamProcess
from tests.support.waiting import eventually, eventually_async

__all__ = [
    "SMOL",
    "Answer",
    "Behaviour",
    "PostgresServer",
    "Proxy",
    "RedisServer",
    "Scrape",
    "Seen",
    "Truth",
    "Upstream",
    "UpstreamProcess",
    "eventually",
    "eventually_async",
    "fetch",
    "free_port",
    "program",
    "run_tallygate",
    "smol_folder",
    "smol_tokenizer",
    "words",
]
