"""The candidate against one baseline, an item at a time."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dropgate.findings import Verdict
from dropgate.gate.estimate import Estimate, Sums
from dropgate.gate.limit import Limit
from dropgate.gate.order import LEAST_ITEMS
from dropgate.gate.overall import Overall
from dropgate.gate.paired import Differences, interval, p_value_of_drop
from dropgate.gate.pooled import Pooled, allowed_margins, pool
from dropgate.gate.standard import Standard, in_points, limits_for
from dropgate.gate.task import (
    EPSILON,
    Cause,
    Rule,
    Score,
    Strictness,
    TaskResult,
    describe_task,
    differences,
    estimate_of,
    judge_task,
    limit_figures,
    with_benefit_of_doubt,
)

FIRST_LOOK = 8
"""The items of a task before it can fail."""


class Pairs:
    """One task's items, as both sides scored them."""

    def __init__(self, rule: Rule, limit: Limit, strictness: Strictness, known: Sequence[float]) -> None:
        self.rule, self.limit, self._strictness = rule, limit, strictness
        self.ours: list[Score] = []
        self.theirs: list[Score] = []
        self.plain, self.at_best = Sums(rule.items, known), Sums(rule.items, known)
        """A pass rests on the first, and a fail on the second, where unparsed replies have the benefit of the doubt."""
        self.whole: TaskResult | None = None
        self._unparsed_gap = 0.0

    def see(self, ours: Score, theirs: Score) -> None:
        rule = self.rule
        self.ours.append(ours)
        self.theirs.append(theirs)
        self._unparsed_gap += ours.unparsed - theirs.unparsed
        if rule.stops_early:
            self.plain.add(rule.sign * (theirs.value - ours.value), theirs.value)
            self.at_best.add(rule.sign * (theirs.value - with_benefit_of_doubt(rule, ours, theirs).value), theirs.value)
        if len(self.ours) == rule.items:
            self.whole = judge_task(rule, self.ours, self.theirs, self._strictness, self.limit)
            if not rule.stops_early:
                self.plain, self.at_best = (
                    Sums.of((-self.differences(at_best=each)).tolist(), rule.items) for each in (False, True)
                )

    def differences(self, *, at_best: bool = False) -> Differences:
        pairs = zip(self.ours, self.theirs, strict=True)
        ours = [with_benefit_of_doubt(self.rule, *pair) for pair in pairs] if at_best else self.ours
        return differences(self.rule, ours, self.theirs)

    @property
    def has_enough(self) -> bool:
        """To have a part in an estimate."""
        return self.plain.read >= min(LEAST_ITEMS, self.rule.items)

    def progress_to_fail(self) -> float:
        if self.whole or self.at_best.read < FIRST_LOOK:
            return 0
        return self.limit.progress_to_fail(self.at_best.estimate())

    def shortfall(self, margin_share: float) -> float:
        if self.whole:
            return 0 if self.whole.verdict is Verdict.PASS else math.inf
        if not self.has_enough or 100 * abs(self._unparsed_gap) > (self.rule.margin + EPSILON) * len(self.ours):
            return math.inf
        return self.limit.shortfall(self.plain.estimate(), margin_share)

    def result(self) -> TaskResult:
        """Of part of the task, it has no verdict."""
        if self.whole:
            return self.whole
        result, rule = describe_task(self.rule, self.ours, self.theirs), self.rule
        estimate = self.plain.estimate() if rule.stops_early else estimate_of(self.differences())
        result = result.model_copy(update=limit_figures(rule, self._strictness, self.limit, estimate))
        if rule.stops_early:
            result = result.model_copy(update={"interval": _around(result.difference or 0, self.limit, estimate)})
        return result


class Contest:
    def __init__(
        self,
        rules: Sequence[Rule],
        theirs: Mapping[str, Sequence[Score]],
        known: Mapping[str, Sequence[float]],
        standard: Standard,
        tolerance_points: float | None,
        template: Limit,
    ) -> None:
        """`rules` are of the tasks that this baseline takes."""
        limits, self._limit = limits_for(rules, standard, tolerance_points, template)
        self.theirs = {rule.name: list(theirs[rule.name]) for rule in rules}
        self.tasks = {r.name: Pairs(r, limits[r.name], standard.strictness, known.get(r.name, ())) for r in rules}
        self._blocking = [pairs for pairs in self.tasks.values() if pairs.rule.blocking]
        self._summed = [self.tasks[rule.name] for rule in in_points(rules)] if self._limit else []
        self._is_one_task = any(pairs.limit is self._limit for pairs in self._summed)
        self.margin_share = 1 if self._limit else allowed_margins(len(self._blocking))
        """With no tolerance, an early pass must also rule out that small losses add up."""
        self.lacks_from: int | None = None
        """The first place in the order that this baseline has not answered, once the candidate has come to it."""
        self.is_over = False
        """The candidate has passed against it."""

    def progress_to_fail(self) -> dict[str | None, float]:
        """By task, and under None for the suite."""
        found: dict[str | None, float] = {pairs.rule.name: pairs.progress_to_fail() for pairs in self._blocking}
        if self._limit and self._is_partly_read and not self._is_one_task:
            found[None] = self._limit.progress_to_fail(Estimate.over([p.at_best.estimate() for p in self._summed]))
        return found

    def shortfall(self) -> float:
        """How far it is from a pass, in limits."""
        if (of_suite := self._suite_shortfall()) > 0:
            return of_suite
        if not self._limit and sum(map(self._margins_lost, self._blocking)) > EPSILON:
            return math.inf
        return max((pairs.shortfall(self.margin_share) for pairs in self._blocking), default=0)

    def overall(self, *, is_failed: bool, may_pass: bool) -> Overall | None:
        """`is_failed`: the run was stopped by the suite's drop."""
        if not (self._limit and all(pairs.plain.read for pairs in self._summed)):
            return None
        estimate, paired = self._estimate(), np.concatenate([pairs.differences() for pairs in self._summed])
        if all(pairs.whole for pairs in self._summed):
            low, high = interval(paired)
            low = -self._limit.bound_of_whole(estimate) if self._limit.looks else low
            bounds, cause = (100 * low, 100 * high), self._cause_at_the_end(self._limit)
            passes = not cause
        else:
            bounds, cause = _around(-100 * estimate.drop, self._limit, estimate), "regression" if is_failed else ""
            passes = may_pass and self._suite_shortfall() <= 0
        return Overall(
            verdict=Verdict.FAIL if cause == "regression" else Verdict.PASS if passes else Verdict.INCONCLUSIVE,
            cause=cause,
            tolerance=round(100 * self._limit.size(estimate), 6),
            difference=0.0 - 100 * estimate.drop,
            interval=bounds,
            tasks=len(self._summed),
            items=estimate.items,
            items_used=sum(pairs.plain.read for pairs in self._summed),
            flips=estimate.spread,
            p_drop=p_value_of_drop(paired),
            is_one_task=self._is_one_task,
        )

    def pooled(self) -> Pooled | None:
        """Of a suite with no tolerance that was answered whole."""
        if self._limit or not all(pairs.whole for pairs in self._blocking):
            return None
        return pool([(pairs.rule, pairs.differences()) for pairs in self._blocking])

    @property
    def _is_partly_read(self) -> bool:
        return all(pairs.has_enough for pairs in self._summed) and not all(pairs.whole for pairs in self._summed)

    def _estimate(self) -> Estimate:
        return Estimate.over([pairs.plain.estimate() for pairs in self._summed])

    def _suite_shortfall(self) -> float:
        if self._limit is None:
            return 0
        if self._is_partly_read:
            return self._limit.shortfall(self._estimate())
        is_whole = all(pairs.whole for pairs in self._summed)
        return 0 if is_whole and self._limit.is_cleared_by_whole(self._estimate()) else math.inf

    def _margins_lost(self, pairs: Pairs) -> float:
        """Beyond its share. One that is not whole must show that it is within that."""
        return -(pairs.whole.difference or 0) / pairs.rule.margin - self.margin_share if pairs.whole else 0

    def _cause_at_the_end(self, limit: Limit) -> Cause:
        if limit.is_cleared_by_whole(self._estimate()):
            return ""
        at_best = np.concatenate([pairs.differences(at_best=True) for pairs in self._summed])
        is_cut = any(pairs.whole and pairs.whole.cause == "cut-while-reasoning" for pairs in self._summed)
        is_shown = p_value_of_drop(at_best) < limit.fail_level and not limit.is_cleared_by_whole(estimate_of(at_best))
        return "regression" if is_shown and not is_cut else "uncertain"


def _around(difference: float, limit: Limit, estimate: Estimate) -> tuple[float, float]:
    least, most = limit.bounds(estimate)
    return min(-100 * most, difference), max(-100 * least, difference)
