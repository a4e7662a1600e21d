"""The long-lived parts that requests use. A reload replaces `config` and `directory`; the rest reconfigure in place."""

from dataclasses import dataclass

from proxy.buffers import BufferBudget
from proxy.config import Config
from proxy.counting import Counter
from proxy.directory import Directory, SignIn
from proxy.ledger import Ledger
from proxy.limits import Limiter
from proxy.metrics import Metrics
from proxy.parsing import Parsers
from proxy.stored import StoredResponses
from proxy.upstreams import Pool


@dataclass(slots=True)
class Services:
    config: Config
    directory: Directory
    sign_in: SignIn
    pool: Pool
    counter: Counter
    limiter: Limiter
    ledger: Ledger
    metrics: Metrics
    stored: StoredResponses
    buffers: BufferBudget
    parsers: Parsers
