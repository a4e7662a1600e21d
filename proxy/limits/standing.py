"""A store's readings, as people read them: what is left of each limit, and which limit binds."""

from msgspec import Struct

from proxy.limits.model import (
    COST,
    CREDIT,
    INPUT,
    MINUTE_MS,
    OUTPUT,
    REQUESTS,
    SLOT_RETRY_MS,
    SLOTS,
    Decision,
    Meter,
    RateUse,
    Reading,
    ceiling,
)
from proxy.refusal import Headroom, Standing
from proxy.usage import Tariff


class Gauge(Struct, frozen=True, gc=False):
    """One limit's state. Cost is in picos."""

    meter: Meter
    remaining: int
    held: int  # of a quota's `remaining`, by open requests
    reset_ms: int  # until it is full again


def gauges(decision: Decision, taken: RateUse, tariff: Tariff, now_ms: int) -> list[Gauge]:
    """The state of each limit, once the request that was answered has taken what it is likely to use."""
    return [
        _gauge(meter, reading, taken, tariff, now_ms)
        for meter, reading in zip(decision.meters, decision.readings, strict=True)
        if meter.period is not CREDIT  # a balance is no limit: it has no size, and never resets
    ]


def _gauge(meter: Meter, reading: Reading, taken: RateUse, tariff: Tariff, now_ms: int) -> Gauge:
    if meter.period:
        priced = meter.measure is COST
        likely = taken.input * tariff.input + taken.output * tariff.output if priced else taken.input + taken.output
        remaining = max(0, meter.limit - reading.used - likely)
        return Gauge(meter, remaining, reading.held, max(0, meter.period.end_ms - now_ms))
    if meter.kind is SLOTS:
        return Gauge(meter, max(0, meter.limit - reading.held - taken.requests), 0, SLOT_RETRY_MS)
    used = reading.used + taken.of(meter.measure) * MINUTE_MS
    return Gauge(meter, max(0, meter.limit - ceiling(used, MINUTE_MS)), 0, ceiling(used, meter.limit or 1))


def standing_of(readout: list[Gauge], tariff: Tariff) -> Standing:
    """For each quantity, the limit with the least left."""
    requests = tokens = input_tokens = output_tokens = slots = None
    for gauge in readout:
        meter = gauge.meter
        # A cost quota is told as the tokens that it buys at the model's higher price.
        unit = max(tariff.input, tariff.output) if meter.measure is COST else 1
        if not unit:
            continue
        headroom = Headroom(meter.limit // unit, gauge.remaining // unit, gauge.reset_ms)
        if meter.kind is SLOTS:
            slots = _tighter(slots, headroom)
        elif meter.measure is REQUESTS:
            requests = _tighter(requests, headroom)
        else:
            tokens = _tighter(tokens, headroom)
            if meter.measure is INPUT:
                input_tokens = _tighter(input_tokens, headroom)
            elif meter.measure is OUTPUT:
                output_tokens = _tighter(output_tokens, headroom)
    # Slots come back within moments, so they bind ahead of a rate only when they have run out.
    if slots and (requests is None or not slots.remaining):
        requests = _tighter(requests, slots)
    return Standing(requests, tokens, input_tokens, output_tokens)


def _tighter(one: Headroom | None, other: Headroom) -> Headroom:
    return other if one is None or (other.remaining, one.reset_ms) < (one.remaining, other.reset_ms) else one
