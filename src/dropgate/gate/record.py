"""Whether a model that was judged before still scores as it did."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dropgate.gate.paired import p_value_of_drop
from dropgate.gate.task import EPSILON, Rule, Score, chance_points, differences, mean_score

Agreement = Literal["agrees", "contradicts", "unclear"]
NO_ACCIDENT = 0.001
"""Far below the gate's level, since every task of every run is tested, and a false alarm holds a good model."""
NO_ACCIDENT_Z, SUSPECT_Z = 3.5, 2.3


class Recorded(NamedTuple):
    score: float
    items: int | None = None
    """How many it is from, if that was only part of the task."""


def sampling_points(rule: Rule, *samples: Recorded) -> float:
    """How far apart scores can lie because each is from only part of the task: three standard errors."""
    parts = [(score, items) for score, items in samples if items and items < rule.items]
    return 300 * math.sqrt(sum(max(abs(s * (1 - s)), 1 / n) * (1 / n - 1 / rule.items) for s, n in parts))


def against_other_items(rule: Rule, then: Sequence[Score], now: Sequence[Score]) -> Agreement:
    """For items that it had not been asked then. Both are random samples of the task."""
    if not (then and now) or rule.relative:
        return "agrees"
    mean = mean_score([*then, *now])
    chance = 100 * math.sqrt(mean * (1 - mean) * (1 / len(then) + 1 / len(now)))
    excess = drop_between(rule, mean_score(then), mean_score(now)) - rule.margin
    return "contradicts" if excess > NO_ACCIDENT_Z * chance else "unclear" if excess > SUSPECT_Z * chance else "agrees"


def drop_between(rule: Rule, then: float, now: float) -> float:
    """In the margin's unit."""
    return 100 * rule.sign * (then - now) / ((abs(then) or 1) if rule.relative else 1)


def against_score(rule: Rule, then: float, now: float, items: int, p_drop: float = 1) -> Agreement:
    """A margin that was set too narrow for so few items is no measure of chance."""
    drop = drop_between(rule, then, now)
    if drop <= rule.margin + EPSILON:
        return "agrees"
    plain = drop > 2 * max(rule.margin, chance_points(items))
    return "contradicts" if plain or p_drop < NO_ACCIDENT else "unclear"


def against_items(rule: Rule, then: Sequence[Score], now: Sequence[Score]) -> Agreement:
    p_drop = p_value_of_drop(differences(rule, now, then))
    return against_score(rule, mean_score(then), mean_score(now), len(now), p_drop)
