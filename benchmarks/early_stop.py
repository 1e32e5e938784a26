"""How many items the gate needs to find a 10-point drop, and how often it stops wrongly at the margin's edge.

Run: python -m benchmarks.early_stop
"""

import statistics

from tests.support.simulation import pairs, play

ORDERS = 500

if __name__ == "__main__":
    for items in (1319, 12032):
        dropped = [pairs(items, round(0.13 * items), round(0.03 * items))]
        used = [play(dropped, seed, "fail")[1] for seed in range(ORDERS)]
        print(f"10-point drop in {items:,} items: median {statistics.median(used):.0f}")
    wrong = sum(play([pairs(1319, 118, 92)], seed, "fail")[0] != "pass" for seed in range(ORDERS))
    print(f"a drop of 1.97 points in 1,319 items: stopped wrongly in {wrong} of {ORDERS} orders")
