"""Suites whose whole result is fixed, read in seeded random orders."""

from dropgate.findings import verdict_of
from dropgate.gate.expectation import Earlier
from dropgate.gate.explain import explain_gate
from dropgate.gate.suite import Gate
from dropgate.gate.task import Rule, Score

RIGHT, WRONG = Score(1.0), Score(0.0)


def pairs(items, lost, gained, right=None):
    """The candidate's scores and the baseline's."""
    both = (items - lost - gained) * 3 // 4 if right is None else right - gained
    neither = items - lost - gained - both
    candidate = [WRONG] * lost + [RIGHT] * (gained + both) + [WRONG] * neither
    return candidate, [RIGHT] * lost + [WRONG] * gained + [RIGHT] * both + [WRONG] * neither


def drawn(rng, items, flips, drop_points=0):
    """Of two models that truly differ by that much, and disagree on that share of the items."""
    drop = drop_points / 100
    return pairs(items, *rng.multinomial(items, [(flips + drop) / 2, (flips - drop) / 2, 1 - flips])[:2])


def with_earlier_runs(rng, items=1319, lost=171, gained=40, runs=5):
    """A task of exactly those flips, and what other models scored on it. Each item has its own chance of being
    answered rightly, the same for all of them, and the candidate's odds are lower on every item by one factor."""
    ease = rng.beta(0.59, 0.186, items)  # Two such models score 76%, and disagree on 16% of the items.
    theirs, *others = (rng.random(items) < ease for _ in range(1 + runs))
    ours, weaker = theirs.copy(), ease / (ease + (1 - ease) * lost / gained)
    for count, chance in ((lost, theirs * (1 - weaker)), (gained, ~theirs * weaker)):
        ours[rng.choice(items, count, replace=False, p=chance / chance.sum())] ^= True
    task = tuple([Score(float(right)) for right in side] for side in (ours, theirs))
    return task, {("0", False): Earlier.of([list(map(float, run)) for run in others])}


def play(tasks, seed=0, stop_on="nothing", rule=None, **options):
    """The verdict, and the number of items that it took. `tasks` is a list of what `pairs` gives, and `rule`
    the terms of all, or a list of each one's."""
    each = rule if isinstance(rule, list) else [rule or {}] * len(tasks)
    rules = [Rule(name=str(n), items=len(ours), **{"margin": 2} | each[n]) for n, (ours, _) in enumerate(tasks)]
    gate = Gate(
        rules, {str(n): theirs for n, (_, theirs) in enumerate(tasks) if theirs}, seed=seed, stop_on=stop_on, **options
    )
    for name, index in gate.order:
        if gate.settled:
            break
        gate.add(name, index, tasks[int(name)][0][index])
    return verdict_of(explain_gate(gate)), len(gate.counted)
