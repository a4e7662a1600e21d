"""The store in plain Python: the specification of the scripts in lua/, and the store itself when Redis is not in use.

- A refused claim changes nothing.
- The output that a request holds, and has taken from the rates, only grows, so claims may repeat or come late.
- A settled request stays settled: what is said of it afterwards is ignored.
- What is spent is the sum, over tallies, of the largest subtotal heard.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from proxy.limits.model import (
    COST,
    MINUTE_MS,
    QUOTA,
    RATE,
    SLOTS,
    TENANT_SCOPE,
    Charge,
    Claim,
    Decision,
    Meter,
    RateUse,
    Reading,
    Step,
    Subtotal,
    Verdict,
)
from proxy.limits.periods import Period
from proxy.limits.rules import decide
from proxy.limits.terms import Terms

_SETTLED_REMEMBERED = 10_000
_PERIOD_KEPT_MS = 2 * 86_400_000  # after its end, for requests that began in it
_NO_USE = RateUse()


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

    def merge(self, subtotal: Subtotal) -> None:
        index = (subtotal.tally, subtotal.key_scope, subtotal.model_scope)
        tokens, cost = self.subtotals.get(index, (0, 0))
        more_tokens = subtotal.tokens - tokens if subtotal.tokens > tokens else 0
        more_cost = subtotal.cost - cost if subtotal.cost > cost else 0
        self.subtotals[index] = (tokens + more_tokens, cost + more_cost)
        for scope in (TENANT_SCOPE, subtotal.key_scope, subtotal.model_scope):
            self.tokens[scope] += more_tokens
            self.cost[scope] += more_cost


@dataclass(slots=True)
class _TenantMeters:
    rates: dict[str, tuple[int, int]] = field(default_factory=dict)  # by meter: (used, as of when)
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

    def read(self, meter: Meter, own: _Lease, now: int) -> Reading:
        if meter.kind is RATE:
            return Reading(self._unrefilled(meter, now))
        used = 0
        if meter.period:
            spent = self.spent(meter.period)
            used = (spent.cost if meter.measure is COST else spent.tokens)[meter.scope]
        return Reading(used, self.held.get(meter.key, 0) - own.holdings.get(meter.key, 0))

    def take(self, rates: Iterable[Meter], before: RateUse, after: RateUse, now: int) -> None:
        change = RateUse(after.requests - before.requests, after.input - before.input, after.output - before.output)
        for rate in rates:
            if more := change.of(rate.measure):
                used = self._unrefilled(rate, now) + more * MINUTE_MS
                self.rates[rate.key] = (used if used > 0 else 0, now)

    def hold(self, request: str, lease: _Lease) -> None:
        if request in self.leases:
            self.release(request)
        self.leases[request] = lease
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


class MemoryStore:
    """It keeps an account for each tenant until told to forget it."""

    def __init__(self, lease_ms: int, clock: Callable[[], int]) -> None:
        self._lease_ms = lease_ms
        self._clock = clock
        self._accounts: defaultdict[str, _TenantMeters] = defaultdict(_TenantMeters)
        self._settled: OrderedDict[str, None] = OrderedDict()

    def claim(self, terms: Terms, request: str, claim: Claim) -> Decision:
        account, meters, now = self._accounts[terms.tenant], terms.meters, self._clock()
        account.expire(now)
        own = account.leases.get(request, _NO_LEASE)
        readings = [account.read(meter, own, now) for meter in meters]
        if claim.step is not Step.RENEW and not self._restored(account, terms):
            return Decision(Verdict.UNRESTORED, 0, meters, readings)
        if claim.step is Step.PEEK or request in self._settled:
            return Decision(Verdict.GRANTED, 0, meters, readings)

        if claim.step is Step.RENEW or (claim.step is Step.ADMIT and request in account.rate_uses):
            verdict, output = Verdict.GRANTED, claim.least
        else:
            verdict, output = decide(claim, meters, readings, len(account.leases) - (own is not _NO_LEASE))
        if verdict is Verdict.GRANTED:
            output = max(output, own.output)
            before = account.rate_uses.get(request, _NO_USE)
            after = account.rate_uses[request] = claim.rate_use if claim.rate_use.output >= before.output else before
            account.take(terms.rates, before, after, now)
            account.hold(request, _Lease(now + self._lease_ms, output, _holdings(meters, claim, output)))
        return Decision(verdict, output, meters, readings)

    def settle(self, terms: Terms, request: str, charge: Charge) -> None:
        account = self._accounts[terms.tenant]
        if charge.subtotals:
            account.spent(terms.day).merge(charge.subtotals[0])
            account.spent(terms.month).merge(charge.subtotals[1])
        if request in self._settled:
            return
        self._settled[request] = None
        if len(self._settled) > _SETTLED_REMEMBERED:
            self._settled.popitem(last=False)
        account.release(request)
        account.take(terms.rates, account.rate_uses.pop(request, _NO_USE), charge.rate_use, self._clock())

    def restore(self, tenant: str, period: Period, subtotals: Iterable[Subtotal]) -> bool:
        """Whether this was the first that the store heard from a ledger about the period."""
        spent = self._accounts[tenant].spent(period)
        for subtotal in subtotals:
            spent.merge(subtotal)
        first, spent.restored = not spent.restored, True
        return first

    def forget(self, tenant: str) -> None:
        self._accounts.pop(tenant, None)

    def forget_all_but_rates(self, tenant: str) -> None:
        self._accounts[tenant] = _TenantMeters(rates=self._accounts[tenant].rates)

    @staticmethod
    def _restored(account: _TenantMeters, terms: Terms) -> bool:
        return all(account.spent(period).restored for period in terms.periods)


def _holdings(meters: Iterable[Meter], claim: Claim, output: int) -> dict[str, int]:
    holdings = {}
    for meter in meters:
        if meter.kind is SLOTS:
            holdings[meter.key] = 1
        elif meter.kind is QUOTA:
            fixed, unit = claim.demand(meter.measure)
            holdings[meter.key] = fixed + unit * output
    return holdings
