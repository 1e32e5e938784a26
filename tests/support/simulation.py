"""Suites whose whole result is fixed, read in seeded random orders."""

from functools import lru_cache

import numpy as np

from dropgate.findings import verdict_of
from dropgate.gate.explain import explain_gate
from dropgate.gate.standard import Standard
from dropgate.gate.suite import Gate
from dropgate.gate.task import Rule, Score, sized_margin_points

RIGHT, WRONG = Score(1.0), Score(0.0)
STANDARD = (1319, 541, 12032, 80)
"""The sizes of that suite's tasks: GSM8K, IFEval, MMLU-Pro and long_retrieval."""
NO_MARGIN = {"margin_given": False}


def pairs(items, lost, gained, right=None):
    """The candidate's scores and the baseline's."""
    both = (items - lost - gained) * 3 // 4 if right is None else right - gained
    neither = items - lost - gained - both
    candidate = [WRONG] * lost + [RIGHT] * (gained + both) + [WRONG] * neither
    return candidate, [RIGHT] * lost + [WRONG] * gained + [RIGHT] * both + [WRONG] * neither


def table(flips, drop_points=0, baseline=0.7):
    """The chances that an item is lost, won, right for both and wrong for both."""
    drop = drop_points / 100
    lost, won = max((flips + drop) / 2, drop, 0), max((flips - drop) / 2, -drop, 0)
    return np.array([lost, won, baseline - lost, 1 - baseline - won]).clip(0)


def from_table(rng, items, chances):
    lost, won, both, _ = rng.multinomial(items, chances / chances.sum())
    return pairs(items, lost, won, both + won)


def drawn(rng, items, flips, drop_points=0, baseline=0.7):
    """Of two models that truly differ by that much, and disagree on that share of the items."""
    return from_table(rng, items, table(flips, drop_points, baseline))


def gate_after(
    tasks, seed=0, stop_on="nothing", rule=None, knows=True, strictness="default", drop_points=None, **options
):
    """`tasks` is a list of what `pairs` gives, and `rule` the terms of all, or a list of each one's. With `knows`, the
    baseline had answered everything beforehand."""
    each = rule if isinstance(rule, list) else [rule or {}] * len(tasks)
    rules = [_rule(str(n), len(ours), **each[n]) for n, (ours, _) in enumerate(tasks)]
    baseline = {str(n): theirs for n, (_, theirs) in enumerate(tasks) if theirs}
    known = {"incumbent": {name: [score.value for score in theirs] for name, theirs in baseline.items() if knows}}
    standard = Standard(strictness, drop_points, options.pop("same_weights", False))
    gate = Gate(rules, baseline, seed=seed, stop_on=stop_on, known=known, standard=standard, **options)
    for name, index in gate.order:
        if gate.settled:
            break
        gate.add(name, index, tasks[int(name)][0][index])
    return gate


def play(*arguments, **options):
    """The verdict, and the number of items that it took."""
    gate = gate_after(*arguments, **options)
    return verdict_of(explain_gate(gate)), gate.items_counted


@lru_cache
def _rule(name, items, **terms):
    margin = 2 if terms.get("margin_given", True) else sized_margin_points(items)
    return Rule(name=name, items=items, **{"margin": margin} | terms)
