"""Where a booking's claims go. What is said to a keeper takes effect in the order in which it was said."""

import time
from collections.abc import Callable
from typing import Protocol

from proxy.limits.books import Book, Booking
from proxy.limits.memory import MemoryStore
from proxy.limits.model import Answer, Charge, Claim, Subtotal
from proxy.limits.periods import Period
from proxy.usage import UNLIMITED


def steady_clock_ms() -> int:
    return time.monotonic_ns() // 1_000_000


class Keeper(Protocol):
    async def claim(self, booking: Booking, claim: Claim) -> Answer: ...

    def keep(self, booking: Booking) -> None:
        """Tell the store of `booking.kept`."""

    def settle(self, booking: Booking, charge: Charge | None) -> None:
        """There is no charge when no store can have granted anything."""

    def restore(self, tenant: str, period: Period, subtotals: list[Subtotal]) -> None: ...

    def forget(self, book: Book) -> None: ...


class LocalKeeper:
    """Limits kept in this process alone. Its holds die with it, so they need no lease."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._store = MemoryStore(UNLIMITED, clock)

    async def claim(self, booking: Booking, claim: Claim) -> Answer:
        return self._store.claim(booking.terms, booking.request, claim)

    def keep(self, booking: Booking) -> None:
        if booking.kept:
            self._store.claim(booking.terms, booking.request, booking.kept)

    def settle(self, booking: Booking, charge: Charge | None) -> None:
        if charge:
            self._store.settle(booking.terms, booking.request, charge)

    def restore(self, tenant: str, period: Period, subtotals: list[Subtotal]) -> None:
        self._store.restore(tenant, period, subtotals)

    def forget(self, book: Book) -> None:
        self._store.forget(book.tenant)
