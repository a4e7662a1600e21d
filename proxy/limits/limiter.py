"""The package's front door: admits or refuses a request, and says where a caller stands."""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.caller import Caller
from proxy.config import Config
from proxy.limits.books import Book, Booking, Books
from proxy.limits.claims import Ask, admission, cap_for
from proxy.limits.fleet import Fleet
from proxy.limits.hold import BookedHold, Hold
from proxy.limits.keeper import Keeper, LocalKeeper, steady_clock_ms
from proxy.limits.link import RedisLink
from proxy.limits.model import Answer, Claim, Flow, Measure, Step, Verdict
from proxy.limits.periods import Calendar, Period, wall_clock_ms
from proxy.limits.refusals import never_fits, refusal_of
from proxy.limits.reports import Reports
from proxy.limits.restore import Restorer, SpendingSource
from proxy.limits.shared import SharedKeeper
from proxy.limits.standing import Gauge, gauges, standing_of
from proxy.limits.terms import Terms, terms_of
from proxy.refusal import Refusal, Standing
from proxy.usage import Tariff

_PEEK = Claim(Step.PEEK)
_NOTHING = Flow()


@dataclass(slots=True)
class Observers:
    # (caller, limit name): a request that observe-only mode let through
    on_observed: Callable[[Caller, str], None] = lambda *_: None
    # (caller, scope, limit name, limit, remaining), with cost in picos; about once a second, and on a refusal
    on_headroom: Callable[[Caller, str, str, int, int], None] = lambda *_: None


class Limiter:
    def __init__(self, config: Config, ledger: SpendingSource, clock: Callable[[], int] | None = None) -> None:
        """`clock`, in ms since the epoch, stands in for the system's and for Redis's."""
        self.observers = Observers()
        self.redis = RedisLink(config.redis) if config.redis else None
        self._config = config
        self._clock = clock or wall_clock_ms
        self._calendar = Calendar(config.time_zone)
        shared = SharedKeeper(self.redis, config.workers, clock) if self.redis else None
        self._keeper: Keeper = shared or LocalKeeper(clock or steady_clock_ms)
        self._books = Books(on_drop=self._keeper.forget)
        self._restorer = Restorer(ledger, self._keeper)
        self._fleet = Fleet(shared, self._books, self._restorer, self._today) if shared else None
        self._reports = Reports(self._tell_headroom)
        self._unlimited = Hold(self._books)

    @property
    def redis_up(self) -> bool | None:
        return self.redis.up if self.redis else None

    async def start(self) -> None:
        if self._fleet:
            await self._fleet.start()

    def reconfigure(self, config: Config) -> None:
        """Limits arrive with each caller. The `redis` section is read once, at the start."""
        self._config = config
        if config.time_zone != self._calendar.time_zone:
            self._calendar = Calendar(config.time_zone)

    async def close(self) -> None:
        if self._fleet:
            await self._fleet.close()

    async def reserve(self, ask: Ask) -> Hold:
        """Raises Refusal, having taken nothing."""
        caller = ask.caller
        if not self._is_limited(caller, ask.model):
            return self._unlimited
        book = self._books.open(caller.tenant)
        booking = Booking(book, book.terms(caller, ask.model, *self._calendar.at(ask.time_ms)), ask.id)
        hold = BookedHold(ask, self._books, booking, self._keeper, self._restorer)
        try:
            await self._admit(ask, booking, hold)
        except Refusal as refusal:
            if not caller.observe_only:
                hold.cancel()
                raise
            self._observe(caller, booking, hold, refusal)
        except BaseException:
            hold.cancel()
            raise
        return hold

    async def standing(self, caller: Caller, model: str) -> Standing:
        """For the headers of an answer that reserves nothing. It is empty if the limits cannot be read."""
        if not self._is_limited(caller, model):
            return self._unlimited.standing
        book = self._books.open(caller.tenant)
        try:
            states = await self._peek(caller, book, book.terms(caller, model, *self._today()))
        except Refusal:
            return self._unlimited.standing
        return standing_of(states, self._config.model(model).tariff)

    async def gauges(self, caller: Caller) -> list[Gauge]:
        """Every limit of the caller, for every model. Raises Refusal (503) if they cannot be read."""
        terms = terms_of(caller, caller.model_limits, *self._today())
        return await self._peek(caller, self._books.open(caller.tenant), terms) if terms.meters else []

    def _is_limited(self, caller: Caller, model: str) -> bool:
        if caller.limits or caller.key_limits or model in caller.model_limits:
            return True
        # Once a tenant has a tally, all its requests go into it, whichever of them a reload puts under a quota.
        book = self._books.get(caller.tenant)
        return book is not None and book.tally is not None

    def _today(self) -> tuple[Period, Period]:
        return self._calendar.at(self._clock())

    async def _admit(self, ask: Ask, booking: Booking, hold: BookedHold) -> None:
        terms, counted = booking.terms, None
        if not terms.meters:
            return
        if terms.prompt_rate and ask.prompt_at_most > terms.prompt_rate.limit:
            counted = await ask.count_prompt()
        claim = admission(ask, terms, counted, exact=False)
        if terms.prompt_rate and claim.flow.input > terms.prompt_rate.limit:
            refusal = never_fits(terms.prompt_rate, claim.flow.input)
            refusal.standing = await self.standing(ask.caller, ask.model)
            raise refusal
        answer = await self._restorer.claim(booking, claim)
        if answer.verdict is Verdict.RECOUNT:
            claim = admission(ask, terms, await ask.count_prompt() if counted is None else counted, exact=True)
            answer = await self._restorer.claim(booking, claim)
        if answer.verdict is not Verdict.GRANTED:
            refusal = refusal_of(claim, answer)
            refusal.standing = standing_of(self._read_out(ask.caller, answer), ask.tariff)
            raise refusal
        hold.granted(claim, answer.output)
        states = gauges(answer, claim.flow, ask.tariff, self._clock())
        hold.standing = standing_of(states, ask.tariff)
        self._reports.soon(ask.caller, terms, states)
        if _bounds_output(terms, claim) and not ask.caller.observe_only:
            hold.cap, hold.allowance, hold.tight = cap_for(ask, claim, answer), answer.output, claim.exact

    def _observe(self, caller: Caller, booking: Booking, hold: Hold, refusal: Refusal) -> None:
        """It takes no rate and no slot, as if it had been refused; but what it spends is spent."""
        booking.terms = booking.terms.with_meters(())
        hold.standing = refusal.standing or hold.standing
        if refusal.limit:
            self.observers.on_observed(caller, refusal.limit)

    async def _peek(self, caller: Caller, book: Book, terms: Terms) -> list[Gauge]:
        answer = await self._restorer.claim(Booking(book, terms, ""), _PEEK)
        return self._read_out(caller, answer)

    def _read_out(self, caller: Caller, answer: Answer) -> list[Gauge]:
        """For an answer that took nothing."""
        states = gauges(answer, _NOTHING, Tariff(), self._clock())
        self._reports.now(caller, states)
        return states

    def _tell_headroom(self, caller: Caller, states: list[Gauge]) -> None:
        for gauge in states:
            meter = gauge.meter
            self.observers.on_headroom(caller, meter.scope, meter.name, meter.limit, gauge.remaining)


def _bounds_output(terms: Terms, claim: Claim) -> bool:
    return claim.most > 0 and any(claim.output_price or quota.measure is Measure.TOKENS for quota in terms.quotas)
