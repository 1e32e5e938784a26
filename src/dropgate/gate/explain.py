"""Task results as findings: what happened, and what would settle it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist

from dropgate.findings import Finding, Severity, Verdict, block, hold, note, some, warn
from dropgate.gate.paired import ALPHA, Z
from dropgate.gate.pooled import Pooled
from dropgate.gate.record import drop_between
from dropgate.gate.suite import Gate
from dropgate.gate.task import EPSILON, Rule, Strictness, TaskResult, allowed_bound, detectable_drop

COMPARISONS = ("regression", "uncertain", "unparsed")


def show_score(result: Rule, value: float) -> str:
    return f"{value:.3f}" if result.relative else f"{100 * value:.1f}%"


def show_difference(result: TaskResult) -> str:
    if result.difference is None or result.interval is None:
        return ""
    return f"{result.difference:+.1f}{result.unit} ({result.interval[0]:+.1f} to {result.interval[1]:+.1f})"


def show_unparsed(result: TaskResult) -> str:
    if not (result.extracts or result.unparsed):
        return ""
    return f"{result.unparsed:,}" + (
        "" if result.baseline_unparsed is None else f" against {result.baseline_unparsed:,}"
    )


def explain_gate(gate: Gate) -> Iterator[Finding]:
    """All that the gate has found: against a conversion's source, against the baseline, and over the whole suite."""
    yield from explain_against_source(gate.results(against_source=True), gate.strictness)
    yield from explain(gate.results(), gate.strictness)
    for against_source, side in ((True, "its source"), (False, "the baseline")):
        pooled = gate.pooled(against_source=against_source)
        yield from certain_losses(gate.results(against_source=against_source), pooled, side)
        if pooled and pooled.is_a_loss:
            yield hold(
                "pooled-loss",
                f"The losses against {side} add up: the {pooled.tasks} tasks lose {pooled.drop_margins:.0%} of their "
                f"margins on average, which is no accident (p = {pooled.p_drop:.1g}).",
                "Read the items that it lost, and decide whether a loss this broad will do.",
            )


def certain_losses(results: Sequence[TaskResult], pooled: Pooled | None, side: str) -> Iterator[Finding]:
    """Those that the margins allow."""
    fix, blocking = "Read the items that it lost before you promote it.", [each for each in results if each.blocking]
    for result in (each for each in blocking if each.has_certain_loss and each.verdict is Verdict.PASS):
        flips = f"{result.lost:,} items lost, {result.gained:,} won, p = {result.p_drop:.1g}"
        message = f"{result.name} is within its margin, but certainly worse than {side}: {show_difference(result)}"
        yield warn("certain-loss", f"{message}; {flips}.", fix)
    if pooled and pooled.is_certain and not (pooled.is_a_loss or any(each.has_certain_loss for each in blocking)):
        lost, gained = sum(each.lost for each in blocking), sum(each.gained for each in blocking)
        flips = f"{lost:,} items lost, {gained:,} won, p = {pooled.p_drop:.1g}"
        yield warn("certain-loss", f"Over its {pooled.tasks} tasks it is certainly worse than {side}: {flips}.", fix)


def blind_spots(rules: Sequence[Rule], strictness: Strictness, cared_points: float | None) -> Iterator[Finding]:
    """A policy that names no drop cares about the largest that a pass allows. A result is judged by the flips that it
    had, and a bare rule by typical ones."""
    blind = []
    for rule in (rule for rule in rules if rule.blocking and not rule.relative):
        seen = (isinstance(rule, TaskResult) and rule.detectable_drop) or detectable_drop(rule, strictness)
        if round(seen, 1) > (cared := min(cared_points or allowed_bound(rule, strictness), 99)):
            blind.append(f"{rule.name} could miss a drop of {seen:.1f} points (it should detect {cared:g})")
    if blind:
        yield warn(
            "cannot-see-drop",
            f"Too few items: {some(blind, 8)}.",
            "To detect a drop half as large, use four times the items and half the margin.",
        )


def explain(results: Sequence[TaskResult], strictness: Strictness) -> Iterator[Finding]:
    for result in results:
        if finding := _explain_task(result, strictness):
            yield finding if result.blocking else finding.model_copy(update={"severity": Severity.WARN})
        if (result.cut or result.empty) and result.cause != "cut-while-reasoning":
            counts = f"{result.cut} cut at the token limit and {result.empty} empty"
            yield note("replies-cut", f"{result.name}: of the replies to {result.items_used:,} items, {counts}.")
        if result.unparsed and result.cause != "unparsed":
            counts = f"{result.unparsed:,} of {result.items_used:,} items"
            yield note(
                "unparsed", f"{result.name}: no answer was found in the replies to {counts}. They count as wrong."
            )
    gains = [result.p_gain for result in results if result.blocking and result.p_gain is not None]
    # The level is shared among the tasks, since a gain on any one of them will do.
    if strictness == "better" and gains and min(gains) >= ALPHA / len(gains):
        yield hold(
            "no-gain",
            "The slot wants a better model, and no task shows a significant gain.",
            "A larger suite can show a smaller gain.",
        )


def explain_against_source(results: Sequence[TaskResult], strictness: Strictness) -> Iterator[Finding]:
    """Only the comparison itself: a conversion need not beat its source, and the rest is said once already."""
    for result in results:
        if result.cause in COMPARISONS and (finding := _explain_task(result, strictness, "its source")):
            yield finding if result.blocking else finding.model_copy(update={"severity": Severity.WARN})


def slid_below_best(results: Sequence[TaskResult], earlier: Mapping[int, Mapping[str, float]]) -> Iterator[Finding]:
    """Each promotion may lose up to a margin, so a chain of them can lose far more. `earlier` is by version."""
    for result in (r for r in results if r.verdict is Verdict.PASS and r.items_used == r.items and not r.head_to_head):
        scores = {version: scores[result.identity] for version, scores in earlier.items() if result.identity in scores}
        if not scores:
            continue
        version = max(scores, key=lambda version: result.sign * scores[version])
        drop = drop_between(result, scores[version], result.score)
        if drop > result.margin + EPSILON:
            yield warn(
                "slid-below-best",
                f"{result.name} is {drop:.1f}{result.unit} worse than the slot's best, version {version}.",
                f"Raise the task's floor, or go back to version {version}.",
            )


def _explain_task(result: TaskResult, strictness: Strictness, side: str = "the baseline") -> Finding | None:
    early = f" after {result.items_used:,} of {result.items:,} items" if result.items_used < result.items else ""
    against = f"{show_difference(result)} against {side}{early}; the margin is {result.margin:g}{result.unit}"
    if result.cause == "below-floor" and result.floor is not None:
        side = "under its floor" if result.higher_is_better else "over its ceiling"
        score, floor = show_score(result, result.score), show_score(result, result.floor)
        return block(
            "below-floor",
            f"{result.name} scored {score}{early}, {side} of {floor}.",
            "Read its replies in the run's items.jsonl.",
        )
    if result.cause == "regression":
        flips = f"Read the {result.lost:,} items that it lost; it won {result.gained:,}."
        return block("regression", f"{result.name} is {against}.", flips)
    if result.cause == "uncertain":
        return hold(
            "uncertain", f"{result.name} is {against}, and chance could explain it.", _settle(result, strictness)
        )
    if result.cause == "nothing-right":
        return hold(
            "nothing-right",
            f"{result.name}: none of its {result.items_used:,} items was answered correctly.",
            "Read the replies in items.jsonl. If they are right, fix the task's answers or its match.",
        )
    if result.cause == "unparsed":
        return hold(
            "unparsed",
            f"{result.name}: no answer was found for {result.unparsed:,} of {result.items_used:,} items, and for "
            f"{result.baseline_unparsed:,} of {side}'s, so the scores may measure wording.",
            "Read those replies in items.jsonl. "
            + (
                "Ask for the answer's form in the prompt, or allow longer replies."
                if result.grader
                else "Give the task a match."
            ),
        )
    if result.cause == "cut-while-reasoning":
        return hold(
            "cut-while-reasoning",
            f"{result.name}: {result.cut_thinking} of {result.items_used:,} items ran out of tokens while reasoning.",
            "Raise the slot's sampling.thinking_tokens, and its needs.context to hold them.",
        )
    return None


def _settle(result: TaskResult, strictness: Strictness) -> str:
    if result.difference is None or result.interval is None:
        return ""
    drop, width = -result.difference, result.difference - result.interval[0]
    room = drop if drop > result.margin else allowed_bound(result, strictness) - drop
    if drop > result.margin:
        width *= NormalDist().inv_cdf(1 - result.fail_level) / Z
    if room <= 0:
        return "The drop lies on the margin itself, so more items will not settle it."
    needed = max(math.ceil(result.items_used * (width / room) ** 2), result.items_used + 1)
    return f"About {needed:,} items would settle it if the difference holds; the task has {result.items:,}."
