"""What this process knows of each tenant that has limits.

At most MAX_TENANTS are kept beyond those with a request open. Dropping a state loses no spent quota: the ledger has it.
"""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from proxy.caller import Caller
from proxy.config import Limits
from proxy.limits.model import COST, Claim, Decision, Subtotal, key_scope, model_scope
from proxy.limits.periods import Period
from proxy.limits.terms import Terms, terms_of
from proxy.usage import Record

MAX_TENANTS = 20_000
_MAX_SUBTOTALS = 256  # in a tally, before new requests start another
_MAX_READINGS = 1024

_Sources = tuple[Limits | None, Limits | None, Limits | None, Period]


class RunningTotal:
    """It starts from nothing under a name never used before, so its subtotals are whole without asking the ledger."""

    __slots__ = ("_subtotals", "name")

    def __init__(self) -> None:
        self.name = secrets.token_hex(6)
        self._subtotals: dict[tuple[str, str, str], Subtotal] = {}

    @property
    def full(self) -> bool:
        return len(self._subtotals) >= _MAX_SUBTOTALS

    def add(self, period: Period, record: Record) -> Subtotal:
        index = (period.name, record.key_id, record.model)
        old = self._subtotals.get(index) or Subtotal(self.name, key_scope(index[1]), model_scope(index[2]), 0, 0)
        tokens = old.tokens + record.prompt_tokens + record.completion_tokens
        new = Subtotal(self.name, old.key_scope, old.model_scope, tokens, old.cost + record.cost_picos)
        self._subtotals[index] = new
        return new


@dataclass(slots=True, eq=False)
class TenantState:
    tenant: str
    tally: RunningTotal | None = None  # from the tenant's first request under a quota
    reservations: set["Reservation"] = field(default_factory=set)
    restored: bool = False  # the store has heard, or is about to hear, all that the ledger knows
    restoring: asyncio.Task[bool] | None = None
    spent: dict[str, int] = field(default_factory=dict)  # by quota: what Redis last said, and our own since
    _terms: dict[tuple[str, str], tuple[_Sources, Terms]] = field(default_factory=dict)

    def terms(self, caller: Caller, model: str, day: Period, month: Period) -> Terms:
        model_limits = caller.model_limits.get(model)
        index = (caller.key_id if caller.key_limits else "", model if model_limits else "")  # bounded by the config
        sources = (caller.limits, caller.key_limits, model_limits, day)
        known = self._terms.get(index)
        terms = known[1] if known and known[0] == sources else terms_of(caller, [model], day, month)
        self._terms[index] = (sources, terms)  # even when equal: after a reload, identity is the quick comparison
        if (terms.quotas and self.tally is None) or (self.tally and self.tally.full):
            self.tally = RunningTotal()
        return terms

    def note_readings(self, decision: Decision) -> None:
        if len(self.spent) > _MAX_READINGS:
            self.spent.clear()  # most are of past periods
        for meter, reading in zip(decision.meters, decision.readings, strict=True):
            if meter.period:
                self.spent[meter.key] = reading.used

    def note_spending(self, terms: Terms, record: Record) -> None:
        for quota in terms.quotas:
            if quota.key in self.spent:
                priced = quota.measure is COST
                self.spent[quota.key] += (
                    record.cost_picos if priced else record.prompt_tokens + record.completion_tokens
                )


@dataclass(slots=True, eq=False)
class Reservation:
    """One request's dealings with a store."""

    state: TenantState
    terms: Terms
    request: str
    renewal: Claim | None = None  # once it is admitted: the claim that puts its hold back as it is
    unanswered: bool = False  # Redis may have granted a claim whose answer did not arrive
    waited: float = 0  # seconds, for Redis


class TenantStates:
    def __init__(self, on_drop: Callable[[TenantState], None]) -> None:
        self._on_drop = on_drop
        self._states: OrderedDict[str, TenantState] = OrderedDict()  # least recently used first
        self.get = self._states.get

    def __iter__(self) -> Iterator[TenantState]:
        return iter(self._states.values())

    def __reversed__(self) -> Iterator[TenantState]:
        return reversed(self._states.values())

    def open(self, tenant: str) -> TenantState:
        if (state := self._states.get(tenant)) is None:
            self._make_room()
            state = self._states[tenant] = TenantState(tenant)
        else:
            self._states.move_to_end(tenant)
        return state

    def _make_room(self) -> None:
        for _ in range(min(8, len(self._states) + 1 - MAX_TENANTS)):
            oldest = next(iter(self))
            if oldest.reservations or oldest.restoring:
                self._states.move_to_end(oldest.tenant)
            else:
                self._on_drop(self._states.pop(oldest.tenant))
