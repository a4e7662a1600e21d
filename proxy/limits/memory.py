"""The store in plain Python: the specification of the scripts in lua/, and the store itself when Redis is not in use.

- A refused claim changes nothing, except that it may be given a turn.
- The output that a request holds, and has taken from the rates, only grows, so claims may repeat or come late.
- A settled request stays settled: what is said of it afterwards is ignored.
- What is spent is the sum, over tallies, of the largest subtotal heard.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from proxy.limits.model import (
    CREDIT,
    RATE,
    SLOT_RETRY_MS,
    SLOTS,
    Charge,
    Claim,
    Decision,
    RateUse,
    Reading,
    Step,
    Subtotal,
    Verdict,
)
from proxy.limits.owner_meters import OwnerMeters
from proxy.limits.periods import Period
from proxy.limits.rules import decide
from proxy.limits.terms import Terms
from proxy.limits.turns import Turn, wait_ms, with_turn

_SETTLED_REMEMBERED = 10_000
_NO_USE = RateUse()

_Owners = tuple[OwnerMeters, OwnerMeters]  # the tenant and the user: `Meter.of_user` is the index


class MemoryStore:
    """It keeps the meters of each tenant and user until told to forget them."""

    def __init__(self, lease_ms: int, clock: Callable[[], int]) -> None:
        self._lease_ms = lease_ms
        self._clock = clock
        self._owners: defaultdict[tuple[str, str], OwnerMeters] = defaultdict(OwnerMeters)  # by tenant and user, or ""
        self._settled: OrderedDict[str, None] = OrderedDict()

    def claim(self, terms: Terms, request: str, claim: Claim) -> Decision:
        meters, now, step = terms.meters, self._clock(), claim.step
        tenant = user = self._owners[terms.tenant, ""]
        tenant.expire(now)
        if claim.user:
            user = self._owners[terms.tenant, claim.user]
            user.expire(now)
        owners = (tenant, user)
        readings = [owners[meter.of_user].read(meter, request, now) for meter in meters]
        if step is not Step.RENEW and not tenant.is_restored(terms.periods):
            return Decision(Verdict.UNRESTORED, 0, meters, readings)
        if claim.user and step is not Step.RENEW and not user.is_restored(terms.user_periods):
            return Decision(Verdict.USER_UNRESTORED, 0, meters, readings)
        if step is Step.PEEK or request in self._settled:
            return Decision(Verdict.GRANTED, 0, meters, readings)

        use, waits = claim.rate_use, None
        if (step is Step.ADMIT or step is Step.CHECK) and request not in tenant.rate_uses:
            if (likely := min(tenant.recent_answer, claim.longest_answer)) > use.output:
                use = replace(use, output=likely)
            waits = _waits_ms(claim, use, terms, readings, owners, now)
        if waits is None and step is not Step.EXTEND:
            verdict, output = Verdict.GRANTED, claim.least
        else:
            busy = any(waits or ())
            verdict, output = decide(claim, meters, readings, busy, tenant.others(request), user.others(request))
        if waits and verdict is Verdict.BUSY:
            if claim.requester:
                _give_turns(claim, use, terms, waits, owners, now)
            return Decision(verdict, output, meters, readings, waits)
        if verdict is Verdict.GRANTED and step is not Step.CHECK:
            if waits and (tenant.turns or user.turns):
                for rate in terms.rates:
                    owners[rate.of_user].end_turn(rate, claim.requester, now)
            output = max(output, tenant.output_held(request))
            before = tenant.rate_uses.get(request, _NO_USE)
            after = tenant.rate_uses[request] = use if use.output >= before.output else before
            tenant.take(terms.tenant_meters, before, after, now)
            tenant.hold(request, terms.tenant_meters, claim, output, now + self._lease_ms)
            if claim.user:
                user.take(terms.user_meters, before, after, now)
                user.hold(request, terms.user_meters, claim, output, now + self._lease_ms)
        return Decision(verdict, output, meters, readings)

    def settle(self, terms: Terms, request: str, charge: Charge) -> None:
        tenant = self._owners[terms.tenant, ""]
        parts = [(tenant, terms.tenant_meters, charge.subtotals)]
        if charge.user:
            parts.append((self._owners[terms.tenant, charge.user], terms.user_meters, charge.user_subtotals))
        for owner, _, subtotals in parts:
            if subtotals:
                owner.spent(terms.day).merge(subtotals[0])
                owner.spent(terms.month).merge(subtotals[1])
                if len(subtotals) > 2:
                    owner.spent(CREDIT).merge(subtotals[2])
        if request in self._settled:
            return
        self._settled[request] = None
        if len(self._settled) > _SETTLED_REMEMBERED:
            self._settled.popitem(last=False)
        if terms.output_rate and charge.rate_use.output:
            tenant.note_answer(charge.rate_use.output)
        taken, now = tenant.rate_uses.pop(request, _NO_USE), self._clock()
        for owner, meters, _ in parts:
            owner.release(request)
            owner.take(meters, taken, charge.rate_use, now)

    def restore(self, tenant: str, period: Period, subtotals: Iterable[Subtotal], user: str = "") -> bool:
        """Whether this was the first that the store heard from a ledger about the period."""
        spent = self._owners[tenant, user].spent(period)
        for subtotal in subtotals:
            spent.merge(subtotal)
        if period is CREDIT and not spent.horizon:  # it has heard only a part of the past
            return False
        first, spent.restored = not spent.restored, True
        return first

    def forget(self, tenant: str, user: str) -> None:
        self._owners.pop((tenant, user), None)

    def forget_all_but_rates(self, tenant: str, user: str) -> None:
        self._owners[tenant, user] = OwnerMeters(rates=self._owners[tenant, user].rates)


def _waits_ms(
    claim: Claim, expected: RateUse, terms: Terms, readings: Sequence[Reading], owners: _Owners, now: int
) -> list[int]:
    waits = []
    for meter, reading in zip(terms.meters, readings, strict=True):
        if meter.kind is RATE:
            turns = owners[meter.of_user].live_turns(meter, now)
            waits.append(wait_ms(claim, expected, meter, reading.used, turns, now))
        else:
            waits.append(SLOT_RETRY_MS if meter.kind is SLOTS and reading.held >= meter.limit else 0)
    return waits


def _give_turns(claim: Claim, expected: RateUse, terms: Terms, waits: list[int], owners: _Owners, now: int) -> None:
    """At each rate that refused it, or at which it has a turn already, for the moment at which all will admit it."""
    for meter, wait in zip(terms.meters, waits, strict=True):
        owner = owners[meter.of_user]
        turns, amount = owner.live_turns(meter, now), min(expected.of(meter.measure), meter.limit)
        if meter.kind is RATE and amount and (wait or any(turn.requester == claim.requester for turn in turns)):
            owner.turns[meter.key] = with_turn(turns, Turn(claim.requester, amount, now + max(waits)), meter.limit)
