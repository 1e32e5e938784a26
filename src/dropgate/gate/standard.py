"""What a pass must show: the tolerance over the suite, each task's own limit, and their shares of the error levels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dropgate.gate.boundary import NORMAL
from dropgate.gate.estimate import Estimate
from dropgate.gate.limit import Limit
from dropgate.gate.paired import ALPHA, Z
from dropgate.gate.power import USUAL_FLIPS, provable
from dropgate.gate.task import Rule, Strictness, allowed_bound

DEFAULT_TOLERANCE_POINTS = 1.5
TASK_TOLERANCES = 2
"""A task's own limit is at least so many times the tolerance."""
HELD_BY_TASKS = 0.035
"""How often an equal model may miss some task's limit. The limits are as tight as that allows."""
FAILS_AT_THE_END = 0.04
"""Of the 5%, for a run that may stop early. The rest is for an equal model's wrong stops, which are far rarer than
their level, since that is for a model on the edge of failing."""
SAME_WEIGHTS_LUCK = 2.5


@dataclass(frozen=True)
class Standard:
    strictness: Strictness = "default"
    drop_points: float | None = None
    """The tolerance, if the user stated one."""
    same_weights: bool = False
    """In a rehearsal, drift is the finer test. The tolerance then widens to what the suite can prove."""

    def tolerance_points(self, rules: Sequence[Rule]) -> float | None:
        if self.drop_points is None and all(rule.margin_given for rule in rules if rule.blocking):
            return None
        return self.drop_points or DEFAULT_TOLERANCE_POINTS


def in_points(rules: Sequence[Rule]) -> list[Rule]:
    """Those that the tolerance is about. Likelihood has another unit, and only its own margin."""
    return [rule for rule in rules if rule.blocking and not rule.relative]


def limits_for(
    rules: Sequence[Rule], standard: Standard, points: float | None, template: Limit
) -> tuple[dict[str, Limit], Limit | None]:
    """Against one baseline: each task's, and the suite's. A suite of one task with no margin has one limit for both.

    `template` has the levels for this baseline. Any one test fails the run, so they share those (Bonferroni), with half
    for the suite's. A pass needs them all, so each has the whole 5% for that (an intersection-union test)."""
    summed, tolerance = in_points(rules) if points else [], (points or DEFAULT_TOLERANCE_POINTS) / 100
    sole = summed[0] if len(summed) == 1 and not summed[0].margin_given else None
    others = sum(rule.blocking and rule is not sole for rule in rules)
    if summed and template.stop_level:
        template = replace(template, fail_level=template.fail_level * FAILS_AT_THE_END / ALPHA)

    def sharing(share: float) -> Limit:
        return replace(template, fail_level=template.fail_level * share, stop_level=template.stop_level * share)

    luck = SAME_WEIGHTS_LUCK if standard.same_weights else None
    suite = replace(sharing(0.5 if others else 1), least=tolerance, luck=luck, of_suite=True) if summed else None
    each, least = sharing((0.5 if summed else 1) / max(others, 1)), TASK_TOLERANCES * tolerance
    # A task that is large enough for the least limit needs no share. The others have one by their size.
    small = sum(rule.items for rule in summed if not rule.margin_given and provable(USUAL_FLIPS, rule.items) > least)

    def limit_of(rule: Rule) -> Limit:
        if suite and rule is sole:
            return suite
        if rule.margin_given:
            return replace(each, least=allowed_bound(rule, standard.strictness) / 100, margin=rule.margin / 100)
        share = min(rule.items / small, 1) if small else 1
        luck = -NORMAL.inv_cdf(HELD_BY_TASKS * share) if rule.blocking else Z
        return replace(each, least=least, luck=luck, share=0.5 if standard.strictness == "strict" else 1)

    return {rule.name: limit_of(rule) for rule in rules}, suite


def planned_limits(rules: Sequence[Rule], standard: Standard, flips: float) -> dict[str, float]:
    """In points, of the tasks that have no margin, if that share of the items flips."""
    limits, _ = limits_for(rules, standard, standard.tolerance_points(rules), Limit(0, looks=True))
    return {
        rule.name: 100 * limits[rule.name].size(Estimate(0, 0, rule.items, rule.items, flips, flips / 2, flips / 2))
        for rule in rules
        if not rule.margin_given
    }
