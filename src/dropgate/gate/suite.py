"""The gate over a whole suite, fed an item at a time."""

import random
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from dropgate.gate.task import Rule, Score, Strictness, TaskResult, judge_task


def schedule(rules: Sequence[Rule], seed: int) -> list[tuple[str, int]]:
    """Each task's items in a seeded random order, the tasks taking turns so that a fault in any shows early."""
    orders = [
        [(rule.name, index) for index in random.Random(f"{seed}/{rule.name}").sample(range(rule.items), rule.items)]
        for rule in rules
    ]
    return [step for turn in zip_longest(*orders) for step in turn if step]


class Gate:
    """Scores may arrive in any order, but count only in the schedule's: quick answers get no head start."""

    def __init__(
        self,
        rules: Sequence[Rule],
        baseline: Mapping[str, Sequence[Score]] | None = None,
        *,
        strictness: Strictness = "default",
        seed: int = 0,
    ) -> None:
        self.order = schedule(rules, seed)
        self._rules = rules
        self._baseline = baseline
        self._strictness = strictness
        self._scores: dict[tuple[str, int], Score] = {}
        self._counted = 0

    @property
    def settled(self) -> bool:
        return self._counted == len(self.order)

    @property
    def counted(self) -> list[tuple[str, int]]:
        return self.order[: self._counted]

    def add(self, task: str, index: int, score: Score) -> None:
        self._scores[task, index] = score
        while not self.settled and self.order[self._counted] in self._scores:
            self._counted += 1

    def results(self) -> list[TaskResult]:
        results = []
        for rule in self._rules:
            indices = sorted(index for task, index in self.counted if task == rule.name)
            ours = [self._scores[rule.name, index] for index in indices]
            theirs = [self._baseline[rule.name][index] for index in indices] if self._baseline else None
            results.append(judge_task(rule, ours, theirs, self._strictness))
        return results
