from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from tests.support.replica import StartReplica, replicas


@pytest.fixture
async def start_replica(tmp_path: Path, parts: object) -> AsyncIterator[StartReplica]:
    """It asks for `parts` so as to close before the servers do."""
    async with replicas(tmp_path) as start:
        yield start
