"""The gate over a whole suite, fed an item at a time."""

import random
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Literal

from dropgate.findings import Verdict
from dropgate.gate.forecast import Forecast, ways_to_fail
from dropgate.gate.task import Cause, Rule, Score, Strictness, TaskResult, judge_task

StopOn = Literal["nothing", "fail", "either"]
WRONG_STOPS = 0.05
"""Over all tasks together."""
WRONG_PASS_STOPS = 0.01
"""The part of that which is spent on stopping at a pass, where that is allowed."""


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
        stop_on: StopOn = "nothing",
        may_cut: bool = False,
    ) -> None:
        """`may_cut`: the candidate reasons, so replies cut at the budget could yet outrank a fail."""
        self.order = schedule(rules, seed)
        self._rules = {rule.name: rule for rule in rules}
        self._baseline = baseline or {}
        self._strictness = strictness
        self._scores: dict[tuple[str, int], Score] = {}
        self._counted: dict[str, list[int]] = {rule.name: [] for rule in rules}
        self._position = 0
        self._known: dict[str, Cause] = {}
        self._stopped = False
        # A `better` policy asks more of a pass than the forecasts can know.
        self._stop_on_pass = stop_on == "either" and strictness != "better"
        pass_alpha = WRONG_PASS_STOPS if self._stop_on_pass else 0
        tests = sum(len(ways_to_fail(rule, paired=rule.name in self._baseline)) for rule in rules)
        self._forecasts = {
            rule.name: Forecast(
                rule,
                paired=rule.name in self._baseline,
                strictness=strictness,
                may_cut=may_cut,
                fail_alpha=(WRONG_STOPS - pass_alpha) / max(tests, 1),
                pass_alpha=pass_alpha,
            )
            for rule in rules
            if rule.blocking and stop_on != "nothing"
        }

    @property
    def settled(self) -> bool:
        return self._stopped or self._position == len(self.order)

    @property
    def counted(self) -> list[tuple[str, int]]:
        return self.order[: self._position]

    def add(self, task: str, index: int, score: Score) -> None:
        self._scores[task, index] = score
        while not self.settled and self.order[self._position] in self._scores:
            self._count(*self.order[self._position])

    def results(self) -> list[TaskResult]:
        """A task that was cut short has the verdict that is known of its whole, or else `inconclusive`."""
        results = []
        for name in filter(self._counted.get, self._rules):
            result = self._judge(name)
            if result.items_used < result.items:
                cause = self._known.get(name)
                verdict = Verdict.INCONCLUSIVE if cause is None else Verdict.FAIL if cause else Verdict.PASS
                result = result.model_copy(update={"verdict": verdict, "cause": cause or ""})
            results.append(result)
        return results

    def _count(self, name: str, index: int) -> None:
        self._position += 1
        self._counted[name].append(index)
        if (forecast := self._forecasts.get(name)) is None:
            return
        if len(self._counted[name]) == self._rules[name].items:
            whole = self._judge(name)
            self._known.pop(name, None)
            if whole.verdict is not Verdict.INCONCLUSIVE:
                self._known[name] = whole.cause
        else:
            forecast.see(self._scores[name, index], self._baseline[name][index] if name in self._baseline else None)
            if forecast.known is not None:
                self._known[name] = forecast.known
        all_known = len(self._known) == len(self._forecasts)
        self._stopped = any(self._known.values()) or (self._stop_on_pass and all_known)

    def _judge(self, name: str) -> TaskResult:
        indices = sorted(self._counted[name])
        theirs = [self._baseline[name][index] for index in indices] if name in self._baseline else None
        return judge_task(self._rules[name], [self._scores[name, index] for index in indices], theirs, self._strictness)
