"""The order in which a suite's items count. It is the same for every model, so each has answered the start of it."""

import random
from collections.abc import Sequence
from itertools import takewhile

from dropgate.gate.task import UNASKED, Rule, Score

Step = tuple[str, int]
"""A task's name, and an item's index in it."""
LEAST_ITEMS = 16
"""Of a task: the fewest that show it to be working."""
PACE_POWER = 0.125
"""A task is read at a pace of its size to this power. The test of the suite would have 1, and those of the tasks 0."""


def task_order(rule: Rule, seed: int) -> list[int]:
    return random.Random(f"{seed}/{rule.name}").sample(range(rule.items), rule.items)


def suite_order(rules: Sequence[Rule], seed: int) -> list[Step]:
    """The tasks take turns, evenly at first, so that a fault in any shows early."""
    largest = max((rule.items for rule in rules), default=1)
    timed = [
        (min(place, LEAST_ITEMS) + max(place - LEAST_ITEMS, 0) * stride, number, rule.name, index)
        for number, rule in enumerate(rules)
        for stride in [(largest / rule.items) ** PACE_POWER]
        for place, index in enumerate(task_order(rule, seed))
    ]
    return [(name, index) for _, _, name, index in sorted(timed)]


def answered_start(rule: Rule, scores: Sequence[Score], seed: int) -> list[float]:
    """A model's scores on the start of a task's order, as far as it has no gap."""
    in_order = (scores[index] for index in task_order(rule, seed))
    return [score.value for score in takewhile(lambda score: score is not UNASKED, in_order)]
