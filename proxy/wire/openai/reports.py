"""One report from all the usage objects in a stream.

They are running totals (the last one counts), or one final for each choice (add the completions, and count each
prompt once). Which, is told by where they stand.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from proxy.evidence import SHORTEST_TELLING_PROMPT, Choice, Evidence, Report
from proxy.wire.jsontext import count
from proxy.wire.openai.usage import read_usage


class Claim(NamedTuple):
    usage: dict[str, Any]
    size: int  # the bytes of output that it covers


class Reports:
    def __init__(self, choices: Mapping[int, Choice], choices_per_prompt: int) -> None:
        self._choices = choices
        self._choices_per_prompt = choices_per_prompt
        self._on_choice: dict[int, Claim] = {}
        self._after_choice: dict[int, Claim] = {}  # trailers, by the choice that had just finished
        self._trailer: Claim | None = None
        self._latest: dict[str, Any] = {}
        self._spans_choices: bool | None = None  # whether running totals are over all choices, not each alone
        self._prompt_in_completion: dict[int, int] = {}

    def saw_running(self, usage: dict[str, Any], index: int) -> None:
        choice = self._choices[index]
        if len(self._choices) > 1 and not choice.finish and choice.chunks:
            self._test_span(usage)
        if index not in self._on_choice and choice.chunks <= 1:
            self._test_start(usage, index)
        self._on_choice[index] = Claim(usage, choice.size)
        self._latest = usage

    def saw_trailer(self, usage: dict[str, Any], size: int, last_finished: int | None) -> None:
        if self._trailer and is_placeholder(usage):
            return
        self._trailer = Claim(usage, size)
        if last_finished is not None:
            self._after_choice[last_finished] = Claim(usage, self._choices[last_finished].size)

    def _test_span(self, usage: dict[str, Any]) -> None:
        if self._spans_choices is False or sum(1 for choice in self._choices.values() if choice.chunks) < 2:
            return
        completion = _completion(usage)
        rose = completion > _completion(self._latest)
        self._spans_choices = rose and completion >= sum(choice.chunks for choice in self._choices.values())

    def _test_start(self, usage: dict[str, Any], index: int) -> None:
        report, size = read_usage(usage), self._choices[index].size
        prompt, completion = report.prompt_tokens or 0, report.completion_tokens or 0
        if prompt >= SHORTEST_TELLING_PROMPT and completion > size and 0 <= completion - prompt <= size:
            self._prompt_in_completion[index] = prompt

    def running_count(self, usage: dict[str, Any], index: int) -> int:
        """The choice's completion so far, put right for counters that stick or that start at the prompt's size."""
        completion = _completion(usage) - self._prompt_in_completion.get(index, 0)
        return max(completion, self._choices[index].chunks)

    def rise(self, usage: dict[str, Any], index: int) -> int:
        """By how much this running count is above the choice's last one."""
        last = self._on_choice.get(index)
        return max(0, _completion(usage) - _completion(last.usage)) if last else 0

    def summarise(self, evidence: Evidence, size: int, ended: bool) -> None:
        """Sets what the server claims. `size` is the stream's."""
        choices, added = self._choices, None
        if len(self._after_choice) > 1 and self._trailer:
            added, last, stale = self._after_choice, self._trailer.usage, len(self._after_choice) < len(choices)
        elif self._trailer and not (is_placeholder(self._trailer.usage) and self._on_choice):
            others_open = len(choices) > 1 and not ended and not all(choice.finish for choice in choices.values())
            last, stale = self._trailer.usage, self._trailer.size < size or others_open
        else:
            added = None if self._spans_choices else self._on_choice
            last, stale = self._latest, bool(self._on_choice) and any(map(self._outran_its_claim, choices))
        evidence.report, evidence.stale = self._added(added) if added else read_usage(last), stale
        claimed = sorted(_completion(claim.usage) for claim in (added or {}).values())
        rose_to_the_last = len(claimed) > 1 and _completion(last) == claimed[-1] > claimed[-2]
        evidence.last_total = claimed[-1] if rose_to_the_last else None
        running = sum(_completion(claim.usage) for claim in self._on_choice.values())
        still_included = (evidence.report.completion_tokens or 0) >= running
        evidence.prompt_in_completion = sum(self._prompt_in_completion.values()) if still_included else 0

    def _outran_its_claim(self, index: int) -> bool:
        choice, claim = self._choices[index], self._on_choice.get(index)
        if claim is None:
            return bool(choice.size) and not choice.finish
        stuck = not choice.finish and _completion(claim.usage) < choice.chunks
        return stuck or claim.size < choice.size

    def _added(self, claims: Mapping[int, Claim]) -> Report:
        reports = {index: read_usage(claim.usage) for index, claim in claims.items()}
        # In reverse, so that a prompt's first choice speaks for it: the later ones find it cached.
        by_prompt = {index // self._choices_per_prompt: reports[index] for index in sorted(reports, reverse=True)}
        return Report(
            _sum([report.prompt_tokens for report in by_prompt.values()]),
            _sum([report.completion_tokens for report in reports.values()]),
            sum(report.cached_tokens for report in by_prompt.values()),
            sum(report.reasoning_tokens for report in reports.values()),
        )


def is_placeholder(usage: dict[str, Any]) -> bool:
    return not usage.get("prompt_tokens") and not usage.get("completion_tokens")


def _completion(usage: dict[str, Any]) -> int:
    return count(usage.get("completion_tokens")) or 0


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
