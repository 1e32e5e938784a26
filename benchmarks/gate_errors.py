"""How often each verdict comes, by true drop, flips and size. It prints the table of docs/benchmarks.md.

Run: python -m benchmarks.gate_errors
"""

from collections import Counter

import numpy as np

from dropgate.gate.task import Rule, detectable_drop, sized_margin_points
from tests.support.simulation import drawn, play

DRAWS = 1000
SHAPES = {
    (1, 150): (0, 5, 10, 15),
    (1, 1319): (0, 2, 3, 5),
    (5, 1319): (0, 1.8),
    (10, 500): (0, 1.8),
    (10, 1319): (0, 1.8),
}
"""Tasks and items, with the true drops of every task."""
FLIPS = (0.16, 0.25)


def shares(tasks, items, flips, drop):
    rng, rule = np.random.default_rng(0), {"margin": sized_margin_points(items)}
    seen = Counter(play([drawn(rng, items, flips, drop) for _ in range(tasks)], rule=rule)[0] for _ in range(DRAWS))
    return " / ".join(f"{100 * seen[verdict] / DRAWS:.1f}" for verdict in ("pass", "inconclusive", "fail"))


if __name__ == "__main__":
    print("| Tasks x items | Margin | Could see | True drop | " + " | ".join(f"{f:.0%} flip" for f in FLIPS) + " |")
    print("|---" * (4 + len(FLIPS)) + "|")
    for (tasks, items), drops in SHAPES.items():
        rule = Rule(name="", items=items, margin=sized_margin_points(items))
        seen = ", ".join(f"{detectable_drop(rule, 'default', flips):.1f}" for flips in FLIPS)
        for drop in drops:
            shape = f"{tasks} x {items:,} | {rule.margin:g} | {seen}" if drop == 0 else "| |"
            print(
                f"| {shape} | {drop:g} | " + " | ".join(shares(tasks, items, f, drop) for f in FLIPS) + " |", flush=True
            )
