import gc
import weakref

import pytest

from proxy.server.runtime import Collector


class Knot:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def only_scheduled_collections():
    gc.freeze()
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


@pytest.mark.parametrize(("connections", "freed_after"), [(10, 10), (5000, 900)])
def test_young_garbage_goes_at_once_and_old_garbage_at_a_quiet_moment_or_at_last(connections, freed_after):
    now = 0
    collector = Collector(lambda: connections, lambda: now)
    knot = Knot()
    old, young = weakref.ref(knot), weakref.ref(Knot())
    collector.collect()
    assert young() is None

    del knot
    now = freed_after - 1
    collector.collect()
    assert old() is not None
    now = freed_after
    collector.collect()
    assert old() is None
