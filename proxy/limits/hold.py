"""An admitted request's side of its limits. It ends once, by `settle` or `cancel`; later calls do nothing."""

import asyncio

from msgspec.structs import replace

from proxy.limits.books import Booking, Books
from proxy.limits.claims import MAX_TOKENS, Ask, rate_slice, with_prompt
from proxy.limits.keeper import Keeper
from proxy.limits.model import Charge, Claim, Flow, Step, Verdict
from proxy.limits.restore import Restorer
from proxy.limits.rules import STREAM_SLICE
from proxy.refusal import Refusal, Standing
from proxy.usage import UNLIMITED, Record

# While only oversized holds are in a stream's way, it waits for them to be returned: about 2 s over
# its whole life, since at a quota's very end the streams would otherwise wait on each other for every token.
_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.4, 0.5)


class Hold:
    """The hold of a request with no limits. One serves them all."""

    standing = Standing()
    cap: int | None = None  # to write into the request, for each choice; None leaves the request alone
    allowance = UNLIMITED  # output tokens, over all choices, that a stream may pass on before it must extend
    tight = False  # a quota is nearly spent: count with the tokenizer, not by bound
    tally = ""  # for the request's records, checkpoints included

    def __init__(self, books: Books) -> None:
        self._books = books

    async def extend(self, needed: int, doubt: int = 0) -> bool:
        """Try to raise the allowance to `needed`: an upper bound while `tight` is unset, and then the exact count.

        `doubt` is the part of it that is a margin on an estimate. A failure sets `tight` and takes nothing.
        """
        return True

    def progress(self, output_tokens: int) -> None:
        """Tell the rates of the likely output so far."""

    def settle(self, record: Record) -> None:
        """Charge what was billed, even beyond what was held. The ledger must get the record in this loop turn."""
        book = self._books.get(record.tenant)
        if book and book.tally:  # a quota was added while this request was open
            book.restored = False

    def cancel(self) -> None:
        """Nothing was forwarded: give everything back."""


class BookedHold(Hold):
    def __init__(self, ask: Ask, books: Books, booking: Booking, keeper: Keeper, restorer: Restorer) -> None:
        super().__init__(books)
        self._ask = ask
        self._booking = booking
        self._keeper = keeper
        self._restorer = restorer
        self._tally = booking.book.tally
        self._open = True
        self._pauses = iter(_PAUSES)
        self.tally = self._tally.name if self._tally else ""
        booking.book.bookings.add(booking)

    def granted(self, claim: Claim, output: int) -> None:
        self._booking.kept = replace(claim, step=Step.KEEP, least=output, most=output)

    async def extend(self, needed: int, doubt: int = 0) -> bool:
        if needed <= self.allowance:
            return True
        if self.tight:
            await self._count_prompt()
        verdict = await self._claim_more(needed, doubt)
        while verdict is Verdict.HELD and (pause := next(self._pauses, None)):
            await asyncio.sleep(pause)
            verdict = await self._claim_more(needed, doubt)
        self.tight = self.tight or verdict is not Verdict.GRANTED
        return verdict is Verdict.GRANTED

    def progress(self, output_tokens: int) -> None:
        booking, kept = self._booking, self._booking.kept
        if kept and booking.terms.output_rate and output_tokens > kept.flow.output:
            ahead = min(output_tokens + rate_slice(booking.terms), MAX_TOKENS)
            booking.kept = replace(kept, flow=replace(kept.flow, output=ahead))
            self._keeper.keep(booking)

    def settle(self, record: Record) -> None:
        if not self._open:
            return
        terms, subtotals = self._booking.terms, None
        if self._tally is None:
            super().settle(record)
        elif record.prompt_tokens or record.completion_tokens or record.cost_picos:
            subtotals = (self._tally.add(terms.day, record), self._tally.add(terms.month, record))
            self._booking.book.note_spending(terms, record)
        flow = Flow(1, min(record.prompt_tokens, MAX_TOKENS), min(record.completion_tokens, MAX_TOKENS))
        self._close(Charge(flow, subtotals))

    def cancel(self) -> None:
        booking = self._booking
        if self._open:
            self._close(Charge() if booking.kept or booking.unanswered else None)

    def _close(self, charge: Charge | None) -> None:
        booking = self._booking
        self._open, booking.kept = False, None
        booking.book.bookings.discard(booking)
        self._keeper.settle(booking, charge)

    async def _count_prompt(self) -> None:
        """The prompt's upper bound would otherwise cut the stream early."""
        booking = self._booking
        if booking.kept and not booking.kept.exact:
            tokens = await self._ask.count_prompt()
            booking.kept = booking.kept and with_prompt(replace(booking.kept, exact=True), self._ask, tokens)

    async def _claim_more(self, needed: int, doubt: int) -> Verdict:
        booking = self._booking
        if booking.kept is None:
            return Verdict.SPENT
        booking.waited = 0
        most = needed + max(STREAM_SLICE, needed // 4)
        claim = replace(booking.kept, step=Step.EXTEND, exact=self.tight, least=needed, most=most)
        if doubt:
            doubt_cost = claim.doubt_cost + doubt * claim.output_price
            claim = replace(claim, doubt_tokens=claim.doubt_tokens + doubt, doubt_cost=doubt_cost)
        try:
            answer = await self._restorer.claim(booking, claim)
        except Refusal:  # the restorer has logged why
            return Verdict.HELD if self.tight else Verdict.RECOUNT
        if answer.verdict is Verdict.GRANTED and booking.kept:
            self.granted(booking.kept, answer.output)
            self.allowance = max(self.allowance, answer.output)
        return answer.verdict
