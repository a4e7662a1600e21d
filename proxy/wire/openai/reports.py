"""One report from all the usage objects in a stream.

They are running totals (the last one counts), or one final for each choice (add the completions, and count each
prompt once). Which, is told by where they stand.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from proxy.evidence import Choice, Report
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
        completion = count(usage.get("completion_tokens")) or 0
        rose = completion > (count(self._latest.get("completion_tokens")) or 0)
        self._spans_choices = rose and completion >= sum(choice.chunks for choice in self._choices.values())

    def running_count(self, usage: dict[str, Any], index: int) -> int:
        """The choice's completion so far, put right for counters that stick or that start at the prompt's size."""
        choice, report = self._choices[index], read_usage(usage)
        prompt, completion = report.prompt_tokens or 0, report.completion_tokens or 0
        starts_at_prompt = completion > choice.size and 0 <= completion - prompt <= choice.size
        excess = self._prompt_in_completion.setdefault(index, prompt if starts_at_prompt else 0)
        return max(completion - excess, choice.chunks)

    def summary(self, size: int, ended: bool) -> tuple[Report, bool]:
        """The report, and whether it is stale. `size` is all the output so far."""
        choices = self._choices
        if len(self._after_choice) > 1:
            return self._added(self._after_choice), len(self._after_choice) < len(choices)
        if self._trailer and not (is_placeholder(self._trailer.usage) and self._on_choice):
            others_open = len(choices) > 1 and not ended and not all(choice.finish for choice in choices.values())
            return read_usage(self._trailer.usage), self._trailer.size < size or others_open
        if not self._on_choice:
            return Report(), False
        report = read_usage(self._latest) if self._spans_choices else self._added(self._on_choice)
        return report, any(self._outran_its_claim(index) for index in choices)

    def _outran_its_claim(self, index: int) -> bool:
        choice, claim = self._choices[index], self._on_choice.get(index)
        if claim is None:
            return bool(choice.size) and not choice.finish
        stuck = not choice.finish and (count(claim.usage.get("completion_tokens")) or 0) < choice.chunks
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


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
