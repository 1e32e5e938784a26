"""A baseline is believed only if it is plausible: against a broken one, any candidate would pass."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

from dropgate.evaluation.requests import Reply
from dropgate.evaluation.runner.loop import Enough, Tally
from dropgate.evaluation.scorers.scoring import Task
from dropgate.findings import Finding, hold
from dropgate.gate.order import LEAST_ITEMS
from dropgate.gate.record import Agreement, against_items, against_other_items, against_score, drop_between
from dropgate.gate.suite import Gate
from dropgate.gate.task import EPSILON, Rule, Score, mean_score
from dropgate.gate.wording import show_score
from dropgate.pipeline.shared_replies import replies_of
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry

IMPLAUSIBLE_INCUMBENT = ("baseline-implausible", "baseline-below-floor")
FLOORS_ALONE = "To go by the floors alone: dropgate promote {run} --accept REASON"


class Record:
    """What a model that stands as a baseline is known to do. A conversion's source has no version."""

    def __init__(self, registry: Registry, version: Version | None) -> None:
        self._registry, self._version = registry, version

    def doubts(self, tally: Tally) -> dict[str, Finding]:
        """By task, of a tally that is whole."""
        scores = tally.scores_by_task()
        blocking = {
            n: task for n, task in tally.workload.tasks.items() if task.rule.blocking and not task.rule.head_to_head
        }
        return {name: doubt for name, task in blocking.items() if (doubt := self._doubt(task, scores[name]))}

    def looks_sound(self, tally: Tally, names: Collection[str]) -> bool:
        """Whether what it has answered of these tasks is as it should be. Only the whole shows that it is not."""
        tasks = [task for name, task in tally.workload.tasks.items() if name in names]
        return all(
            self._looks_sound(tally, task) for task in tasks if task.rule.blocking and not task.rule.head_to_head
        )

    def can_be_used(self, tally: Tally) -> bool:
        """Part of the suite serves as a baseline only while it looks sound. Otherwise the rest must be asked."""
        return tally.gate.settled or (bool(tally.scores) and self.looks_sound(tally, tally.workload.tasks))

    def to_ask_again(self, tally: Tally) -> Tally:
        """Without the cached replies that look implausible: whatever broke them may have been mended."""
        if not tally.gate.settled or not (doubted := self.doubts(tally)):
            return tally
        workload = tally.workload
        keys = {request.key for name in doubted for item in workload.tasks[name].items for request in item.requests}
        kept = {key: reply for key, reply in tally.replies.items() if key not in keys}
        return Tally(workload, Gate(workload.rules, seed=workload.seed), kept)

    @cached_property
    def _replies(self) -> Mapping[str, Reply]:
        return replies_of(self._registry, self._version.run_id) if self._version else {}

    def _passed_early(self, rule: Rule) -> bool:
        """Then its record is of a random part of the task, which the rest should resemble."""
        return self._version is not None and rule.identity in self._version.items_used

    def _looks_sound(self, tally: Tally, task: Task) -> bool:
        rule = task.rule
        now = {index: score for (name, index), score in tally.scores.items() if name == rule.name}
        if len(now) < min(LEAST_ITEMS, rule.items):
            return False
        recorded = [index for index in now if all(r.key in self._replies for r in task.items[index].requests)]
        then = [task.score(index, self._replies) for index in recorded]
        if recorded and against_items(rule, then, [now[index] for index in recorded]) != "agrees":
            return False
        later = [now[index] for index in now.keys() - set(recorded)]
        if self._passed_early(rule) and against_other_items(rule, then, later) != "agrees":
            return False
        return rule.floor is None or drop_between(rule, rule.floor, mean_score([*now.values()])) <= EPSILON

    def _doubt(self, task: Task, scores: Sequence[Score]) -> Finding | None:
        rule, now = task.rule, mean_score(scores)
        who = f"The incumbent (version {self._version.version})" if self._version else "The conversion's source"
        said = f"{who} scores {show_score(rule, now)} on {rule.name}"
        fix = f"Look at the engine, the host and the suite. {FLOORS_ALONE}"
        agreement, then = self._agreement(task, scores)
        if agreement == "contradicts":
            return hold(
                "baseline-implausible", f"{said}, and scored {show_score(rule, then)} when it was promoted.", fix
            )
        if agreement == "agrees" or rule.floor is None:
            return None
        short, said = drop_between(rule, rule.floor, now), f"{said}, where {show_score(rule, rule.floor)} is asked for."
        if self._version and short > EPSILON:
            return hold("baseline-below-floor", said, fix)
        if short > rule.margin + EPSILON:  # Nothing has shown that a source reaches the floor.
            return hold("source-below-floor", said, fix)
        return None

    def _agreement(self, task: Task, scores: Sequence[Score]) -> tuple[Agreement, float]:
        """The items may have been edited since, so a gap is settled by scoring its old replies as today's are."""
        rule, now = task.rule, mean_score(scores)
        recorded = self._version.scores.get(rule.identity) if self._version and not self._passed_early(rule) else None
        if recorded is not None:
            by_score = against_score(rule, recorded, now, rule.items)
            if by_score == "agrees" or not self._replies:
                return by_score, recorded
        answered = [n for n, item in enumerate(task.items) if all(r.key in self._replies for r in item.requests)]
        if not answered:
            return "unclear", now
        then = [task.score(index, self._replies) for index in answered]
        agreement = against_items(rule, then, [scores[index] for index in answered])
        later = [scores[index] for index in set(range(rule.items)).difference(answered)]
        of_later = against_other_items(rule, then, later) if self._passed_early(rule) else "unclear"
        if of_later == "contradicts" or (agreement == of_later == "agrees" and len(answered) >= LEAST_ITEMS):
            return of_later, mean_score(then)
        # Agreement on some of the items does not explain a score under the floor on the rest.
        return "unclear" if agreement == "agrees" and len(answered) < rule.items else agreement, mean_score(then)


Until = Callable[[Tally, Record], Enough]
"""How far a baseline is asked."""
