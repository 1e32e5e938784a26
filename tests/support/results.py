"""Real per-item results of MMLU-Pro, from ../shared/results, and suites that are drawn from them."""

from functools import cache

import numpy as np

from tests.support.command import SHARED

FILE = SHARED / "results/mmlu_pro.npz"
EQUALS = (
    ("Meta-Llama-3_1-70B-Instruct", "gemini-1.5-flash-002"),
    ("Meta-Llama-3_1-70B", "Qwen1.5-110B"),
    ("Yi-34B", "Mixtral-8x7B-Instruct-v0.1"),
)
"""Of different families, and within about three points of each other."""


@cache
def column(name, model=None):
    data = np.load(FILE)
    return data[name] if model is None else data[name][list(data["models"]).index(model)]


def weights(old, new, drop_points=0):
    """For drawing items, so that this is the true drop and the share that flips stays as it is."""
    lost, won = old & ~new, ~old & new
    flips, drop = (lost | won).mean(), drop_points / 100
    each = np.select([lost, won], [(flips + drop) / 2 / lost.mean(), (flips - drop) / 2 / won.mean()], 1)
    return each / each.sum()


def real_table(old, new, drop_points=0):
    """As `simulation.table` gives it."""
    old, new = column("correct", old), column("correct", new)
    each = weights(old, new, drop_points)
    return np.array([each[cell].sum() for cell in (old & ~new, ~old & new, old & new, ~old & ~new)])
