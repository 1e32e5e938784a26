"""What the gate will say of a whole task, known early.

An outcome holds when all of its conditions do, so each condition gets a bet at the outcome's full level and all must
be won (an intersection-union test). Two conditions involve the root of T, the sum of squared differences. The root
lies under its tangent, which makes each of them follow from a statement about a plain mean.
"""

import math
from collections.abc import Callable

from dropgate.gate.betting import Bet
from dropgate.gate.paired import ALPHA, Z
from dropgate.gate.task import MOST_CUT_SHARE, Cause, Rule, Score, Strictness, allowed_bound

TANGENT_AT_FLIP_SHARE = 0.2
"""Any value is valid. The tangent is tightest when this share of the items flips."""
SURELY_SIGNIFICANT = math.sqrt(2 * math.log(1 / ALPHA))
"""By Hoeffding's inequality, a net loss of this many roots of T has a p-value under alpha."""

Measure = Callable[[Score, float], float]
"""From an item's score and its drop against the baseline."""
Condition = tuple[Measure, float, float]
"""A measure, the mean that it must exceed, and its lowest value."""


def can_forecast(rule: Rule) -> bool:
    """Bets need bounded values of equal weight. Likelihood is neither, so it is always run whole."""
    return rule.blocking and not rule.relative and not rule.weighted


def ways_to_fail(rule: Rule, *, paired: bool) -> list[Cause]:
    causes: dict[Cause, bool] = {"below-floor": rule.floor is not None, "regression": paired}
    return [cause for cause, possible in causes.items() if possible and can_forecast(rule)]


class Forecast:
    def __init__(
        self, rule: Rule, *, paired: bool, strictness: Strictness, may_cut: bool, fail_alpha: float, pass_alpha: float
    ) -> None:
        self._rule = rule
        few_cut: list[Condition] = [(lambda score, _: -score.cut_thinking, -MOST_CUT_SHARE, -1)] * may_cut
        failing = {"below-floor": _under_floor, "regression": _regressed}
        self._outcomes = {
            cause: _bets(rule, [*failing[cause](rule), *few_cut], fail_alpha)
            for cause in ways_to_fail(rule, paired=paired)
        }
        if pass_alpha and can_forecast(rule):
            self._outcomes[""] = _bets(rule, [*_passing(rule, paired, strictness), *few_cut], pass_alpha)
        self.known: Cause | None = None
        """Why it will fail; empty when it will pass; None while that is open."""

    def see(self, score: Score, baseline: Score | None) -> None:
        drop = 0.0 if baseline is None else self._rule.sign * (baseline.value - score.value)
        for cause, bets in self._outcomes.items():
            for measure, bet in bets:
                bet.see(measure(score, drop))
            if self.known is None and all(bet.won for _, bet in bets):
                self.known = cause


def _bets(rule: Rule, conditions: list[Condition], alpha: float) -> list[tuple[Measure, Bet]]:
    return [(measure, Bet(mean=mean, lowest=low, items=rule.items, alpha=alpha)) for measure, mean, low in conditions]


def _past_floor(rule: Rule, sign: int) -> Condition:
    return lambda score, _: sign * score.value, sign * (rule.floor or 0), min(sign, 0)


def _tangent(rule: Rule, roots: float) -> tuple[float, float]:
    """`roots` x root(T) <= items x offset + slope x T."""
    root = math.sqrt(TANGENT_AT_FLIP_SHARE * rule.items)
    return roots * root / 2 / rule.items, roots / (2 * root)


def _under_floor(rule: Rule) -> list[Condition]:
    return [_past_floor(rule, -rule.sign)]


def _regressed(rule: Rule) -> list[Condition]:
    offset, slope = _tangent(rule, SURELY_SIGNIFICANT)
    return [(lambda _, drop: drop, rule.margin / 100, -1), (lambda _, drop: drop - slope * drop**2, offset, -1 - slope)]


def _passing(rule: Rule, paired: bool, strictness: Strictness) -> list[Condition]:
    conditions = [] if rule.floor is None else [_past_floor(rule, rule.sign)]
    if paired:
        # Either of the gate's bounds is at most (net loss + Z x root(T) + Z squared) / items.
        offset, slope = _tangent(rule, Z)
        room = allowed_bound(rule, strictness) / 100 - offset - Z**2 / rule.items
        conditions.append((lambda _, drop: -drop, -rule.margin / 100, -1))
        conditions.append((lambda _, drop: -drop - slope * drop**2, -room, -1 - slope))
    return conditions
