"""What the gate will say of a whole task, known early.

An outcome holds when all of its conditions do, so each condition gets a test at the outcome's full level and all must
be won (an intersection-union test). Two conditions involve the root of T, the sum of squared differences. The root
lies under its tangent, which makes each of them follow from a statement about a plain mean.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from dropgate.gate.paired import ALPHA, Z
from dropgate.gate.sequential import Hints, SequentialTest
from dropgate.gate.task import MOST_CUT_SHARE, Cause, Rule, Score, Strictness, allowed_bound, with_benefit_of_doubt

TANGENT_AT_FLIP_SHARE = 0.2
"""Any value is valid. The tangent is tightest when this share of the items flips."""
SURELY_SIGNIFICANT = math.sqrt(2 * math.log(1 / ALPHA))
"""By Hoeffding's inequality, a net loss of this many roots of T has a p-value under 5%."""

Measure = Callable[[Score, Score], float]
"""From an item's score and the baseline's, which is its own where there is none."""
Condition = tuple[Measure, float, float]
"""A measure, the mean that it must exceed, and its lowest value."""
Outlook = Sequence[tuple[float, float]]
"""For every item, the baseline's score and what the candidate's is expected to be."""


class _OfDrop:
    """A measure that is concave in the drop, and so is least at a score of 0 or 1."""

    def __init__(self, rule: Rule, of: Callable[[float], float]) -> None:
        self._sign, self._of = rule.sign, of

    def __call__(self, ours: Score, theirs: Score) -> float:
        return self._of(self._sign * (theirs.value - ours.value))

    def guess(self, theirs: float, expected: float) -> float:
        at_0, at_1 = self._ends(theirs)
        return at_0 + expected * (at_1 - at_0)

    def hints(self, outlook: Outlook) -> Hints:
        kinds = Counter(outlook)
        mean = math.fsum(self.guess(*kind) * items for kind, items in kinds.items()) / len(outlook)
        return Hints(mean, min(min(self._ends(kind[0])) - self.guess(*kind) for kind in kinds))

    def _ends(self, theirs: float) -> tuple[float, float]:
        return self._of(self._sign * theirs), self._of(self._sign * (theirs - 1))


def can_forecast(rule: Rule) -> bool:
    """Sequential tests need bounded values of equal weight. Likelihood is neither, so it is always run whole."""
    return rule.blocking and not rule.relative and not rule.weighted


def ways_to_fail(rule: Rule, *, paired: bool) -> list[Cause]:
    causes: dict[Cause, bool] = {"below-floor": rule.floor is not None, "regression": paired}
    return [cause for cause, possible in causes.items() if possible and can_forecast(rule)]


class Forecast:
    def __init__(
        self,
        rule: Rule,
        *,
        paired: bool,
        strictness: Strictness,
        may_cut: bool,
        fail_alpha: float,
        pass_alpha: float,
        fail_level: float = ALPHA,
        pass_margins: float = 1,
        outlook: Outlook = (),
    ) -> None:
        """The alphas are the chances of a wrong forecast, and `fail_level` is that of the gate's own test. A pass is
        forecast only with a drop of at most `pass_margins`."""
        self._rule = rule
        few_cut: list[Condition] = [(lambda score, _: -score.cut_thinking, -MOST_CUT_SHARE, -1)] * may_cut
        failing = {"below-floor": [_past_floor(rule, -rule.sign)], "regression": _regressed(rule, fail_level)}
        self._outcomes = {
            cause: _tests(rule, [*failing[cause], *few_cut], fail_alpha, outlook)
            for cause in ways_to_fail(rule, paired=paired)
        }
        if pass_alpha and can_forecast(rule):
            passing = [*_passing(rule, paired, strictness, pass_margins), *few_cut]
            self._outcomes[""] = _tests(rule, passing, pass_alpha, outlook)
        self._any_right = False
        self.known: Cause | None = None
        """Why it will fail; empty when it will pass; None while that is open."""

    @property
    def progress_to_fail(self) -> float:
        return max(
            (min(test.progress for _, test in tests) for cause, tests in self._outcomes.items() if cause), default=0
        )

    def see(self, score: Score, baseline: Score | None, expected: float = 0) -> None:
        """`expected` is this item's, as in the outlook."""
        theirs = baseline or score
        at_best = with_benefit_of_doubt(self._rule, score, theirs)
        self._any_right |= not self._rule.is_worst(score.value)
        for cause, tests in self._outcomes.items():
            for measure, test in tests:
                guess = measure.guess(theirs.value, expected) if isinstance(measure, _OfDrop) else 0
                test.see(measure(at_best if cause else score, theirs), guess)
            if self.known is None and (cause or self._any_right) and all(test.won for _, test in tests):
                self.known = cause


def _tests(
    rule: Rule, conditions: list[Condition], alpha: float, outlook: Outlook
) -> list[tuple[Measure, SequentialTest]]:
    def hints(measure: Measure) -> Hints | None:
        return measure.hints(outlook) if outlook and isinstance(measure, _OfDrop) else None

    return [
        (measure, SequentialTest(mean=mean, lowest=low, items=rule.items, alpha=alpha, hints=hints(measure)))
        for measure, mean, low in conditions
    ]


def _past_floor(rule: Rule, sign: int) -> Condition:
    return lambda score, _: sign * score.value, sign * (rule.floor or 0), min(sign, 0)


def _tangent(rule: Rule, roots: float) -> tuple[float, float]:
    """`roots` x root(T) <= items x offset + slope x T."""
    root = math.sqrt(TANGENT_AT_FLIP_SHARE * rule.items)
    return roots * root / 2 / rule.items, roots / (2 * root)


def _regressed(rule: Rule, level: float) -> list[Condition]:
    offset, slope = _tangent(rule, SURELY_SIGNIFICANT * math.sqrt(math.log(level, ALPHA)))
    return [
        (_OfDrop(rule, lambda drop: drop), rule.margin / 100, -1),
        (_OfDrop(rule, lambda drop: drop - slope * drop**2), offset, -1 - slope),
    ]


def _passing(rule: Rule, paired: bool, strictness: Strictness, margins: float) -> list[Condition]:
    conditions = [] if rule.floor is None else [_past_floor(rule, rule.sign)]
    if paired:
        # Either of the gate's bounds is at most (net loss + Z x root(T) + Z squared) / items.
        offset, slope = _tangent(rule, Z)
        room = allowed_bound(rule, strictness) / 100 - offset - Z**2 / rule.items
        conditions.append((_OfDrop(rule, lambda drop: -drop), -margins * rule.margin / 100, -1))
        conditions.append((_OfDrop(rule, lambda drop: -drop - slope * drop**2), -room, -1 - slope))
    if paired and rule.extracts:
        conditions.append((lambda ours, theirs: ours.unparsed - theirs.unparsed, -rule.margin / 100, -1))
        conditions.append((lambda ours, theirs: theirs.unparsed - ours.unparsed, -rule.margin / 100, -1))
    return conditions
