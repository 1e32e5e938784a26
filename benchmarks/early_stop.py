"""How many items the gate needs to find a drop, by what its bets know, and how often it stops wrongly.

Run: python -m benchmarks.early_stop
"""

import statistics

import numpy as np

from tests.support.simulation import play, with_earlier_runs

ORDERS = 500
CASES = {
    "10 points of 1,319": (1319, 171, 40),
    "10 points of 12,032": (12032, 1564, 361),
    "1.97 points": (1319, 118, 92),
}

if __name__ == "__main__":
    print("| Drop | Nothing | The baseline | And five earlier runs |")
    for case, sizes in CASES.items():
        task, earlier = with_earlier_runs(np.random.default_rng(0), *sizes)
        cells = []
        for known in ({("0", False): None}, None, earlier):
            verdicts, used = zip(*(play([task], seed, "fail", earlier=known) for seed in range(ORDERS)), strict=True)
            passes = play([task])[0] == "pass"
            cells.append(f"{verdicts.count('fail')} wrong stops" if passes else f"{statistics.median(used):.0f} items")
        print(f"| {case} | {' | '.join(cells)} |", flush=True)
