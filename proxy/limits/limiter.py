"""The package's front door: admits or refuses a request, and says where a caller stands."""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.caller import Caller
from proxy.config import Config
from proxy.limits.backend import Backend, MemoryBackend, steady_clock_ms
from proxy.limits.claims import Ask, admission, cap_for
from proxy.limits.headroom_reporter import HeadroomReporter
from proxy.limits.hold import Hold, ReservedHold
from proxy.limits.model import Claim, Decision, Measure, RateUse, Step, Verdict
from proxy.limits.periods import Calendar, Period, wall_clock_ms
from proxy.limits.redis_backend import RedisBackend
from proxy.limits.redis_link import RedisLink
from proxy.limits.redis_sync import RedisSync
from proxy.limits.refusals import never_fits, refusal_of
from proxy.limits.restore import Restorer, SpendingSource
from proxy.limits.standing import Gauge, gauges, standing_of
from proxy.limits.tenant_state import Reservation, TenantState, TenantStates
from proxy.limits.terms import Terms, terms_of
from proxy.refusal import Refusal, Standing
from proxy.usage import Tariff

_PEEK = Claim(Step.PEEK)
_NOTHING = RateUse()


@dataclass(slots=True)
class LimitObservers:
    # (caller, limit name): a request that observe-only mode let through
    on_observed: Callable[[Caller, str], None] = lambda *_: None
    # (caller, scope, limit name, limit, remaining), with cost in picos; about once a second, and on a refusal
    on_headroom: Callable[[Caller, str, str, int, int], None] = lambda *_: None


class Limiter:
    def __init__(self, config: Config, ledger: SpendingSource, clock: Callable[[], int] | None = None) -> None:
        """`clock`, in ms since the epoch, stands in for the system's and for Redis's."""
        self.observers = LimitObservers()
        self.redis = RedisLink(config.redis) if config.redis else None
        self._config = config
        self._clock = clock or wall_clock_ms
        self._calendar = Calendar(config.time_zone)
        shared = RedisBackend(self.redis, config.workers, clock) if self.redis else None
        self._backend: Backend = shared or MemoryBackend(clock or steady_clock_ms)
        self._states = TenantStates(on_drop=self._backend.forget)
        self._restorer = Restorer(ledger, self._backend)
        self._sync = RedisSync(shared, self._states, self._restorer, self._today) if shared else None
        self._reporter = HeadroomReporter(self._tell_headroom)
        self._unlimited = Hold(self._states)

    @property
    def redis_up(self) -> bool | None:
        return self.redis.up if self.redis else None

    async def start(self) -> None:
        if self._sync:
            await self._sync.start()

    def reconfigure(self, config: Config) -> None:
        """Limits arrive with each caller. The `redis` section is read once, at the start."""
        self._config = config
        if config.time_zone != self._calendar.time_zone:
            self._calendar = Calendar(config.time_zone)

    async def close(self) -> None:
        if self._sync:
            await self._sync.close()

    async def reserve(self, ask: Ask) -> Hold:
        """Raises Refusal, having taken nothing."""
        caller = ask.caller
        if not self._is_limited(caller, ask.model):
            return self._unlimited
        state = self._states.open(caller.tenant)
        reservation = Reservation(state, state.terms(caller, ask.model, *self._calendar.at(ask.time_ms)), ask.id)
        hold = ReservedHold(ask, self._states, reservation, self._backend, self._restorer)
        try:
            await self._admit(ask, reservation, hold)
        except Refusal as refusal:
            if not caller.observe_only:
                hold.cancel()
                raise
            self._observe(caller, reservation, hold, refusal)
        except BaseException:
            hold.cancel()
            raise
        return hold

    async def standing(self, caller: Caller, model: str) -> Standing:
        """For the headers of an answer that reserves nothing. It is empty if the limits cannot be read."""
        if not self._is_limited(caller, model):
            return self._unlimited.standing
        state = self._states.open(caller.tenant)
        try:
            readout = await self._peek(caller, state, state.terms(caller, model, *self._today()))
        except Refusal:
            return self._unlimited.standing
        return standing_of(readout, self._config.model(model).tariff)

    async def gauges(self, caller: Caller) -> list[Gauge]:
        """Every limit of the caller, for every model. Raises Refusal (503) if they cannot be read."""
        terms = terms_of(caller, caller.model_limits, *self._today())
        return await self._peek(caller, self._states.open(caller.tenant), terms) if terms.meters else []

    def _is_limited(self, caller: Caller, model: str) -> bool:
        if caller.limits or caller.key_limits or model in caller.model_limits:
            return True
        # Once a tenant has a tally, all its requests go into it, whichever of them a reload puts under a quota.
        state = self._states.get(caller.tenant)
        return state is not None and state.tally is not None

    def _today(self) -> tuple[Period, Period]:
        return self._calendar.at(self._clock())

    async def _admit(self, ask: Ask, reservation: Reservation, hold: ReservedHold) -> None:
        terms, counted = reservation.terms, None
        if not terms.meters:
            return
        if terms.prompt_rate and ask.prompt_at_most > terms.prompt_rate.limit:
            counted = await ask.count_prompt()
        claim = admission(ask, terms, counted, exact=False)
        if terms.prompt_rate and claim.rate_use.input > terms.prompt_rate.limit:
            refusal = never_fits(terms.prompt_rate, claim.rate_use.input)
            refusal.standing = await self.standing(ask.caller, ask.model)
            raise refusal
        decision = await self._restorer.claim(reservation, claim)
        if decision.verdict is Verdict.RECOUNT:
            claim = admission(ask, terms, await ask.count_prompt() if counted is None else counted, exact=True)
            decision = await self._restorer.claim(reservation, claim)
        if decision.verdict is not Verdict.GRANTED:
            refusal = refusal_of(claim, decision)
            refusal.standing = standing_of(self._read_out(ask.caller, decision), ask.tariff)
            raise refusal
        hold.granted(claim, decision.output)
        readout = gauges(decision, claim.rate_use, ask.tariff, self._clock())
        hold.standing = standing_of(readout, ask.tariff)
        self._reporter.soon(ask.caller, terms, readout)
        if _bounds_output(terms, claim) and not ask.caller.observe_only:
            hold.cap, hold.allowance, hold.tight = cap_for(ask, claim, decision), decision.output, claim.exact

    def _observe(self, caller: Caller, reservation: Reservation, hold: Hold, refusal: Refusal) -> None:
        """It takes no rate and no slot, as if it had been refused; but what it spends is spent."""
        reservation.terms = reservation.terms.with_meters(())
        hold.standing = refusal.standing or hold.standing
        if refusal.limit:
            self.observers.on_observed(caller, refusal.limit)

    async def _peek(self, caller: Caller, state: TenantState, terms: Terms) -> list[Gauge]:
        decision = await self._restorer.claim(Reservation(state, terms, ""), _PEEK)
        return self._read_out(caller, decision)

    def _read_out(self, caller: Caller, decision: Decision) -> list[Gauge]:
        """For an answer that took nothing."""
        readout = gauges(decision, _NOTHING, Tariff(), self._clock())
        self._reporter.now(caller, readout)
        return readout

    def _tell_headroom(self, caller: Caller, readout: list[Gauge]) -> None:
        for gauge in readout:
            meter = gauge.meter
            self.observers.on_headroom(caller, meter.scope, meter.name, meter.limit, gauge.remaining)


def _bounds_output(terms: Terms, claim: Claim) -> bool:
    return claim.most > 0 and any(claim.output_price or quota.measure is Measure.TOKENS for quota in terms.quotas)
