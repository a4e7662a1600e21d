"""The rates, leases and spending of one owner, which is a tenant or one of its users. lua/meters.lua is the same."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from proxy.limits.model import (
    COST,
    MINUTE_MS,
    QUOTA,
    RATE,
    SLOTS,
    TENANT_SCOPE,
    USER_SCOPE,
    Claim,
    Meter,
    RateUse,
    Reading,
    Subtotal,
)
from proxy.limits.periods import Period
from proxy.limits.turns import GRACE_MS, Turn

_PERIOD_KEPT_MS = 2 * 86_400_000  # after its end, for requests that began in it


class _Lease(Struct, frozen=True, gc=False):
    expires_ms: int
    output: int
    holdings: dict[str, int]


_NO_LEASE = _Lease(0, 0, {})


@dataclass(slots=True)
class _Spent:
    restored: bool = False
    subtotals: dict[tuple[str, str, str], tuple[int, int]] = field(default_factory=dict)
    tokens: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))  # by scope
    cost: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    # Of credit: by span and tally, and under the horizon with no tally, all that was paid in the spans before it.
    paid: dict[tuple[int, str], int] = field(default_factory=dict)
    horizon: int = 0

    def merge(self, subtotal: Subtotal) -> None:
        if subtotal.span:
            self._merge_credit(subtotal.span, subtotal.tally, subtotal.cost)
            return
        index = (subtotal.tally, subtotal.key_scope, subtotal.model_scope)
        tokens, cost = self.subtotals.get(index, (0, 0))
        more_tokens = subtotal.tokens - tokens if subtotal.tokens > tokens else 0
        more_cost = subtotal.cost - cost if subtotal.cost > cost else 0
        self.subtotals[index] = (tokens + more_tokens, cost + more_cost)
        scopes = (TENANT_SCOPE, subtotal.key_scope, subtotal.model_scope) if subtotal.key_scope else (USER_SCOPE,)
        for scope in scopes:
            self.tokens[scope] += more_tokens
            self.cost[scope] += more_cost

    def _merge_credit(self, span: int, tally: str, cost: int) -> None:
        if span < self.horizon:
            return
        if not tally and span > self.horizon:
            self.horizon = span
            self.paid[span, ""] = sum(self.paid.pop(key) for key in list(self.paid) if key[0] < span)
        if (more := cost - self.paid.get((span, tally), 0)) > 0:
            self.paid[span, tally] = cost
            self.cost[TENANT_SCOPE] += more


@dataclass(slots=True)
class OwnerMeters:
    rates: dict[str, tuple[int, int]] = field(default_factory=dict)  # by meter: (used, as of when)
    turns: dict[str, list[Turn]] = field(default_factory=dict)  # by rate
    recent_answer: int = 0  # tokens: a moving average that rises faster than it falls
    rate_uses: dict[str, RateUse] = field(default_factory=dict)  # by open request
    leases: OrderedDict[str, _Lease] = field(default_factory=OrderedDict)  # by open request, soonest to expire first
    held: dict[str, int] = field(default_factory=dict)  # by meter: the sum of the leases' holdings
    periods: dict[Period, _Spent] = field(default_factory=dict)

    def spent(self, period: Period) -> _Spent:
        if (spent := self.periods.get(period)) is None:
            cutoff = period.start_ms - _PERIOD_KEPT_MS
            self.periods = {old: kept for old, kept in self.periods.items() if old.end_ms > cutoff}
            spent = self.periods[period] = _Spent()
        return spent

    def is_restored(self, periods: Iterable[Period]) -> bool:
        return all(self.spent(period).restored for period in periods)

    def others(self, request: str) -> int:
        return len(self.leases) - (request in self.leases)

    def output_held(self, request: str) -> int:
        return self.leases.get(request, _NO_LEASE).output

    def live_turns(self, rate: Meter, now: int) -> Sequence[Turn]:
        if not self.turns:
            return ()
        return [turn for turn in self.turns.get(rate.key, ()) if turn.due_ms + GRACE_MS > now]

    def end_turn(self, rate: Meter, requester: int, now: int) -> None:
        self.turns[rate.key] = [turn for turn in self.live_turns(rate, now) if turn.requester != requester]
        if not self.turns[rate.key]:
            del self.turns[rate.key]

    def note_answer(self, tokens: int) -> None:
        recent = self.recent_answer or tokens
        self.recent_answer = recent + (tokens - recent) // (2 if tokens > recent else 4)

    def read(self, meter: Meter, request: str, now: int) -> Reading:
        if meter.kind is RATE:
            return Reading(self._unrefilled(meter, now))
        used = 0
        if meter.period:
            spent = self.spent(meter.period)
            used = (spent.cost if meter.measure is COST else spent.tokens)[meter.scope]
        own = self.leases.get(request, _NO_LEASE)
        return Reading(used, self.held.get(meter.key, 0) - own.holdings.get(meter.key, 0))

    def take(self, meters: Iterable[Meter], before: RateUse, after: RateUse, now: int) -> None:
        change = RateUse(after.requests - before.requests, after.input - before.input, after.output - before.output)
        for rate in meters:
            if rate.kind is RATE and (more := change.of(rate.measure)):
                used = self._unrefilled(rate, now) + more * MINUTE_MS
                self.rates[rate.key] = (used if used > 0 else 0, now)

    def hold(self, request: str, meters: Iterable[Meter], claim: Claim, output: int, expires_ms: int) -> None:
        if request in self.leases:
            self.release(request)
        lease = self.leases[request] = _Lease(expires_ms, output, _holdings(meters, claim, output))
        for key, amount in lease.holdings.items():
            self.held[key] = self.held.get(key, 0) + amount

    def release(self, request: str) -> None:
        for key, amount in self.leases.pop(request, _NO_LEASE).holdings.items():
            if rest := self.held.pop(key, 0) - amount:
                self.held[key] = rest

    def expire(self, now: int) -> None:
        while self.leases and self.leases[oldest := next(iter(self.leases))].expires_ms <= now:
            self.release(oldest)

    def _unrefilled(self, rate: Meter, now: int) -> int:
        used, then = self.rates.get(rate.key, (0, now))
        if now > then:
            used -= (now - then) * rate.limit
        return used if used > 0 else 0


def _holdings(meters: Iterable[Meter], claim: Claim, output: int) -> dict[str, int]:
    holdings = {}
    for meter in meters:
        if meter.kind is SLOTS:
            holdings[meter.key] = 1
        elif meter.kind is QUOTA:
            fixed, unit = claim.demand(meter.measure)
            holdings[meter.key] = fixed + unit * output
    return holdings
