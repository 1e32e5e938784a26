"""Whether two sides' scores of a task say anything of the two models."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from dropgate.evaluation.logs.samples import Side
from dropgate.findings import Finding, hold
from dropgate.gate.task import Rule, Score, mean_score

MOST = 0.5


def best_filter(baseline: Side, candidate: Side) -> tuple[Side, Side]:
    """The usual one, unless it finds no answer in most of the baseline's replies and another of theirs does better."""
    theirs = {side.filter: side for side in baseline.others}
    pairs = [
        (baseline, candidate),
        *((theirs[ours.filter], ours) for ours in candidate.others if ours.filter in theirs),
    ]

    def unparsed(pair: tuple[Side, Side]) -> float:
        return max(fmean(score.unparsed for score in side.scores.values()) for side in pair)

    useless = len(pairs) > 1 and unparsed((baseline, baseline)) > MOST
    return min(pairs, key=unparsed) if useless else pairs[0]


def doubts(rule: Rule, baseline: Side, candidate: Side, items: Sequence[str]) -> Iterator[Finding]:
    """The likeliest cause first."""
    scores = {
        name: [side.scores[item] for item in items] for name, side in (("baseline", baseline), ("candidate", candidate))
    }
    if baseline.grader != candidate.grader:
        fix = "Run the older one again: stored replies are graded again, and not asked again."
        yield hold("graded-differently", f"The sides of {rule.name} had different graders.", fix)
    if difference := _asked_differently(baseline, candidate):
        message = f"The sides of {rule.name} were asked differently: {difference}."
        yield hold("asked-differently", message, "Run both with the same examples and settings.")
    for name, own in scores.items():
        # lm-eval writes a failed request as an empty reply. A run of ours does not.
        if not candidate.stored and (share := fmean(score.empty > 0 for score in own)) > MOST:
            message = f"{rule.name}: {share:.0%} of the {name}'s replies are empty."
            yield hold("scores-say-nothing", message, "Look at its server, its stop strings and its token limit.")
    if min(fmean(score.unparsed for score in own) for own in scores.values()) > MOST:
        message = (
            f"{rule.name}: {rule.grader or f'the filter {rule.filter}'} finds no answer in most replies of both sides."
        )
        yield hold("scores-say-nothing", message, "Choose another --filter, or mend the task's.")
    if cause := _flat(rule, *scores.values()):
        yield hold("scores-say-nothing", f"{rule.name}: {cause}.", "Read the replies, or choose another --metric.")


def _asked_differently(baseline: Side, candidate: Side) -> str:
    theirs, ours = baseline.asking, candidate.asking
    if keys := [key for key in ours if key in theirs and ours[key] != theirs[key]]:
        return f"{keys[0]}: {theirs[keys[0]]!r:.60} against {ours[keys[0]]!r:.60}"
    for item in baseline.prompts.keys() & candidate.prompts.keys():
        shorter, longer = sorted((baseline.prompts[item].strip(), candidate.prompts[item].strip()), key=len)
        plain = theirs.get("chat template") is ours.get("chat template") is False
        unknown = "chat template" not in theirs.keys() & ours.keys()
        if shorter != longer and (plain or (unknown and shorter in longer)):
            return f"the prompts of item {item} differ, as by examples or a chat template on one side"
    return ""


def _flat(rule: Rule, baseline: Sequence[Score], candidate: Sequence[Score]) -> str:
    best = float(rule.higher_is_better)
    if (
        len(values := {score.value for score in (*baseline, *candidate)}) == 1
        and values != {best}
        and len(baseline) > 1
    ):
        return f"every {rule.metric} of both sides is {values.pop():g}"
    for name, own in (("baseline", baseline), ("candidate", candidate)):
        if len({score.value for score in own}) == 1 < len(own) and not 0 <= own[0].value <= 1:
            return f"every {rule.metric} of the {name} is {own[0].value:g}, a placeholder"
    if not rule.relative and all(
        100 * abs(mean_score(own) - (1 - best)) <= rule.margin for own in (baseline, candidate)
    ):
        return "both sides are within a margin of the worst score, so no drop could show"
    return ""
