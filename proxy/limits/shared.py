"""Limits kept in Redis, with this process's share of them as the fallback.

Every settlement goes to Redis, whichever store admitted its request: at once, by replay, or by way of the ledger.
"""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from proxy.limits.books import Book, Booking
from proxy.limits.keeper import steady_clock_ms
from proxy.limits.link import RedisAway, RedisLink
from proxy.limits.model import Answer, Charge, Claim, Step, Subtotal, Verdict, escaped
from proxy.limits.periods import Period
from proxy.limits.redis_store import RedisStore
from proxy.limits.refusals import unavailable
from proxy.limits.shares import Shares

_MAX_DUE = 100_000
_MAX_ANNOUNCED = 10_000


class SharedKeeper:
    def __init__(self, link: RedisLink, workers: int, clock: Callable[[], int] | None) -> None:
        self.link = link
        self.process = secrets.token_hex(6)
        self.announcements = f"{link.prefix}:{{:fleet}}:restored"
        self.shares = Shares(workers, clock or steady_clock_ms)
        self.renewed: dict[Booking, int] = {}  # the open bookings, and when; least recently renewed first
        self.billed: dict[str, int] = {}  # the tenants billed under a quota since Redis last heard their ledger; when
        self.due: dict[str, None] = {}  # the tenants whose ledger Redis should hear now
        self._store = RedisStore(link, clock)

    async def claim(self, booking: Booking, claim: Claim) -> Answer:
        link, book = self.link, booking.book
        if claim.step is Step.ADMIT:
            self.renewed.setdefault(booking, steady_clock_ms())
        if link.up:
            unanswered, booking.unanswered, before = booking.unanswered, True, link.waited
            try:
                reply = await link.send(self._store.claim(booking.terms, booking.request, claim), booking.waited)
            except RedisAway:
                pass  # the link has logged it
            else:
                booking.unanswered = unanswered
                booking.waited += max(0, link.waited - before)
                return self._heard(book, self._store.answer(booking.terms, reply))
        if link.settings.on_outage == "refuse" and claim.step is not Step.EXTEND:
            raise unavailable("Redis is away")
        return self.shares.claim(booking, claim)

    def keep(self, booking: Booking) -> None:
        if self.renewed.pop(booking, None) is None:
            return
        self.renewed[booking] = steady_clock_ms()
        if not self.link.up:
            self.shares.keep(booking)
        elif booking.kept:
            self.link.post(self._store.claim(booking.terms, booking.request, booking.kept))

    def settle(self, booking: Booking, charge: Charge | None) -> None:
        self.renewed.pop(booking, None)
        if charge is None:
            return
        self.link.post(self._store.settle(booking.terms, booking.request, charge), replay=True)
        self.shares.settle(booking, charge)
        if charge.subtotals and len(self.billed) < _MAX_DUE:
            self.billed.setdefault(booking.book.tenant, steady_clock_ms())

    def restore(self, tenant: str, period: Period, subtotals: list[Subtotal]) -> None:
        if self.link.up:
            reply = self.link.send(self._store.restore(tenant, period, subtotals))
            reply.add_done_callback(partial(self._restored, tenant))
        else:
            self.shares.restore(tenant, period, subtotals)
            self.remind(tenant)

    def forget(self, book: Book) -> None:
        self.shares.forget(book)

    def remind(self, tenant: str) -> None:
        if len(self.due) < _MAX_DUE:
            self.due[tenant] = None

    def _heard(self, book: Book, answer: Answer) -> Answer:
        if answer.verdict is not Verdict.UNRESTORED:
            self.shares.end(book)
            book.note_readings(answer)
        return answer

    def _restored(self, tenant: str, reply: asyncio.Future[Any]) -> None:
        """If Redis knew nothing of the period, the other processes' ledgers have something to add."""
        if reply.exception():
            self.remind(tenant)
        elif reply.result():
            entry = (escaped(tenant), self.process)
            self.link.post(("XADD", self.announcements, "MAXLEN", "~", _MAX_ANNOUNCED, "*", *entry), replay=True)
