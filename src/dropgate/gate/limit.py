"""The sequential non-inferiority test: is the drop, on one task or over the suite, shown to be under its limit?

A pass is a statement about the true drop. Its early looks and its last one share the 5%. An early fail is a forecast
that the whole would fail, which needs only the uncertainty of the items that are unread.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import scipy

from dropgate.gate.boundary import NORMAL, Boundary
from dropgate.gate.estimate import Estimate
from dropgate.gate.paired import ALPHA, Z
from dropgate.gate.power import HALF_AN_ITEM, provable

SUITE_LINES = {0.35: 0.001, 1: 0.042, 3: 0.002, 12: 0.0005}
"""In multiples of the limit. Nearly all is spent on the gap that an equal model has, which is the limit itself."""
TASK_LINES = {0.35: 0.001, 1: 0.007, 3: 0.002, 9: 0.0005}
"""A task is soon read whole, so most of its level is kept for that."""
FAIL_LINES = {0.008: 0.04, 0.025: 0.13, 0.09: 0.7, 0.3: 0.1, 0.7: 0.03}
"""By the size of the drop, in shares of the level for wrong stops."""
LEVEL = 0.049
"""A little under 5%, for what the normal approximation may cost."""
MOST_FLIPS = 0.32
"""A limit that is sized to a task grows with its flips, but no further than those of real equal models."""


@dataclass(frozen=True)
class Limit:
    least: float
    luck: float | None = None
    """With this, the limit widens until an equal model clears it when it scores so many standard errors lower."""
    share: float = 1
    """Of the limit that results, under a strict policy."""
    margin: float | None = None
    """A user's: the most that the score on the task's own items may fall."""
    of_suite: bool = False
    looks: bool = False
    """A pass is looked for before the end."""
    fail_level: float = ALPHA
    stop_level: float = ALPHA
    """The chance of a wrong forecast of a fail."""

    def size(self, estimate: Estimate) -> float:
        if self.luck is None:
            return self.least * self.share
        z = Z + (0.7 if self.of_suite else 0.1) * self.looks  # At least what the looks will have cost.
        return self.share * max(self.least, provable(min(estimate.spread, MOST_FLIPS), estimate.items, self.luck, z))

    def is_cleared_by_whole(self, estimate: Estimate) -> bool:
        return estimate.drop <= self._most_that_passes(estimate, self.size(estimate))

    def shortfall(self, estimate: Estimate, margin_share: float = 1) -> float:
        """How far part of the items is from a pass, in limits. It is cleared at 0."""
        size = self.size(estimate)
        bounds = [estimate.drop + self._to_pass(size).width(estimate.variance_if(size)) - size]
        if self.margin is not None:
            most = self.margin * margin_share
            bounds.append(estimate.drop + self._to_pass(size).width(_unread_variance(estimate, most)) - most)
        return max(bounds) / size

    def progress_to_fail(self, estimate: Estimate) -> float:
        """1 once the whole is forecast to have a drop that is significant, and too large to pass."""
        significant = -NORMAL.inv_cdf(self.fail_level) * math.sqrt(estimate.variance_of_whole(0))
        if estimate.drop <= significant:
            return 0
        passing = self._most_that_passes(estimate, self.size(estimate)) if self.margin is None else self.margin
        least = max(significant, passing)
        return self._to_fail.progress(estimate.drop - least, _unread_variance(estimate, least))

    def bounds(self, estimate: Estimate) -> tuple[float, float]:
        """The least and the most that the true drop is. Each holds with 95% confidence wherever the reading stopped."""
        size, drop = self.size(estimate), estimate.drop
        to_pass, to_fail = self._to_pass(size), Boundary(FAIL_LINES, level=ALPHA)
        least = -_reach(-drop, lambda gain: to_fail.width(estimate.variance_if(-gain)), 1)
        return least, _reach(drop, lambda most: to_pass.width(estimate.variance_if(most)), size)

    def bound_of_whole(self, estimate: Estimate) -> float:
        """The most that the true drop is, allowing for the earlier looks."""
        z, half = self._last_z(estimate, size := self.size(estimate)), HALF_AN_ITEM / estimate.items
        return _reach(estimate.drop, lambda most: half + z * math.sqrt(estimate.variance_of_whole(most)), size)

    def _most_that_passes(self, estimate: Estimate, size: float) -> float:
        chance = self._last_z(estimate, size) * math.sqrt(estimate.variance_of_whole(size))
        return size - HALF_AN_ITEM / estimate.items - chance

    def _last_z(self, estimate: Estimate, size: float) -> float:
        if not self.looks:
            return -NORMAL.inv_cdf(LEVEL)
        return self._to_pass(size).last_z(estimate.variance_of_whole(size), LEVEL)

    def _to_pass(self, size: float) -> Boundary:
        return Boundary(SUITE_LINES if self.of_suite else TASK_LINES, scale=size)

    @cached_property
    def _to_fail(self) -> Boundary:
        return Boundary(FAIL_LINES, level=self.stop_level)


def _unread_variance(estimate: Estimate, drop: float) -> float:
    return max(estimate.variance_if(drop) - estimate.variance_of_whole(drop), 0)


def _reach(start: float, width: Callable[[float], float], likely_end: float) -> float:
    """The first value above `start` that is its own width away from it, or 1."""

    def excess(value: float) -> float:
        return value - start - width(value)

    end = next((end for end in (likely_end, 1) if excess(end) >= 0), None)
    return 1.0 if end is None else float(scipy.optimize.brentq(excess, start, end))
