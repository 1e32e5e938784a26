"""What a candidate is likely to score on each item, before it has answered any."""

from collections.abc import Sequence

from dropgate.gate.task import Score
from dropgate.runtime.values import Frozen

FLIP_CHANCE = 0.18
"""Of an item of which only the baseline's score is known."""
WORTH_RUNS = 3
"""How many earlier runs that belief counts for."""


class Earlier(Frozen):
    """What other models scored on a task. Only runs that answered all of it count: one that stopped early would tell
    of the first items in the seeded order alone, and the tests must not know that order."""

    runs: int = 0
    totals: tuple[float, ...] = ()
    """By item."""

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]]) -> "Earlier":
        return cls(runs=len(runs), totals=tuple(map(sum, zip(*runs, strict=True))))

    def expected(self, theirs: Sequence[Score]) -> list[float]:
        believed = (score.value + FLIP_CHANCE * (1 - 2 * score.value) for score in theirs)
        totals = self.totals or (0.0,) * len(theirs)
        return [
            (WORTH_RUNS * each + total) / (WORTH_RUNS + self.runs) for each, total in zip(believed, totals, strict=True)
        ]
