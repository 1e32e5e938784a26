"""The gate over a whole suite, fed an item at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from dropgate.findings import Verdict
from dropgate.gate.contest import Contest
from dropgate.gate.floor import FloorWatch
from dropgate.gate.limit import Limit
from dropgate.gate.order import Step, suite_order
from dropgate.gate.overall import Overall
from dropgate.gate.paired import ALPHA, score_interval
from dropgate.gate.pooled import Pooled
from dropgate.gate.standard import Standard
from dropgate.gate.task import (
    UNASKED,
    Cause,
    Rule,
    Score,
    TaskResult,
    describe_task,
    judge_task,
    with_benefit_of_doubt,
)

StopOn = Literal["nothing", "fail", "either"]
Side = Literal["incumbent", "source"]
Scores = Mapping[str, Sequence[Score]]
WRONG_STOPS = 0.05
"""The chance of stopping on a fail that the whole suite would not have given, over all tests together."""
FLOORS_SHARE = 0.2
LOOK_AGAIN_AT = 1.01
READ_IN_FULL = Score(0.0)
"""Stands for a score that the baseline lacks: if its every answer is found, the candidate has most benefit of doubt."""


class Gate:
    """Scores may arrive in any order, but count only in the suite's: quick answers get no head start."""

    def __init__(
        self,
        rules: Sequence[Rule],
        baseline: Scores | None = None,
        *,
        source: Scores | None = None,
        standard: Standard | None = None,
        seed: int = 0,
        stop_on: StopOn = "nothing",
        has_looked: bool = False,
        may_cut: bool = False,
        known: Mapping[Side, Mapping[str, Sequence[float]]] | None = None,
        asking: Side | None = None,
        only: Sequence[Step] | None = None,
    ) -> None:
        """A conversion must hold against its `source` too. `may_cut`: the candidate reasons. `has_looked`: an
        earlier run looked for a pass along these same answers, so the last look has only what that left of the level.

        Where a side's score is `UNASKED`, the comparison with it ends, and the floors go on. If that side is the one
        that we are `asking`, the gate waits for it instead. `known` has, by task, a side's scores on the first items of
        the order. `only` is what two runs that stopped early have in common, which is looked at once."""
        self.order = suite_order(rules, seed) if only is None else list(only)
        self.standard = standard = standard or Standard()
        self._rules, self._asking = {rule.name: rule for rule in rules}, asking
        self._scores: dict[Step, Score] = {}
        self._ours: dict[str, list[Score]] = {rule.name: [] for rule in rules}
        self._position, self._next_look = 0, 0.0 if only is None else len(only)
        self._items = sum(rule.items for rule in rules)
        self.stops = stop_on != "nothing"
        self.stops_on_pass = stop_on == "either" and standard.strictness != "better"  # A gain is tested on the whole.
        self.passed_early = False
        self.progress_to_fail = 0.0
        """From 0 to 1, of the test that is nearest to stopping the run. It paces the requests, and decides nothing."""
        self._shortfall = math.inf
        self._failed: dict[tuple[Side, str | None], Cause] = {}
        self._wholes: dict[str, TaskResult] = {}

        watched = [rule for rule in rules if rule.blocking and rule.stops_early and self.stops]
        floors = sum(rule.has_floor for rule in watched)
        floorless = [rule.model_copy(update={"floor": None}) for rule in rules if not rule.head_to_head]
        offered: dict[Side, tuple[Sequence[Rule], Scores]] = {
            "incumbent": (rules, baseline or {}),
            "source": (floorless, source or {}),
        }
        taken = {side: [r for r in its if r.name in theirs] for side, (its, theirs) in offered.items()}
        blocking = {side: sum(rule.blocking for rule in its) for side, its in taken.items()}
        for_drops = WRONG_STOPS * self.stops * (1 - FLOORS_SHARE * bool(floors))
        for_floors = WRONG_STOPS * (FLOORS_SHARE if any(blocking.values()) else 1) / max(floors, 1)
        self._floors = {rule.name: FloorWatch(rule, may_cut=may_cut, fail_alpha=for_floors) for rule in watched}
        self._contests: dict[Side, Contest] = {}
        for side in (side for side in taken if taken[side]):
            share = max(blocking[side], 1) / max(sum(blocking.values()), 1)
            looks = self.stops_on_pass or (has_looked and standard.strictness != "better")
            template = Limit(0, looks=looks, fail_level=ALPHA * share, stop_level=for_drops * share)
            its_known, tolerance = (known or {}).get(side, {}), standard.tolerance_points(rules)
            self._contests[side] = Contest(taken[side], offered[side][1], its_known, standard, tolerance, template)

    @property
    def settled(self) -> bool:
        """It needs no more of the candidate's answers."""
        return self.failed or self.passed_early or self._position == len(self.order)

    @property
    def failed(self) -> bool:
        """Only a gate that may stop knows."""
        return bool(self._failed)

    @property
    def counted(self) -> list[Step]:
        return self.order[: self._position]

    @property
    def items_counted(self) -> int:
        return self._position

    @property
    def lacking(self) -> dict[Side, int]:
        """The sides that must answer more before there is a verdict, each with how far its answers went."""
        ends = {side: contest.lacks_from for side, contest in self._contests.items() if not self.failed}
        return {side: end for side, end in ends.items() if end is not None}

    @property
    def items_wanted(self) -> float:
        """About how many more than those compared so far an equally good model would need to pass."""
        return 2 * self._shortfall * max(min(self.lacking.values(), default=self._position), 1)

    def is_done_with(self, side: Side) -> bool:
        return self.failed or self.passed_early or side not in self._contests or self._contests[side].is_over

    def add(self, task: str, index: int, score: Score) -> None:
        self._scores[task, index] = score
        self._count_on()

    def add_theirs(self, side: Side, task: str, index: int, score: Score) -> None:
        """Where it was `UNASKED`."""
        if side in self._contests and task in self._contests[side].theirs:
            self._contests[side].theirs[task][index] = score
        self._count_on()

    def results(self, *, against_source: bool = False) -> list[TaskResult]:
        """A task that was cut short has the verdict that is known of it, or else `inconclusive`."""
        if not against_source:
            return [self._result(name) for name, ours in self._ours.items() if ours]
        tasks = self._contests["source"].tasks if "source" in self._contests else {}
        return [self._decided(pairs.result(), "source") for pairs in tasks.values() if pairs.ours]

    def overall(self, *, against_source: bool = False) -> Overall | None:
        """Where a tolerance applies."""
        side: Side = "source" if against_source else "incumbent"
        if (contest := self._contests.get(side)) is None or contest.lacks_from is not None:
            return None
        causes = [cause for (its, task), cause in self._failed.items() if its == side and task is None]
        found = contest.overall(is_failed=bool(causes), may_pass=self.stops_on_pass)
        if found and found.is_one_task:
            (task,) = (
                r for r in self.results(against_source=against_source) if r.blocking and not r.relative and r.interval
            )
            return found.model_copy(update={"verdict": task.verdict, "cause": task.cause, "interval": task.interval})
        return found

    def pooled(self, *, against_source: bool = False) -> Pooled | None:
        contest = self._contests.get("source" if against_source else "incumbent")
        return contest.pooled() if contest else None

    def _count_on(self) -> None:
        while not self.settled and (step := self.order[self._position]) in self._scores:
            asked = self._contests.get(self._asking) if self._asking else None
            if asked and not asked.is_over and step[0] in asked.theirs and asked.theirs[step[0]][step[1]] is UNASKED:
                return
            self._count(*step)

    def _count(self, name: str, index: int) -> None:
        ours, rule = self._scores[name, index], self._rules[name]
        self._ours[name].append(ours)
        beside = ours
        for side, contest in self._contests.items():
            if name in contest.theirs and not contest.is_over:
                if (theirs := contest.theirs[name][index]) is UNASKED and contest.lacks_from is None:
                    contest.lacks_from = self._position
                if contest.lacks_from is None:
                    contest.tasks[name].see(ours, theirs)
                if side == "incumbent":
                    beside = theirs if contest.lacks_from is None else READ_IN_FULL
        self._position += 1
        is_whole = len(self._ours[name]) == rule.items
        if is_whole:
            self._end_task(rule)
        elif name in self._floors:
            self._floors[name].see(ours, beside)
        if self.stops and not self.failed and self._next_look <= self._position < self._items:
            self._next_look = LOOK_AGAIN_AT * self._position
            self._look()

    def _end_task(self, rule: Rule) -> None:
        ours = self._ours[rule.name]
        wholes = {side: c.tasks[rule.name].whole for side, c in self._contests.items() if rule.name in c.tasks}
        if "incumbent" not in wholes:
            wholes["incumbent"] = judge_task(rule, ours, None)
        elif wholes["incumbent"] is None:  # It lacks answers, so only the floor can decide.
            alone = judge_task(rule, [with_benefit_of_doubt(rule, each, READ_IN_FULL) for each in ours], None)
            wholes["incumbent"] = alone if alone.verdict is Verdict.FAIL else None
        if own := wholes["incumbent"]:
            self._wholes[rule.name] = own
        for side, whole in wholes.items():
            if whole and whole.verdict is Verdict.FAIL and rule.blocking and self.stops:
                self._failed[side, rule.name] = whole.cause

    def _look(self) -> None:
        reading = {
            name: watch for name, watch in self._floors.items() if len(self._ours[name]) < self._rules[name].items
        }
        self._failed |= {("incumbent", name): "below-floor" for name, watch in reading.items() if watch.is_missed}
        progress = [watch.progress_to_fail for watch in reading.values()]
        going = {side: c for side, c in self._contests.items() if c.lacks_from is None and not c.is_over}
        cut = {name for name, watch in reading.items() if not watch.few_are_cut}
        cut |= {name for name, whole in self._wholes.items() if whole.cause == "cut-while-reasoning"}
        for side, contest in going.items():
            for name, made in contest.progress_to_fail().items():
                progress.append(made)
                if made >= 1 and not (cut if name is None else name in cut):
                    self._failed.setdefault((side, name), "regression")
        self.progress_to_fail = min(max([0, *progress]), 1)
        if self.failed or not self.stops_on_pass:
            return
        shortfalls = {side: contest.shortfall() for side, contest in going.items()}
        if shortfalls.get("source", 1) <= 0:  # It flips less than an incumbent, and need not answer as far.
            going["source"].is_over = True
        if shortfalls and not self.lacking:
            self._shortfall = max(0, *shortfalls.values())
        elif self._asking in shortfalls:
            self._shortfall = max(0, shortfalls[self._asking])
        is_cleared = not self.lacking and all(shortfall <= 0 for shortfall in shortfalls.values())
        self.passed_early = is_cleared and all(self._meets_floor(n) for n, rule in self._rules.items() if rule.blocking)

    def _meets_floor(self, name: str) -> bool:
        if name in self._wholes:
            return self._wholes[name].verdict is Verdict.PASS
        return name in self._floors and self._floors[name].is_met

    def _result(self, name: str) -> TaskResult:
        ours, contest = self._ours[name], self._contests.get("incumbent")
        pairs = contest.tasks.get(name) if contest else None
        if pairs and len(pairs.ours) == len(ours):
            return self._decided(pairs.result(), "incumbent")
        if pairs is None and name in self._wholes:
            return self._wholes[name]
        return self._decided(describe_task(self._rules[name], ours, None), "incumbent")

    def _decided(self, result: TaskResult, side: Side) -> TaskResult:
        name, contest = result.name, self._contests.get(side)
        if result.is_partial and result.stops_early:
            bounds = score_interval(result.score * result.items_used, result.items_used)
            result = result.model_copy(update={"score_interval": bounds})
        if cause := self._failed.get((side, name)):
            return result.model_copy(update={"verdict": Verdict.FAIL, "cause": cause})
        if not (result.is_partial and result.blocking and self.stops_on_pass):
            return result
        is_cleared = side == "source" or self._meets_floor(name)
        if contest and name in contest.tasks:
            is_cleared &= contest.lacks_from is None and contest.tasks[name].shortfall(contest.margin_share) <= 0
        return result.model_copy(update={"verdict": Verdict.PASS}) if is_cleared else result
