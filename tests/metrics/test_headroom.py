import pytest

from proxy.metrics import OTHER, Metrics
from proxy.usage import PICOS
from tests.metrics.samples import Clock, config, page, tenants, values
from tests.support import eventually_async


async def remaining(metrics, by="tenant"):
    return values(await page(metrics), "tallygate_limit_remaining", by)


async def test_the_last_reading_is_shown_and_debt_is_nothing_left():
    metrics = Metrics(config())
    metrics.headroom("acme", "tenant", "cost_per_month", 250 * PICOS, 100 * PICOS)
    metrics.headroom("acme", "tenant", "cost_per_month", 250 * PICOS, 9925 * PICOS // 100)
    metrics.headroom("bolt", "tenant", "tokens_per_minute", 1000, -300)
    metrics.headroom(OTHER, "tenant", "tokens_per_minute", 1000, 5)

    assert await remaining(metrics) == {"acme": 99.25, "bolt": 0}
    assert values(await page(metrics), "tallygate_limit_size", "tenant") == {"acme": 250, "bolt": 1000}


@pytest.mark.parametrize(
    ("moment", "shown"),
    [
        ("2026-10-30T12:01+01:00", {"requests_per_minute", "tokens_per_day", "tokens_per_month"}),
        ("2026-10-30T23:59+01:00", {"tokens_per_day", "tokens_per_month"}),
        ("2026-10-31T00:00+01:00", {"tokens_per_month"}),
        ("2026-10-31T23:59+01:00", {"tokens_per_month"}),
        ("2026-11-01T00:00+01:00", set()),
    ],
)
async def test_an_idle_tenants_readings_go_when_its_limits_refill(moment, shown):
    clock = Clock()
    clock.set("2026-10-30T12:00+01:00")
    metrics = Metrics(config(time_zone="Europe/Berlin"), clock)
    for limit in ("requests_per_minute", "tokens_per_day", "tokens_per_month"):
        metrics.headroom("acme", "tenant", limit, 100, 0)

    clock.set(moment)

    assert set(await remaining(metrics, "limit")) == shown


async def test_a_reload_withdraws_the_tenants_that_it_removes_or_changes():
    def terms(quota):
        return {"plans": {"pro": {"limits": {"tokens_per_day": quota}}}}

    before = tenants("kept", "removed", "changed") | tenants("planned", plan="pro")
    after = tenants("kept") | tenants("changed", limits={"tokens_per_day": 5}) | tenants("planned", plan="pro")
    metrics = Metrics(config(tenants=before, **terms(100)))
    for name in before:
        metrics.headroom(name, "tenant", "tokens_per_day", 100, 1)

    metrics.reconfigure(config(tenants=after, **terms(900)))
    assert await remaining(metrics) == {"kept": 1}

    metrics.headroom("planned", "tenant", "tokens_per_day", 900, 800)
    metrics.headroom("removed", "tenant", "tokens_per_day", 100, 0)  # its last stream ends
    assert await remaining(metrics) == {"kept": 1, "planned": 800}


async def test_a_large_reload_is_swept_over_several_turns_and_spares_newer_readings():
    names, clock = [f"t{n}" for n in range(1000)], Clock()
    metrics = Metrics(config(tenants=tenants(*names)), clock)
    for name in names:
        metrics.headroom(name, "tenant", "tokens_per_day", 100, 1)

    metrics.reconfigure(config(tenants=tenants("t0", limits={"tokens_per_day": 900})))
    clock.now += 0.001
    metrics.headroom("t0", "tenant", "tokens_per_day", 900, 800)

    async def only_the_newer_reading_is_left():
        return await remaining(metrics) == {"t0": 800}

    await eventually_async(only_the_newer_reading_is_left)
