"""The drop from a baseline, estimated from the items read so far. Drops here are shares of 1, and above 0 is worse."""

from collections.abc import Iterable, Sequence
from math import comb
from typing import NamedTuple, Self

from dropgate.gate.paired import variance_at

ADJUSTS_FROM, RARER_MARKS = 50, 10
"""With fewer items, or fewer of the baseline's rarer mark, the slope and the spread around it are too uncertain."""


class Estimate(NamedTuple):
    """Of the true drop: that on all items of the kind, of which the suite's own are a sample."""

    drop: float
    variance: float
    items: int
    """In the whole."""
    worth_items: float
    """The size of a plain sample that is as good as what was read."""
    spread: float
    """The variance of one item's drop. For right-or-wrong items and equal models, it is the share that flip."""
    lost: float
    gained: float
    """Shares of the items, where one that moved part of the way counts by its square."""
    graded: float = 0
    """The part of the drop that those shares leave out. It is 0 for right-or-wrong items."""
    skew: float = 0
    """The third cumulant that is left after an adjustment for the baseline's marks."""

    @classmethod
    def over(cls, parts: Sequence["Estimate"]) -> Self:
        """Each task counts by its size, however much of it was read."""
        items = sum(part.items for part in parts)
        drop, spread, lost, gained, graded = (
            sum(getattr(part, name) * part.items for part in parts) / items
            for name in ("drop", "spread", "lost", "gained", "graded")
        )
        variance = sum(part.variance * part.items**2 for part in parts) / items**2
        worth_items = items**2 / sum(part.items**2 / part.worth_items for part in parts)
        skew = sum(part.skew * part.items**3 for part in parts) / items**3
        return cls(drop, variance, items, worth_items, spread, lost, gained, graded, skew)

    def variance_if(self, drop: float) -> float:
        """If that were the true drop. A sample with few flips is not taken for certainty: a drop means some.
        A skewed estimate's variance moves with its mean, at the rate of its third cumulant over its second."""
        tilted = self.skew / self.variance * (drop - self.drop) if self.variance else 0
        return self.variance + max(self._unseen_spread(drop) / self.worth_items, tilted)

    def variance_of_whole(self, drop: float) -> float:
        """The part of that which would remain with every item read."""
        return (self.spread + self._unseen_spread(drop)) / self.items

    def _unseen_spread(self, drop: float) -> float:
        """Small gains on most items may hide a rare total loss, which would have to make up for them too."""
        return max(0, *(variance_at(self.lost, self.gained, each) - self.spread for each in {drop, drop - self.graded}))


class Sums:
    """One task's running totals."""

    def __init__(self, items: int, known: Sequence[float] = ()) -> None:
        """`known` are the baseline's scores on the first items of the order, which may reach far beyond those read."""
        self.items, self.read = items, 0
        self._known, self._known_mean = len(known), sum(known) / max(len(known), 1)
        self._drops = self._lost = self._gained = self._theirs = self._their_squares = self._products = 0.0
        self._cubes = [0.0] * 4
        """Of drop ** (3 - power) * theirs ** power, by power."""

    @classmethod
    def of(cls, drops: Iterable[float], items: int) -> Self:
        sums = cls(items)
        for drop in drops:
            sums.add(drop)
        return sums

    def add(self, drop: float, theirs: float = 0) -> None:
        self.read += 1
        self._theirs += theirs
        self._their_squares += theirs * theirs
        self._cubes[3] += theirs**3
        if drop:
            for power in range(3):
                self._cubes[power] += drop ** (3 - power) * theirs**power
            self._drops += drop
            self._products += drop * theirs
            self._lost += drop * drop * (drop > 0)
            self._gained += drop * drop * (drop < 0)

    def estimate(self) -> Estimate:
        """A model can lose only what the baseline has right. So where the baseline did better on these items than on
        all that it has answered, some of the drop is chance, and is taken out: the regression estimator for double
        sampling (Cochran, Sampling Techniques, 1977, section 12.6)."""
        read = self.read
        drop, lost, gained, theirs = (total / read for total in (self._drops, self._lost, self._gained, self._theirs))
        spread, their_spread = max(lost + gained - drop**2, 0), self._their_squares / read - theirs**2
        variance, graded, skew = spread / read, round(drop - lost + gained, 12), 0.0
        if ADJUSTS_FROM <= read < self._known and their_spread * read >= RARER_MARKS:
            slope = (self._products / read - drop * theirs) / their_spread
            left, centre = max(spread - slope**2 * their_spread, 0), drop - slope * theirs
            cubed = sum(comb(3, power) * (-slope) ** power * total for power, total in enumerate(self._cubes)) / read
            skew = (cubed - 3 * centre * left - centre**3) * (1 / read**2 - 1 / self._known**2)
            left *= read / (read - 3)  # The slope is an estimate too.
            drop -= slope * (theirs - self._known_mean)
            variance = left * (1 / read - 1 / self._known) + spread / self._known
        return Estimate(drop, variance, self.items, read, spread, lost, gained, graded, skew)
