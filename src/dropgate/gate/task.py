"""The gate on one task."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import computed_field, model_validator

from dropgate.findings import Verdict
from dropgate.gate.estimate import Estimate, Sums
from dropgate.gate.limit import Limit
from dropgate.gate.paired import ALPHA, Differences, Z, interval, p_value_of_drop
from dropgate.runtime.values import Frozen

Strictness = Literal["default", "strict", "better"]
Cause = Literal["", "below-floor", "regression", "uncertain", "cut-while-reasoning", "unparsed", "nothing-right"]
MOST_CUT_SHARE = 0.05
DEFAULT_MARGIN_PERCENT = 5.0
WIDEST_DEFAULT_POINTS = 10.0
TYPICAL_FLIPS = 0.16
EPSILON = 1e-9


class Rule(Frozen):
    name: str
    items: int
    margin: float
    """In points of a score between 0 and 1, or in percent of the baseline's score where `relative`."""
    margin_given: bool = True
    """If not, the tolerance and a limit sized to the task decide. The margin is then only the size of a change that is
    worth a remark: in unparsed replies, or from a model's own record."""
    relative: bool = False
    floor: float | None = None
    """The worst score allowed: a ceiling where lower is better."""
    higher_is_better: bool = True
    blocking: bool = True
    weighted: bool = False
    """Items count unequally, as by their bytes."""
    metric: str = ""
    filter: str = ""
    grader: str = ""
    """dropgate's own, with its version. Empty where lm-eval scores the task."""
    extracts: bool = False
    """An answer is looked for in each reply, and may not be found."""
    head_to_head: bool = False
    """The score is the share of wins against the baseline, whose own is a half."""

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def has_floor(self) -> bool:
        """One that a score can miss."""
        return self.floor is not None and not self.is_worst(self.floor)

    @property
    def stops_early(self) -> bool:
        """Sequential tests need bounded values of equal weight. Likelihood is neither, so it is always run whole."""
        return not self.relative and not self.weighted

    def is_worst(self, score: float) -> bool:
        return not self.relative and abs(score - (not self.higher_is_better)) <= EPSILON

    @property
    def identity(self) -> str:
        """Scores are comparable only under the same one."""
        return f"{self.name}/{self.metric}/{self.grader or self.filter}/{self.items}"

    @property
    def unit(self) -> str:
        return "%" if self.relative else " points"


class Score(NamedTuple):
    """One item's result. An item that is asked several times has the mean of its answers, so it counts once."""

    value: float
    weight: float = 1.0
    cut_thinking: float = 0.0
    """The share of its replies that ran out of tokens while still reasoning."""
    cut: int = 0
    empty: int = 0
    unparsed: float = 0.0
    """The share of its replies in which no answer was found."""
    in_doubt: float = 0.0
    """The part of that which might hold one: replies that are neither empty nor a loop."""


UNASKED = Score(math.nan)
"""In the place of an item that a baseline has not answered."""


class SliceResult(Frozen):
    name: str
    value: str
    items: int
    score: float
    baseline_score: float | None = None


class TaskResult(Rule):
    verdict: Verdict
    cause: Cause = ""
    score: float
    items_used: int
    score_interval: tuple[float, float] | None = None
    """Only of a score from part of the task."""
    baseline_score: float | None = None
    limit: float | None = None
    """The drop that a pass rules out, in the margin's unit."""
    difference: float | None = None
    """In the margin's unit; above zero when the candidate is better."""
    interval: tuple[float, float] | None = None
    p_drop: float | None = None
    p_gain: float | None = None
    lost: int = 0
    gained: int = 0
    cut: int = 0
    cut_thinking: int = 0
    empty: int = 0
    unparsed: int = 0
    baseline_unparsed: int | None = None
    fail_level: float = ALPHA
    """What `p_drop` must be under: this task's share of the suite's 5%."""
    detectable_drop: float | None = None
    """The smallest true drop that it would have caught 19 times in 20, in the margin's unit."""
    slices: tuple[SliceResult, ...] = ()

    @property
    def is_partial(self) -> bool:
        return self.items_used < self.items

    @property
    def has_certain_loss(self) -> bool:
        """However small. A p-value does not allow for an early stop, and the interval does."""
        if self.is_partial and not (self.interval and self.interval[1] < 0):
            return False
        return self.p_drop is not None and self.p_drop < self.fail_level

    @computed_field  # type: ignore[prop-decorator]
    @property
    def difference_points(self) -> float | None:
        return None if self.baseline_score is None else 100 * self.sign * (self.score - self.baseline_score)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def recovery_percent(self) -> float | None:
        if self.baseline_score is None:
            return None
        kept, whole = (self.score, self.baseline_score)[:: self.sign]
        return 100 * kept / whole if whole else None

    @model_validator(mode="before")
    @classmethod
    def _drop_derived(cls, data: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in data.items() if key not in cls.model_computed_fields}


def sized_margin_points(items: int) -> float:
    """Of a task that was given none."""
    return min(chance_points(items), WIDEST_DEFAULT_POINTS)


def chance_points(items: int) -> float:
    """1.8 standard errors when 16% of items flip: 2 points for 1,319 items and 6 for 150."""
    return max(1.0, round(2 * 73 / math.sqrt(items)) / 2)


def mean_score(scores: Sequence[Score]) -> float:
    return math.fsum(score.value * score.weight for score in scores) / math.fsum(score.weight for score in scores)


def differences(rule: Rule, candidate: Sequence[Score], baseline: Sequence[Score]) -> Differences:
    """Scaled so that their plain mean is the difference between the two weighted scores."""
    weights = np.array([score.weight for score in candidate])
    raw = np.array([ours.value - theirs.value for ours, theirs in zip(candidate, baseline, strict=True)], dtype=float)
    scale = (abs(mean_score(baseline)) or 1.0) if rule.relative else 1.0
    return np.asarray(rule.sign * raw * weights / weights.mean() / scale, dtype=np.float64)


def estimate_of(paired: Differences) -> Estimate:
    return Sums.of((-paired).tolist(), len(paired)).estimate()


def judge_task(
    rule: Rule,
    candidate: Sequence[Score],
    baseline: Sequence[Score] | None,
    strictness: Strictness = "default",
    limit: Limit | None = None,
) -> TaskResult:
    """What the gate says of these items, taken as the whole task. Only a task with a margin can do without `limit`."""
    result = _judged(rule, candidate, baseline, strictness, limit)
    if baseline is None or result.cause == "cut-while-reasoning":
        return result
    gap = math.fsum(ours.unparsed - theirs.unparsed for ours, theirs in zip(candidate, baseline, strict=True))
    gap_points = 100 * gap / len(candidate)
    could_tip = -(result.difference or 0) - gap_points <= rule.margin + EPSILON if rule.margin_given else gap > 0
    if abs(gap_points) <= rule.margin + EPSILON and not (could_tip and result.cause == "regression"):
        return result
    # A verdict stands if it would also stand with the benefit of the doubt given to the side that it goes against.
    at_best = [with_benefit_of_doubt(rule, *pair) for pair in zip(candidate, baseline, strict=True)]
    if result.verdict is _judged(rule, at_best, baseline, strictness, limit).verdict is Verdict.FAIL:
        return result
    if gap_points < 0 and result.verdict is Verdict.PASS:
        at_best = [with_benefit_of_doubt(rule, *pair) for pair in zip(baseline, candidate, strict=True)]
        if _judged(rule, candidate, at_best, strictness, limit).verdict is Verdict.PASS:
            return result
    return result.model_copy(update={"verdict": Verdict.INCONCLUSIVE, "cause": "unparsed"})


def with_benefit_of_doubt(rule: Rule, ours: Score, theirs: Score) -> Score:
    """As if it were right wherever its answer was not found and the baseline's was."""
    if ours.in_doubt <= theirs.unparsed or rule.relative:
        return ours
    return ours._replace(value=min(max(ours.value + rule.sign * (ours.in_doubt - theirs.unparsed), 0), 1))


def detectable_drop(rule: Rule, strictness: Strictness, variance: float = TYPICAL_FLIPS, limit: float = 0) -> float:
    """The smallest true drop that is both kept from passing and told from chance, 19 times in 20. `variance` is that
    of the items' differences, which the drop itself raises when few of them flip. `limit` is that of a task with no
    margin, in points."""
    drop = 0.0
    for _ in range(8):
        own = 0 if rule.relative else min(drop / 100, 0.5) * (1 - min(drop / 100, 0.5))
        width = 100 * Z * math.sqrt((max(variance, own) + Z**2 / rule.items) / rule.items)
        drop = max(limit or min(rule.margin + width, allowed_bound(rule, strictness)), 2 * width)
    return drop if rule.relative else min(drop, 100)


def allowed_bound(rule: Rule, strictness: Strictness) -> float:
    return rule.margin * (1 if strictness == "strict" else 2)


def describe_task(rule: Rule, candidate: Sequence[Score], baseline: Sequence[Score] | None) -> TaskResult:
    """The figures of these items, with no verdict yet."""
    result = TaskResult(
        **rule.model_dump(),
        verdict=Verdict.INCONCLUSIVE,
        score=mean_score(candidate),
        items_used=len(candidate),
        cut=sum(score.cut for score in candidate),
        cut_thinking=sum(score.cut_thinking > 0 for score in candidate),
        empty=sum(score.empty for score in candidate),
        unparsed=sum(score.unparsed > 0 for score in candidate),
    )
    if baseline is None:
        return result
    paired = differences(rule, candidate, baseline)
    low, high = interval(paired)
    comparison = {
        "baseline_score": mean_score(baseline),
        "baseline_unparsed": sum(score.unparsed > 0 for score in baseline),
        "difference": 100 * float(paired.mean()) + 0.0,
        "interval": (100 * low, 100 * high),
        "p_drop": p_value_of_drop(paired),
        "p_gain": p_value_of_drop(-paired),
        "lost": int((paired < 0).sum()),
        "gained": int((paired > 0).sum()),
    }
    return result.model_copy(update=comparison)


def limit_figures(rule: Rule, strictness: Strictness, limit: Limit | None, estimate: Estimate) -> dict[str, float]:
    own = 0 if limit is None or rule.margin_given else 100 * limit.size(estimate)
    size, detectable = own or allowed_bound(rule, strictness), detectable_drop(rule, strictness, estimate.spread, own)
    return {"limit": size, "detectable_drop": detectable, "fail_level": limit.fail_level if limit else ALPHA}


def _judged(
    rule: Rule,
    candidate: Sequence[Score],
    baseline: Sequence[Score] | None,
    strictness: Strictness,
    limit: Limit | None,
) -> TaskResult:
    result, allowed, cleared = describe_task(rule, candidate, baseline), True, True
    if baseline is not None and (bounds := result.interval):
        estimate = estimate_of(differences(rule, candidate, baseline))
        result = result.model_copy(update=limit_figures(rule, strictness, limit, estimate))
        if limit is None or rule.margin_given:
            allowed = 100 * estimate.drop <= rule.margin + EPSILON
            cleared = allowed and -bounds[0] <= allowed_bound(rule, strictness) + EPSILON
        else:
            allowed = cleared = limit.is_cleared_by_whole(estimate)
            if limit.looks:
                result = result.model_copy(update={"interval": (-100 * limit.bound_of_whole(estimate), bounds[1])})
    cut_share = sum(score.cut_thinking for score in candidate) / len(candidate)
    verdict, cause = _decide(result, cut_share, allowed=allowed, cleared=cleared)
    return result.model_copy(update={"verdict": verdict, "cause": cause})


def _decide(result: TaskResult, cut_share: float, *, allowed: bool, cleared: bool) -> tuple[Verdict, Cause]:
    if cut_share > MOST_CUT_SHARE + EPSILON:
        return Verdict.INCONCLUSIVE, "cut-while-reasoning"
    if result.floor is not None and result.sign * (result.score - result.floor) < -EPSILON:
        return Verdict.FAIL, "below-floor"
    if not allowed and result.p_drop is not None and result.p_drop < result.fail_level:
        return Verdict.FAIL, "regression"
    if result.is_worst(result.score):  # Not a fail: the items or their marking may be at fault.
        return Verdict.INCONCLUSIVE, "nothing-right"
    return (Verdict.PASS, "") if cleared else (Verdict.INCONCLUSIVE, "uncertain")
