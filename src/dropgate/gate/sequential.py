"""An anytime-valid test on the mean of a finite list that is read in random order."""

import math
from collections.abc import Mapping
from typing import NamedTuple

STAKES = (0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.9)
"""Shares of the largest bet that cannot go bankrupt. Small ones suit slight effects, large ones gross faults."""
STAKES_BESIDE_HINTS = {0.04: 0.05, 0.15: 0.05, 0.5: 0.05, 0.85: 0.05}
"""Each with its part of the first wealth. These ignore the hints, for a model that they do not describe."""
STAKES_ON_HINTS = {0.15: 0.08, 0.36: 0.17, 0.62: 0.4, 0.9: 0.15}
"""Shares of the wealth itself, as far as that is safe."""
EPSILON = 1e-9


class Hints(NamedTuple):
    """Of a guess at each value, made before any is read. A bad guess costs items, and never a wrong stop."""

    mean: float
    lowest_miss: float
    """No value less its guess is below this."""


class _Wealth:
    def __init__(self, mean: float, lowest: float, items: int, stakes: Mapping[float, float]) -> None:
        self._allowance = (mean - lowest) * items
        self._lowest, self._left = lowest, items
        self._stakes, self.wealth = tuple(stakes), list(stakes.values())

    @property
    def overdrawn(self) -> bool:
        """The mean is past its mark, whatever the unread values are."""
        return self._allowance < -EPSILON * (1 + self._left)

    def see(self, value: float) -> None:
        excess = value - self._lowest
        expected = self._allowance / self._left  # The most that the unread values can average, if the bet is wrong.
        self._allowance -= excess
        self._left -= 1
        if expected > EPSILON:
            gain = excess / expected - 1
            self.wealth = [held * (1 + stake * gain) for held, stake in zip(self.wealth, self._stakes, strict=True)]


class SequentialTest:
    """Bets that the list's mean is above `mean`; no value is below `lowest`.

    If it is not, the wealth is a supermartingale, and by Ville's inequality it ever reaches 1 / alpha with probability
    at most alpha. This is the construction for sampling without replacement of Waudby-Smith and Ramdas, "Estimating
    means of bounded random variables by betting" (2024), with a fixed mixture of stakes for their adaptive ones.

    With `hints`, most of the wealth is bet on each value less its guess. The guesses' mean is known, so that is the
    same question, asked of a list that varies less.
    """

    def __init__(self, *, mean: float, lowest: float, items: int, alpha: float, hints: Hints | None = None) -> None:
        stakes = STAKES_BESIDE_HINTS if hints else dict.fromkeys(STAKES, 1 / len(STAKES))
        self._wealths = [_Wealth(mean, lowest, items, stakes)]
        if hints:
            worst_loss = mean - hints.mean - hints.lowest_miss
            stakes = {min(stake * worst_loss, max(STAKES)): part for stake, part in STAKES_ON_HINTS.items()}
            self._wealths.append(_Wealth(mean - hints.mean, hints.lowest_miss, items, stakes))
        self._goal = 1 / alpha
        self._wealth = 1.0
        self.won = False

    @property
    def progress(self) -> float:
        """1 once it is won. It grows about evenly with the values read, where the bet is right."""
        return 1.0 if self.won else math.log(max(self._wealth, 1), self._goal)

    def see(self, value: float, guess: float = 0) -> None:
        if self.won:
            return
        for purse, seen in zip(self._wealths, (value, value - guess), strict=False):
            purse.see(seen)
        self._wealth = math.fsum(held for purse in self._wealths for held in purse.wealth)
        self.won = self._wealth >= self._goal or any(purse.overdrawn for purse in self._wealths)
