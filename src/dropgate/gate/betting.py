"""An anytime-valid test on the mean of a finite list that is read in random order."""

import math

STAKES = (0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.9)
"""Shares of the largest bet that cannot go bankrupt. Small ones suit slight effects, large ones gross faults."""
EPSILON = 1e-9


class Bet:
    """Bets that the list's mean is above `mean`; no value is below `lowest`.

    If it is not, the wealth is a supermartingale, and by Ville's inequality it ever reaches 1 / alpha with probability
    at most alpha. This is the construction for sampling without replacement of Waudby-Smith and Ramdas, "Estimating
    means of bounded random variables by betting" (2024), with a fixed mixture of stakes for their adaptive ones.
    """

    def __init__(self, *, mean: float, lowest: float, items: int, alpha: float) -> None:
        self._allowance = (mean - lowest) * items
        self._lowest = lowest
        self._left = items
        self._goal = len(STAKES) / alpha
        self._wealth = [1.0] * len(STAKES)
        self.won = False

    def see(self, value: float) -> None:
        if self.won:
            return
        excess = value - self._lowest
        expected = self._allowance / self._left  # The most that the unread values can average, if the bet is wrong.
        self._allowance -= excess
        self._left -= 1
        if expected > EPSILON:
            gain = excess / expected - 1
            self._wealth = [wealth * (1 + stake * gain) for wealth, stake in zip(self._wealth, STAKES, strict=True)]
        self.won = self._allowance < -EPSILON * (1 + self._left) or math.fsum(self._wealth) >= self._goal
