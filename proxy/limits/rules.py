"""Whether a claim fits, and how much of it. Pure arithmetic on readings; lua/rules.lua is the same.

Far from a quota's end a claim gets all it asks for, on upper bounds. Near the end it must come with exact counts, and
gets a part of what is free that shrinks as more requests are open, so that no hold starves the others.
"""

from collections.abc import Sequence

from proxy.limits.model import MINUTE_MS, Claim, Kind, Meter, Reading, Shape, Step, Verdict
from proxy.usage import UNLIMITED

# A non-stream is asked to come back later, rather than be capped below this by other requests' holds.
DECENT_ANSWER = 2048


def decide(claim: Claim, meters: Sequence[Meter], readings: Sequence[Reading], others: int) -> tuple[Verdict, int]:
    """The verdict and the output tokens granted, while the tenant has `others` other requests open."""
    spread = 32 + 4 * others
    margin = spread if claim.shape is Shape.STREAM else 2
    busy, roomy = False, True
    for meter, reading in zip(meters, readings, strict=True):
        if meter.kind is not Kind.QUOTA:
            busy = busy or (claim.step is Step.ADMIT and shortfall(claim, meter, reading) > 0)
            continue
        if is_spent(claim, meter, reading):
            return Verdict.SPENT, 0
        fixed, unit = claim.demand(meter.measure)
        comfortable = fixed * spread + unit * claim.most * margin
        roomy = roomy and comfortable <= max(0, meter.limit - reading.used - reading.held)
    if busy:
        return Verdict.BUSY, 0
    if roomy:
        return Verdict.GRANTED, claim.most
    if not claim.exact:
        return Verdict.RECOUNT, 0
    unspent, free = rooms(claim, meters, readings)
    least, part = _portion(claim, unspent, free, others, spread)
    if least > free:
        return Verdict.HELD, 0
    return Verdict.GRANTED, min(max(part, least), claim.most)


def shortfall(claim: Claim, meter: Meter, reading: Reading) -> int:
    """How far a rate or the slots are from admitting the claim, in the reading's units."""
    if meter.kind is Kind.SLOTS:
        return reading.held + 1 - meter.limit
    wanted = min(claim.flow.of(meter.measure), meter.limit)
    return reading.used - (meter.limit - wanted) * MINUTE_MS if wanted else 0


def is_spent(claim: Claim, quota: Meter, reading: Reading) -> bool:
    left = quota.limit - reading.used
    return (claim.exact or left <= 0) and room(claim, quota, left) < claim.least


def room(claim: Claim, quota: Meter, amount: int) -> int:
    """The output tokens that this amount of a quota pays for after the prompt; -1 if not even the prompt."""
    fixed, unit = claim.demand(quota.measure)
    rest = max(0, amount) - fixed
    if rest < 0:
        return -1
    return rest // unit if unit else UNLIMITED


def rooms(claim: Claim, meters: Sequence[Meter], readings: Sequence[Reading]) -> tuple[int, int]:
    """The output tokens that every quota pays for: from what is unspent, and from what is not held either."""
    unspent = free = UNLIMITED
    for meter, reading in zip(meters, readings, strict=True):
        if meter.kind is Kind.QUOTA:
            unspent = min(unspent, room(claim, meter, meter.limit - reading.used))
            free = min(free, room(claim, meter, meter.limit - reading.used - reading.held))
    return unspent, free


def _portion(claim: Claim, unspent: int, free: int, others: int, spread: int) -> tuple[int, int]:
    """The least that is worth granting, and this claim's fair part of what is free."""
    if claim.shape is Shape.STREAM:
        return claim.least, claim.least + (free - claim.least) // spread
    decent = max(claim.least, min(DECENT_ANSWER, claim.most, unspent))
    if claim.shape is Shape.CAPPED:
        return claim.most if claim.most <= unspent else decent, free
    return decent, free // (4 + others)
