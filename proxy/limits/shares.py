"""Limits while Redis is away: each of N processes keeps 1/N of every rate and slot, and of what was left of a quota.

A tenant's share is fixed when it is first needed, and lasts until Redis answers for that tenant again. What it has
taken from the rates is remembered beyond that, or every blip would grant a fresh minute's worth.
"""

from collections.abc import Callable

from msgspec.structs import replace

from proxy.limits.books import Book, Booking
from proxy.limits.memory import MemoryStore
from proxy.limits.model import Answer, Charge, Claim, Meter, Step, Subtotal, Verdict
from proxy.limits.periods import Period
from proxy.limits.rules import is_spent
from proxy.limits.terms import Terms
from proxy.usage import UNLIMITED

_PEEK = Claim(Step.PEEK)


class Shares:
    def __init__(self, processes: int, clock: Callable[[], int]) -> None:
        self.processes = processes
        self._store = MemoryStore(UNLIMITED, clock)
        # By tenant and quota: what this store had counted when the share was fixed, and what was spent in truth.
        self._baselines: dict[str, dict[str, tuple[int, int]]] = {}

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._baselines

    def claim(self, booking: Booking, claim: Claim) -> Answer:
        book, terms = booking.book, booking.terms
        if book.tenant not in self:
            self._baselines[book.tenant] = {}
            for other in book.bookings:
                self.keep(other)
        whole = self._store.claim(terms, booking.request, _PEEK)
        if whole.verdict is Verdict.UNRESTORED:
            return whole
        baselines, readings = self._baselines[book.tenant], []
        for meter, reading in zip(whole.meters, whole.readings, strict=True):
            if meter.period:
                known = max(reading.used, book.spent.get(meter.key, 0))
                counted, spent = baselines.setdefault(meter.key, (reading.used, known))
                readings.append((meter, replace(reading, used=spent + reading.used - counted)))
        answer = self._store.claim(self._shared(terms), booking.request, claim)
        if answer.verdict is not Verdict.SPENT:
            return answer
        if any(is_spent(claim, *pair) for pair in readings):
            return Answer(Verdict.SPENT, 0, tuple(meter for meter, _ in readings), [each for _, each in readings])
        return replace(answer, verdict=Verdict.HELD)  # only the share is spent, so the refusal is not for good

    def keep(self, booking: Booking) -> None:
        if booking.kept and booking.book.tenant in self:
            self._store.claim(self._shared(booking.terms), booking.request, booking.kept)

    def settle(self, booking: Booking, charge: Charge) -> None:
        if booking.book.tenant in self:
            self._store.settle(self._shared(booking.terms), booking.request, charge)

    def restore(self, tenant: str, period: Period, subtotals: list[Subtotal]) -> None:
        if tenant in self:
            self._store.restore(tenant, period, subtotals)

    def end(self, book: Book) -> None:
        if self._baselines.pop(book.tenant, None) is not None:
            self._store.forget_all_but_rates(book.tenant)

    def forget(self, book: Book) -> None:
        self._baselines.pop(book.tenant, None)
        self._store.forget(book.tenant)

    def _shared(self, terms: Terms) -> Terms:
        baselines = self._baselines[terms.tenant]
        return terms.with_meters(replace(meter, limit=self._share(meter, baselines)) for meter in terms.meters)

    def _share(self, meter: Meter, baselines: dict[str, tuple[int, int]]) -> int:
        if meter.period is None:
            return max(1, meter.limit // self.processes)
        counted, spent = baselines.get(meter.key, (0, 0))
        return counted + max(0, meter.limit - spent) // self.processes
