"""Keeps a stream's output within its hold.

Far from a quota's end, bytes stand in for tokens: a token is at least one byte, however many a chunk carries. Near
the end, the text that is new since the last count is tokenized. A chunk that does not fit is never passed on.
Output that neither a tokenizer nor the server has counted is estimated, and held with a margin of a half.
"""

from proxy.accounting.recounts import Recounts
from proxy.limits import Hold
from proxy.usage import Source
from proxy.wire.stream import UNSEEN, Stream


class QuotaGuard:
    def __init__(self, stream: Stream, hold: Hold, choices: int, cap: int | None, recounts: Recounts) -> None:
        self._stream = stream
        self._hold = hold
        self._choices = choices
        self._cap = cap
        self._recounts = recounts
        self._counted_tokens = 0
        self._estimated_tokens = 0  # of those, and of the chunk that waits
        self._counted_size = 0
        self._counted_unseen = 0
        self._counted_parts: dict[tuple[int, bool], int] = {}
        self._allow(0, 0)

    async def make_room(self) -> bool:
        """Whether the output that the stream is waiting with may be passed on."""
        hold = self._hold
        size = self._stream.size + len(self._stream.waiting)
        tokens = self._counted_tokens + size - self._counted_size
        if hold.tight or not await hold.extend(tokens + self._choices):
            tokens = await self._count_exactly()
            likely = self._with_end_tokens(tokens)
            tokens = self._with_margin(tokens)
            needed = self._with_end_tokens(tokens)
            if needed > hold.allowance and not await hold.extend(needed, needed - likely):
                return False
        self._allow(size, tokens)
        return True

    async def hold_all(self, tokens: int) -> bool:
        """Whether this much output in all can be held now, for a stream that will not be watched."""
        hold = self._hold
        return await hold.extend(tokens) or await hold.extend(tokens)  # the second time, with the prompt counted

    def _allow(self, size: int, tokens: int) -> None:
        self._stream.size_allowed = size + max(0, self._hold.allowance - tokens - self._choices)

    def _with_margin(self, tokens: int) -> int:
        most = (self._cap or 0) * self._choices
        padded = tokens + self._estimated_tokens // 2
        return min(padded, most) if tokens <= most else padded

    def _with_end_tokens(self, tokens: int) -> int:
        most = (self._cap or 0) * self._choices
        return min(tokens + self._choices, most) if tokens <= most else tokens + self._choices

    async def _count_exactly(self) -> int:
        evidence = self._stream.evidence()
        texts = []
        for index, choice in evidence.choices.items():
            for is_reasoning, part in ((False, choice.text_and_calls()), (True, choice.reasoning)):
                if new := part[self._counted_parts.get((index, is_reasoning), 0) :]:
                    texts.append(new.decode(errors="replace"))
                    self._counted_parts[index, is_reasoning] = len(part)
        next_text = self._stream.waiting.strip(UNSEEN)
        counts = await self._recounts.texts([*texts, next_text.decode(errors="replace")])
        *passed_on, next_tokens = counts.each
        unseen = self._stream.size - evidence.size
        tokens = self._counted_tokens + sum(passed_on) + unseen - self._counted_unseen
        if counts.source is Source.ESTIMATE:
            tokens = max(tokens, evidence.chunks)
        running = (evidence.report.completion_tokens or 0) - evidence.prompt_in_completion
        self._counted_tokens = max(tokens, running)
        estimated = counts.source is Source.ESTIMATE
        self._estimated_tokens = max(0, self._counted_tokens + next_tokens - running) if estimated else 0
        self._counted_size, self._counted_unseen = self._stream.size, unseen
        # If the prompt was held at our own count and the server's is higher, the rest comes out of the output's hold.
        held = self._recounts.known_prompt
        unheld = max(0, (evidence.report.prompt_tokens or 0) - held.total) if held else 0
        return self._counted_tokens + unheld + max(1, next_tokens + len(self._stream.waiting) - len(next_text))
