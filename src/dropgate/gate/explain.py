"""The gate's results as findings: what happened, and what would settle it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist

from dropgate.findings import Finding, Severity, Verdict, block, hold, note, some, warn
from dropgate.gate.overall import Overall
from dropgate.gate.paired import ALPHA, Z
from dropgate.gate.pooled import Pooled
from dropgate.gate.power import is_out_of_reach, items_to_prove, provable_points
from dropgate.gate.record import Recorded, drop_between, sampling_points
from dropgate.gate.standard import Standard, in_points
from dropgate.gate.suite import Gate
from dropgate.gate.task import EPSILON, Rule, Strictness, TaskResult, allowed_bound, detectable_drop
from dropgate.gate.wording import show_difference, show_items, show_limit, show_score

COMPARISONS = ("regression", "uncertain", "unparsed")
SETTING = "policy.drop_points"


def explain_gate(gate: Gate, setting: str = SETTING) -> Iterator[Finding]:
    """All that the gate has found: against a conversion's source, against the baseline, and over the whole suite.
    `setting` is where the user states the tolerance."""
    strictness = gate.standard.strictness
    for against_source, side in ((True, "its source"), (False, "the baseline")):
        results, overall = gate.results(against_source=against_source), gate.overall(against_source=against_source)
        found = [*(explain_against_source if against_source else explain)(results, strictness)]
        if overall and overall.cause == "uncertain":
            said = next((task for task in results if overall.is_one_task and task.interval == overall.interval), None)
            yield _unproven(overall, side, setting)
            found = [each for each in found if not (said and each == _explain_task(said, strictness, side))]
        elif overall and overall.cause and not overall.is_one_task:
            fix = "Read the items that it lost in the report."
            yield block(
                "regression", f"Over the suite it is {_against(overall, side)}.{_real(overall, overall.tolerance)}", fix
            )
        yield from found
        pooled = gate.pooled(against_source=against_source)
        yield from certain_losses(results, pooled, side, overall)
        if pooled and pooled.is_a_loss:
            yield hold(
                "pooled-loss",
                f"The losses against {side} add up: the {pooled.tasks} tasks lose {pooled.drop_margins:.0%} of their "
                f"margins on average, which is no accident (p = {pooled.p_drop:.1g}).",
                "Read the items that it lost, and decide whether a loss this broad will do.",
            )


def certain_losses(
    results: Sequence[TaskResult], pooled: Pooled | None, side: str, overall: Overall | None = None
) -> Iterator[Finding]:
    """Those that the limits allow."""
    fix, blocking = "Read the items that it lost before you promote it.", [each for each in results if each.blocking]
    for result in (each for each in blocking if each.has_certain_loss and each.verdict is Verdict.PASS):
        flips = f"{result.lost:,} items lost, {result.gained:,} won, p = {result.p_drop:.1g}"
        message = f"{result.name} is within its limit, but certainly worse than {side}: {show_difference(result)}"
        yield warn("certain-loss", f"{message}; {flips}.", fix)
    broad = pooled if pooled and not pooled.is_a_loss else overall if overall and not overall.is_one_task else None
    if broad and broad.is_certain and not any(each.has_certain_loss for each in blocking):
        lost, gained = sum(each.lost for each in blocking), sum(each.gained for each in blocking)
        flips = f"{lost:,} items lost, {gained:,} won, p = {broad.p_drop:.1g}"
        yield warn("certain-loss", f"Over its {broad.tasks} tasks it is certainly worse than {side}: {flips}.", fix)


def blind_spots(rules: Sequence[Rule], strictness: Strictness) -> Iterator[Finding]:
    """Tasks that are too small for the margin that they were given. A result is judged by the flips that it had, and
    a bare rule by typical ones."""
    blind = []
    for rule in (rule for rule in in_points(rules) if rule.margin_given):
        seen = (isinstance(rule, TaskResult) and rule.detectable_drop) or detectable_drop(rule, strictness)
        if round(seen, 1) > (cared := min(allowed_bound(rule, strictness), 99)):
            blind.append(f"{rule.name} could miss a drop of {seen:.1f} points (it should detect {cared:g})")
    if blind:
        yield warn(
            "cannot-see-drop",
            f"Too few items: {some(blind, 8)}.",
            "To detect a drop half as large, use four times the items and half the margin.",
        )


def too_few_items(suite: str, rules: Sequence[Rule], standard: Standard, flips: float, basis: str) -> Iterator[Finding]:
    """Before a run. `basis` says where the share of flips is from."""
    items, points = sum(rule.items for rule in in_points(rules)), standard.tolerance_points(rules)
    if items and points and is_out_of_reach(flips, items, points):
        yield warn(
            "cannot-see-drop",
            f"{suite} has {items:,} items, too few to show that an equally good model is within {points:g} points of "
            f"the incumbent when {flips:.0%} of the items flip ({basis}). Such a model would often be inconclusive. A "
            "clearly better one can still pass, and so can any that fills an empty slot.",
            _way_out(flips, items, points, SETTING),
        )


def _against(overall: Overall, side: str) -> str:
    early = f" after {show_items(overall)}" if overall.is_partial else ""
    return f"{show_difference(overall)} against {side}{early}; the tolerance is {show_limit(overall.tolerance)} points"


def _real(result: Overall | TaskResult, limit: float | None) -> str:
    """Why a fail is one, where the measured drop is under its limit."""
    return " The drop is real, and may be beyond that." * (-(result.difference or 0) < (limit or 0))


def _unproven(overall: Overall, side: str, setting: str) -> Finding:
    points = overall.tolerance
    message = (
        f"Its {overall.items:,} items do not show that it is within {show_limit(points)} points of {side}: the "
        f"difference is {show_difference(overall)}."
    )
    if provable_points(overall.flips, overall.items) > points:
        return hold("uncertain", message, _way_out(overall.flips, overall.items, points, setting))
    room = 1 + overall.difference / points  # The suite is large enough for an equal model, and this one looks worse.
    needed = max(items_to_prove(overall.flips, room * points), 2 * overall.items) if room > 0.1 else 0
    more = f"About {needed:,} items would settle it if the difference holds. " if needed else ""
    shown = show_limit(max(-overall.interval[0], points + 0.001))
    return hold("uncertain", message, f"{more}These rule out a drop of {shown} points; the tolerance is {setting}.")


def _way_out(flips: float, items: int, points: float, setting: str) -> str:
    more = f"Use a suite of about {items_to_prove(flips, points):,} items"
    if (provable := provable_points(flips, items)) >= 100:
        return f"{more}. These can rule out no drop at all."
    return f"{more}, or set {setting} to {provable:g}, which these can prove."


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


def slid_below_best(results: Sequence[TaskResult], earlier: Mapping[int, Mapping[str, Recorded]]) -> Iterator[Finding]:
    """Each promotion may lose a little, so a chain of them can lose far more. `earlier` is by version."""
    for result in (r for r in results if r.verdict is Verdict.PASS and not r.head_to_head):
        now = Recorded(result.score, result.items_used)
        then = {version: scores[result.identity] for version, scores in earlier.items() if result.identity in scores}
        drops = {version: drop_between(result, was.score, now.score) for version, was in then.items()}
        beyond_chance = {version: drop - sampling_points(result, then[version], now) for version, drop in drops.items()}
        if max(beyond_chance.values(), default=0) > result.margin + EPSILON:
            version = max(beyond_chance, key=beyond_chance.__getitem__)
            worse = f"{result.name} is {drops[version]:.1f}{result.unit} worse than the slot's best, version {version}"
            yield warn(
                "slid-below-best",
                worse + (", by partial scores." if result.is_partial or then[version].items else "."),
                f"Raise the task's floor, or go back to version {version}.",
            )


def _explain_task(result: TaskResult, strictness: Strictness, side: str = "the baseline") -> Finding | None:
    early = f" after {show_items(result)}" if result.is_partial else ""
    allowed = f"the margin is {result.margin:g}" if result.margin_given else f"its limit is {show_limit(result.limit)}"
    against = f"{show_difference(result)} against {side}{early}; {allowed}{result.unit}"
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
        why = "" if result.margin_given else _real(result, result.limit)
        return block("regression", f"{result.name} is {against}.{why}", flips)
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
    allowed = result.margin if result.margin_given else (result.limit or 0) / 2
    room = drop if drop > allowed else (result.limit or allowed_bound(result, strictness)) - drop
    if drop > allowed:
        width *= NormalDist().inv_cdf(1 - result.fail_level) / Z
    if room <= 0:
        return "The drop lies on the margin itself, so more items will not settle it."
    needed = max(math.ceil(result.items_used * (width / room) ** 2), result.items_used + 1)
    return f"About {needed:,} items would settle it if the difference holds; the task has {result.items:,}."
