"""Statistics of paired differences.

A difference is candidate minus baseline on one item, signed so that more is better, on a scale where losing the
item entirely is -1.
"""

import math
from statistics import NormalDist

import numpy as np
import scipy  # Loads each part at its first use, which a run that judges no items never comes to.
from numpy.typing import NDArray

Differences = NDArray[np.float64]
ALPHA = 0.05
Z = NormalDist().inv_cdf(1 - ALPHA)
ENUMERATED_UP_TO = 16
SAMPLED_UP_TO = 1000
SIGN_SAMPLES = 9999


def is_binary(differences: Differences) -> bool:
    return bool(np.isin(differences, (-1, 0, 1)).all())


def interval(differences: Differences) -> tuple[float, float]:
    """Each end is a one-sided 95% bound on the mean difference. Neither collapses when nothing flipped."""
    return -_largest_drop(differences), _largest_drop(-differences)


def p_value_of_drop(differences: Differences) -> float:
    """The chance of a drop this large if the two sides were interchangeable, item by item.

    For right-or-wrong items this is McNemar's exact test. Otherwise it is the sign-flip test: enumerated, then
    sampled with a fixed seed, and by its normal limit past 1,000 changed items.
    """
    changed = differences[differences != 0]
    count = len(changed)
    if count == 0:
        return 1.0
    if np.ptp(np.abs(changed)) == 0:
        return float(scipy.special.bdtr(int((changed > 0).sum()), count, 0.5))
    if count > SAMPLED_UP_TO:
        return float(scipy.special.ndtr(changed.sum() / math.sqrt((changed**2).sum())))
    if count <= ENUMERATED_UP_TO:
        flips = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
    else:
        flips = np.random.default_rng(0).integers(0, 2, (SIGN_SAMPLES + 1, count), dtype=np.int8)
        flips[0] = 0  # The observed signs count as a sample, which keeps the test valid.
    return float(((1 - 2 * flips) @ changed <= changed.sum() + 1e-12).mean())


def _largest_drop(differences: Differences) -> float:
    items = len(differences)
    if is_binary(differences):
        return _tango_bound(int((differences < 0).sum()), int((differences > 0).sum()), items)
    # In the manner of Agresti and Coull (1998), Z squared imagined items are added to the spread, each wholly lost or
    # won. With no change at all this equals Tango's bound. The centre is not shrunk.
    spread = float(((differences - differences.mean()) ** 2).sum()) + Z**2
    return -float(differences.mean()) + Z * math.sqrt(spread) / (items + Z**2)


def variance_at(lost: float, gained: float, drop: float) -> float:
    """Of one item's difference, at its likeliest if `drop` is the true one, given the shares lost and gained (Tango,
    1998, Statistics in Medicine 17)."""
    if drop < 0:
        return variance_at(gained, lost, -drop)
    drop = min(drop, 1)
    linear = -lost - gained + (2 - lost + gained) * drop
    return max((math.sqrt(linear**2 + 8 * gained * drop * (1 - drop)) - linear) / 2 + drop * (1 - drop), 0)


def score_interval(total: float, items: int) -> tuple[float, float]:
    """For the mean of scores between 0 and 1: a 90% confidence sequence, which holds wherever the reading stopped.
    It is the beta-binomial mixture of Robbins (1970)."""
    special, wrong = scipy.special, max(items - total, 0)
    least = special.betaln(total + 1, wrong + 1) + math.log(2 * ALPHA)

    def excess(mean: float) -> float:
        return float(special.xlogy(total, mean) + special.xlog1py(wrong, -mean) - least)

    low, high = (
        round(end) if excess(end) >= 0 else scipy.optimize.brentq(excess, end, min(total / items, 1))
        for end in (1e-12, 1 - 1e-12)
    )
    return float(low), float(high)


def _tango_bound(lost: int, gained: int, items: int) -> float:
    def excess(drop: float) -> float:
        return items * drop - (lost - gained) - Z * math.sqrt(items * variance_at(lost / items, gained / items, drop))

    above_seen = (lost - gained) / items + 1e-12  # When all items are alike, the drop that was seen is a root too.
    return 1.0 if lost == items else float(scipy.optimize.brentq(excess, above_seen, 1, xtol=1e-15))
