"""Everything that an interview shows about one model on one server. No I/O."""

from collections.abc import Iterator

from proxy.check.findings import Finding, ok, problem, warning
from proxy.check.interview import CAP, COMPLETIONS, EMBEDDINGS, Interview
from proxy.check.sample import Sample
from proxy.check.usage import judge_usage
from proxy.config import Upstream
from proxy.usage import Source

TOLERANCE = 0.05  # a template may differ by a token or two, as in a date or a BOS


def diagnose(interview: Interview, settings: Upstream, model: str, configured: bool, loaded: bool) -> list[Finding]:
    """`configured` and `loaded` are of the model's tokenizer."""
    usage = judge_usage(interview, settings)
    if configured and not loaded:
        tokenizer = warning("Its tokenizer was not compared, because the tokenizers did not load.")
    else:
        tokenizer = _tokenizer(interview, f"`models.{model}.tokenizer`", configured, usage.needs_recounts)
    return [*_route(interview), *usage.findings, *_caps(interview), tokenizer]


def _route(interview: Interview) -> Iterator[Finding]:
    if interview.route in (COMPLETIONS, EMBEDDINGS):
        yield ok(f"It does not chat, and answers on {interview.route}.")
    if interview.whole and not interview.whole.answered:
        yield problem(f"It streams, but fails the same request without a stream ({interview.whole.complaint}).")


def _caps(interview: Interview) -> Iterator[Finding]:
    if interview.route == EMBEDDINGS:
        return
    yield _cap(interview.first, "max_tokens", "Streams are still cut at a quota, but a non-stream can overrun one.")
    if interview.newer_cap:
        yield _cap(interview.newer_cap, "max_completion_tokens", "A client that wants a cap must send max_tokens.")


def _cap(sample: Sample, name: str, consequence: str) -> Finding:
    if not sample.answered:
        return warning(f"It rejects {name} ({sample.complaint}).", consequence)
    if sample.pieces > CAP + 1 or sample.tokens > CAP * 2:  # a chunk may hold several tokens, and ours is an estimate
        return warning(f"It ignores {name}: given {CAP}, it wrote more.", consequence)
    if "length" in sample.finishes or sample.pieces >= CAP:
        return ok(f"It honours {name}.")
    return warning(f"Its answer was too short to show whether it honours {name}.")


def _tokenizer(interview: Interview, key: str, configured: bool, needs_recounts: bool) -> Finding:
    ours, theirs = interview.our_prompt, _reported_prompt(interview) or interview.servers_prompt
    if ours is None or ours.source is Source.ESTIMATE:
        cause = "The configured tokenizer cannot template a chat" if configured else "No tokenizer is configured"
        text = f"{cause}, and the server has no tokenize route that the proxy can use."
        advice = f"Set {key} to the model's Hugging Face name or folder."
        if needs_recounts:
            return problem(f"{text} Bills would be estimates.", advice)
        return warning(f"{text} A stream that is cut short is billed by estimate.", advice)
    whose = "The configured tokenizer" if configured else "Its own tokenize route"
    if not configured and not _reported_prompt(interview):
        return ok("Recounts use its own tokenize route.")
    if theirs is None:
        return ok("Recounts use the configured tokenizer. The server gives no count to compare it with.")
    if ours.total == theirs:
        return ok(f"{whose} agrees with it: {theirs} prompt tokens.")
    text = f"{whose} disagrees with it: {ours.total} prompt tokens, where the server counts {theirs}."
    advice = f"Set {key} to the tokenizer and chat template that the server uses."
    return (warning if abs(ours.total - theirs) <= theirs * TOLERANCE else problem)(text, advice)


def _reported_prompt(interview: Interview) -> int | None:
    """The largest, since some servers leave out what they had cached."""
    samples = (interview.first, interview.asked, interview.whole)
    return max((sample.final.prompt for sample in samples if sample and sample.final), default=0) or None
