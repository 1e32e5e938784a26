"""The gate over a whole suite, fed an item at a time."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from dropgate.findings import Verdict
from dropgate.gate.expectation import Earlier
from dropgate.gate.forecast import Forecast, can_forecast, ways_to_fail
from dropgate.gate.paired import ALPHA
from dropgate.gate.pooled import Pooled, allowed_margins, pool
from dropgate.gate.task import (
    EPSILON,
    UNASKED,
    Cause,
    Rule,
    Score,
    Strictness,
    TaskResult,
    differences,
    judge_task,
    with_benefit_of_doubt,
)

StopOn = Literal["nothing", "fail", "either"]
WRONG_STOPS = 0.05
"""Over all tasks together."""
WRONG_PASS_STOPS = 0.01
"""The part of that which is spent on stopping at a pass, where that is allowed."""
Pairing = tuple[str, bool]
"""A task's name, and whether the other side is a conversion's source."""
READ_IN_FULL = Score(0.0)
"""Stands for an awaited side's score: if its every answer is found, the candidate has most benefit of the doubt."""


def schedule(rules: Sequence[Rule], seed: int) -> list[tuple[str, int]]:
    """Each task's items in a seeded random order, the tasks taking turns so that a fault in any shows early."""
    orders = [
        [(rule.name, index) for index in random.Random(f"{seed}/{rule.name}").sample(range(rule.items), rule.items)]
        for rule in rules
    ]
    return [step for turn in zip_longest(*orders) for step in turn if step]


@dataclass
class _Contest:
    """One task against one side."""

    rule: Rule
    theirs: list[Score] | None
    against_source: bool = False
    awaited: bool = False
    """That side has yet to answer, so only the floor can decide."""
    expected: Sequence[float] = ()
    forecast: Forecast | None = None
    known: Cause | None = None
    drop_margins: float | None = None
    """Once it is whole."""

    @property
    def paired(self) -> bool:
        return self.awaited or self.theirs is not None


def _contests(
    rules: Sequence[Rule],
    baseline: Mapping[str, Sequence[Score]],
    source: Mapping[str, Sequence[Score]],
    awaited: Collection[Pairing],
) -> list[_Contest]:
    def contest(rule: Rule, scores: Mapping[str, Sequence[Score]], against_source: bool) -> _Contest:
        theirs = list(scores[rule.name]) if rule.name in scores else None
        return _Contest(rule, theirs, against_source, (rule.name, against_source) in awaited)

    floorless = (rule.model_copy(update={"floor": None}) for rule in rules if not rule.head_to_head)
    with_source = (contest(rule, source, True) for rule in floorless)
    return [*(contest(rule, baseline, False) for rule in rules), *(each for each in with_source if each.paired)]


class Gate:
    """Scores may arrive in any order, but count only in the schedule's: quick answers get no head start."""

    def __init__(
        self,
        rules: Sequence[Rule],
        baseline: Mapping[str, Sequence[Score]] | None = None,
        *,
        source: Mapping[str, Sequence[Score]] | None = None,
        strictness: Strictness = "default",
        seed: int = 0,
        stop_on: StopOn = "nothing",
        may_cut: bool = False,
        awaited: Collection[Pairing] = (),
        earlier: Mapping[Pairing, Earlier | None] | None = None,
    ) -> None:
        """A conversion must hold against its `source` too. `may_cut`: the candidate reasons, so replies cut at the
        budget could yet outrank a fail.

        An item counts only when no side's score for it is `UNASKED`. A side that is `awaited` holds nothing up and
        decides nothing, but keeps its share of the levels, so that a fail without it is one with it too. The tests use
        a side's scores if it has them all, and `earlier` runs with them, unless that gives None."""
        self.order = schedule(rules, seed)
        self.strictness = strictness
        self._scores: dict[tuple[str, int], Score] = {}
        self._counted: dict[str, list[int]] = {rule.name: [] for rule in rules}
        self._position = 0
        self._stopped = False
        self._contests = _contests(rules, baseline or {}, source or {}, awaited)
        self._of_task = {rule.name: [c for c in self._contests if c.rule.name == rule.name] for rule in rules}
        # Any one task fails the run, so they share the level (Bonferroni).
        self._fail_level = ALPHA / max(sum(each.paired and each.rule.blocking for each in self._contests), 1)
        # A `better` policy asks more of a pass than the forecasts can know.
        self._stop_on_pass = stop_on == "either" and strictness != "better"
        pass_alpha = WRONG_PASS_STOPS if self._stop_on_pass else 0
        self._watched = [contest for contest in self._contests if contest.rule.blocking and stop_on != "nothing"]
        tests = sum(len(ways_to_fail(contest.rule, paired=contest.paired)) for contest in self._watched)
        for contest in self._watched:
            theirs = contest.theirs or []
            known = (earlier or {}).get((contest.rule.name, contest.against_source), Earlier())
            if known and theirs and can_forecast(contest.rule) and UNASKED not in theirs:
                contest.expected = known.expected(theirs)
            contest.forecast = Forecast(
                contest.rule,
                paired=contest.theirs is not None,
                strictness=strictness,
                may_cut=may_cut,
                fail_alpha=(WRONG_STOPS - pass_alpha) / max(tests, 1),
                pass_alpha=0 if contest.awaited else pass_alpha,
                fail_level=self._fail_level,
                pass_margins=allowed_margins(len(self._compared(contest.against_source))),
                outlook=[(score.value, ours) for score, ours in zip(theirs, contest.expected, strict=False)],
            )

    @property
    def settled(self) -> bool:
        return self._stopped or self._position == len(self.order)

    @property
    def failed(self) -> bool:
        """Only a gate that may stop knows."""
        return any(contest.known for contest in self._watched)

    @property
    def progress_to_fail(self) -> float:
        """From 0 to 1, of the task that is nearest to stopping the run. It paces the requests, and decides nothing."""
        reading = (each for each in self._watched if len(self._counted[each.rule.name]) < each.rule.items)
        return max((each.forecast.progress_to_fail for each in reading if each.forecast), default=0)

    @property
    def counted(self) -> list[tuple[str, int]]:
        return self.order[: self._position]

    @property
    def items_counted(self) -> int:
        return self._position

    def add(self, task: str, index: int, score: Score) -> None:
        self._scores[task, index] = score
        self._count_on()

    def add_theirs(self, pairing: Pairing, index: int, score: Score) -> None:
        """Where it was `UNASKED`."""
        for contest in self._of_task[pairing[0]]:
            if contest.theirs and contest.against_source == pairing[1]:
                contest.theirs[index] = score
        self._count_on()

    def results(self, *, against_source: bool = False) -> list[TaskResult]:
        """A task that was cut short has the verdict that is known of its whole, or else `inconclusive`."""
        results = []
        for contest in self._contests:
            if contest.against_source == against_source and self._counted[contest.rule.name]:
                result, cause = self._judge(contest), contest.known
                if result.items_used < result.items or contest.awaited:
                    verdict = Verdict.INCONCLUSIVE if cause is None else Verdict.FAIL if cause else Verdict.PASS
                    result = result.model_copy(update={"verdict": verdict, "cause": cause or ""})
                results.append(result)
        return results

    def pooled(self, *, against_source: bool = False) -> Pooled | None:
        """Of a suite that was answered whole."""
        if self._position < len(self.order):
            return None
        return pool(
            [(each.rule, differences(each.rule, *self._sides(each))) for each in self._compared(against_source)]
        )

    def _compared(self, against_source: bool) -> list[_Contest]:
        return [c for c in self._contests if c.theirs and c.rule.blocking and c.against_source == against_source]

    def _losses_cannot_add_up(self, against_source: bool) -> bool:
        """Once every task is known to pass."""
        allowed = allowed_margins(len(contests := self._compared(against_source)))
        at_most = [allowed if contest.drop_margins is None else contest.drop_margins for contest in contests]
        return sum(at_most) <= allowed * len(contests) + EPSILON

    def _count_on(self) -> None:
        while not self.settled and (step := self.order[self._position]) in self._scores:
            if any(contest.theirs and contest.theirs[step[1]] is UNASKED for contest in self._of_task[step[0]]):
                return
            self._count(*step)

    def _count(self, name: str, index: int) -> None:
        self._position += 1
        self._counted[name].append(index)
        for contest in self._of_task[name]:
            if contest.forecast is None:
                continue
            if len(self._counted[name]) < contest.rule.items:
                theirs = contest.theirs[index] if contest.theirs else READ_IN_FULL if contest.awaited else None
                contest.forecast.see(
                    self._scores[name, index], theirs, contest.expected[index] if contest.expected else 0
                )
                contest.known = contest.forecast.known
            elif contest.awaited:
                at_best = [with_benefit_of_doubt(contest.rule, each, READ_IN_FULL) for each in self._sides(contest)[0]]
                whole = judge_task(contest.rule, at_best, None)
                contest.known = whole.cause if whole.verdict is Verdict.FAIL else None
            else:
                whole = self._judge(contest)
                contest.known = None if whole.verdict is Verdict.INCONCLUSIVE else whole.cause
                contest.drop_margins = -(whole.difference or 0) / whole.margin
        known = [contest.known for contest in self._watched]
        self._stopped = any(known) or (
            self._stop_on_pass and None not in known and all(map(self._losses_cannot_add_up, (False, True)))
        )

    def _sides(self, contest: _Contest) -> tuple[list[Score], list[Score]]:
        name = contest.rule.name
        indices = sorted(self._counted[name])
        theirs = [contest.theirs[index] for index in indices] if contest.theirs else []
        return [self._scores[name, index] for index in indices], theirs

    def _judge(self, contest: _Contest) -> TaskResult:
        ours, theirs = self._sides(contest)
        return judge_task(contest.rule, ours, theirs or None, self.strictness, self._fail_level)
