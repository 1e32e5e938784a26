"""When a gap between an estimate and a hypothesis is too large for chance, however often one has looked.

Each line is Wald's sequential probability ratio test, tuned to a gap of one size. By Ville's inequality, an estimate
ever crosses a line by chance with at most that line's probability, and a union bound adds the lines up (Howard,
Ramdas, McAuliffe and Sekhon, 2020). That is exact for a normal estimate of known variance. Ours is close to one, and
`benchmarks/gate_errors.py` shows that the levels hold, for few flips and for scores near 0 or 1 too.
"""

import math
from collections.abc import Mapping
from statistics import NormalDist

import scipy

NORMAL = NormalDist()


class Boundary:
    def __init__(self, lines: Mapping[float, float], *, scale: float = 1, level: float = 1) -> None:
        """`lines` maps a gap, in multiples of `scale`, to its chance of a wrong crossing, in multiples of `level`."""
        self._lines = [(size * scale, -math.log(chance * level)) for size, chance in lines.items()]

    def width(self, variance: float) -> float:
        """The smallest gap that crosses it."""
        return min(size / 2 + odds * variance / size for size, odds in self._lines)

    def progress(self, gap: float, variance: float) -> float:
        """1 at the crossing. It grows about evenly with the items read, where the gap is real."""
        return max(size * (gap - size / 2) / (odds * max(variance, 1e-18)) for size, odds in self._lines)

    def last_z(self, variance: float, alpha: float) -> float:
        """For a last look at that variance, which spends what the lines have left of `alpha`. By the reflection
        principle, a path crosses a line and ends below z with the line's chance times Phi(z - 2 x its intercept)."""

        def overspent(z: float) -> float:
            crossed = (
                math.exp(-odds) * NORMAL.cdf(z - 2 * odds * math.sqrt(variance) / size) for size, odds in self._lines
            )
            return NORMAL.cdf(-z) + sum(crossed) - alpha

        return float(scipy.optimize.brentq(overspent, 1, 6))
