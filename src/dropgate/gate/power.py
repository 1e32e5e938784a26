"""What a number of items can prove of an equally good model."""

import math

from dropgate.gate.paired import Z, variance_at

USUAL_FLIPS = 0.25
"""Real models of equal score flip 17 to 31% of the items, and a quantised copy 4 to 10%."""
NINE_IN_TEN = 1.8
"""Standard errors. It is above the normal's 1.28 to pay for the earlier looks and for the tasks' own limits."""
TWO_IN_THREE = 0.6
HALF_AN_ITEM = 0.5
"""The continuity correction, without which a test on few flips would exceed its level."""


def provable(flips: float, items: int, luck: float = NINE_IN_TEN, z: float = Z) -> float:
    """The drop that is still ruled out when an equal model, by bad luck, scores `luck` standard errors lower."""
    flips = max(flips, 1 / items)
    seen = min(luck * math.sqrt(flips / items), 1)
    flips = max(flips, seen)
    bound = seen + Z**2 / items
    for _ in range(4):
        spread = variance_at((flips + seen) / 2, (flips - seen) / 2, min(bound, max(seen, 0.5)))
        bound = seen + HALF_AN_ITEM / items + z * math.sqrt(max(spread, flips - seen**2) / items)
    return min(bound, 1)


def provable_points(flips: float, items: int) -> float:
    """Rounded up, as a figure to put in the site file."""
    points = 100 * provable(flips, items)
    return math.ceil(points) if points > 5 else math.ceil(10 * points) / 10


def items_to_prove(flips: float, points: float) -> int:
    items = 10.0
    while 100 * provable(flips, round(items)) > points and items < 1e9:
        items *= 1.03
    return int(float(f"{items * 1.03:.2g}"))


def is_out_of_reach(flips: float, items: int, points: float) -> bool:
    """An equal model would be held back more than about one time in three."""
    return 100 * provable(flips, items, TWO_IN_THREE) > points
