"""An anytime-valid test on the mean of a finite list that is read in random order."""

import math

STAKES = (0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.9)
"""Shares of the largest bet that cannot go bankrupt. Small ones suit slight effects, large ones gross faults."""
EPSILON = 1e-9


class SequentialTest:
    """Bets that the list's mean is above `mean`; no value is below `lowest`.

    If it is not, the wealth is a supermartingale, and by Ville's inequality it ever reaches 1 / alpha with probability
    at most alpha. This is the construction for sampling without replacement of Waudby-Smith and Ramdas, "Estimating
    means of bounded random variables by betting" (2024), with a fixed mixture of stakes for their adaptive ones.
    """

    def __init__(self, *, mean: float, lowest: float, items: int, alpha: float) -> None:
        self._allowance, self._lowest, self._left = (mean - lowest) * items, lowest, items
        self._wealth, self._goal = [1 / len(STAKES)] * len(STAKES), 1 / alpha
        self.won = False

    @property
    def progress(self) -> float:
        """1 once it is won. It grows about evenly with the values read, where the bet is right."""
        return 1.0 if self.won else math.log(max(sum(self._wealth), 1), self._goal)

    def see(self, value: float) -> None:
        if self.won:
            return
        excess = value - self._lowest
        expected = self._allowance / self._left  # The most that the unread values can average, if the bet is wrong.
        self._allowance -= excess
        self._left -= 1
        if expected > EPSILON:
            gain = excess / expected - 1
            self._wealth = [held * (1 + stake * gain) for held, stake in zip(self._wealth, STAKES, strict=True)]
        is_past_the_mark = self._allowance < -EPSILON * (1 + self._left)  # Whatever the unread values are.
        self.won = is_past_the_mark or sum(self._wealth) >= self._goal
