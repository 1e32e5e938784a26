"""How often each verdict comes, and after how many items. It prints the tables of docs/benchmarks.md.

Every draw is a new suite of items, read by the real gate with early stopping on.

Run: python -m benchmarks.gate_errors [draws, by default 1000] [table]. That takes about 45 minutes on one core.
"""

import sys
from collections import Counter

import numpy as np

from tests.support import results
from tests.support.simulation import NO_MARGIN, STANDARD, from_table, play, table

TEN, SMOKE = (1319,) * 10, (48,) * 3


def made(flips, *drops, baseline=0.7):
    return [table(flips, drop, baseline) for drop in drops]


def cases():
    yield "standard", "5% flips, equal", STANDARD, made(0.05, 0), {}
    yield "standard", "16% flips, equal", STANDARD, made(0.16, 0), {}
    yield "standard", "25% flips, equal", STANDARD, made(0.25, 0), {}
    yield "standard", "25% flips, equal, incumbent asked late", STANDARD, made(0.25, 0), {"knows": False}
    yield "standard", "25% flips, 3 better", STANDARD, made(0.25, -3), {}
    yield "standard", "16% flips, 1.5 worse", STANDARD, made(0.16, 1.5), {}
    yield "standard", "16% flips, 3 worse", STANDARD, made(0.16, 3), {}
    yield "standard", "16% flips, 3 worse on GSM8K alone", STANDARD, made(0.16, 3, 0, 0, 0), {}
    yield "standard", "16% flips, 5 worse on GSM8K alone", STANDARD, made(0.16, 5, 0, 0, 0), {}
    yield "others", "10 x 1,319, 25% flips, equal", TEN, made(0.25, 0), {}
    yield "others", "1,319, 16% flips, 10 worse", (1319,), made(0.16, 10), {}
    for drop in (10, 0, -15):
        yield "others", f"3 x 48, 30% flips, drop {drop}", SMOKE, made(0.3, drop), {"stop_on": "fail"}
    for old, new in results.EQUALS if results.FILE.exists() else ():
        for drop in (0, 1.5):
            chances = results.real_table(old, new, drop)
            yield "real", f"{old}, {new}, {chances[:2].sum():.0%} flips, drop {drop}", STANDARD, [chances], {}
    for items in (50, 200, 500, 2000):
        for flips, baseline in ((0.015, 0.7), (0.03, 0.99), (0.03, 0.03), (0.08, 0.95), (0.25, 0.7)):
            label = f"{items:,} items, {flips:.1%} flips, baseline {baseline:.0%}"
            yield "level", label, (items,), made(flips, 1.5, baseline=baseline), {}


def measure(sizes, tables, options, draws):
    rng, tables = np.random.default_rng(0), tables * (len(sizes) // len(tables))
    options = {"stop_on": "either", "rule": NO_MARGIN} | options
    runs = [
        play([from_table(rng, *each) for each in zip(sizes, tables, strict=True)], seed, **options)
        for seed in range(draws)
    ]
    verdicts, used = Counter(verdict for verdict, _ in runs), [items for _, items in runs]
    shares = " | ".join(f"{100 * verdicts[verdict] / draws:.1f}" for verdict in ("pass", "inconclusive", "fail"))
    return f"{shares} | {np.mean(used) / sum(sizes):.1%} | {np.median(used):,.0f}"


if __name__ == "__main__":
    print("| Case | Pass | Inconclusive | Fail | Mean share of items | Median items |")
    for group, label, *case in cases():
        if group in (sys.argv[2:] or [group]):
            print(f"| {label} | {measure(*case, int(sys.argv[1]) if sys.argv[1:] else 1000)} |", flush=True)
