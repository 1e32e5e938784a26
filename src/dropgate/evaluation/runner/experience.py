"""What the models that this host has judged scored on each item, for the gate's bets."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.scorers.scoring import Task
from dropgate.gate.expectation import Earlier
from dropgate.gate.forecast import can_forecast
from dropgate.gate.task import Score
from dropgate.runtime.values import Frozen, fingerprint

KEPT_RUNS = 8
NOTE = "scores"


class _Scores(Frozen):
    format: Literal[1] = 1
    by_evidence: dict[str, tuple[float, ...]] = Field(default_factory=dict)


class _Pinned(Frozen):
    format: Literal[1] = 1
    earlier: Earlier | None


def keep_scores(tally: Tally, evidence: ResponseCache) -> None:
    for name, task in tally.workload.tasks.items():
        scores = [tally.scores.get((name, index)) for index in range(task.rule.items)]
        if can_forecast(task.rule) and not task.rule.head_to_head and None not in scores:
            shelf = _shelf(task)
            kept = (shelf.recall(NOTE, _Scores) or _Scores()).by_evidence
            kept = kept | {evidence.key: tuple(score.value for score in scores if score)}
            shelf.keep_note(NOTE, _Scores(by_evidence=dict([*kept.items()][-KEPT_RUNS:])).model_dump_json())


def earlier_for(evidence: ResponseCache, task: Task, side: str, theirs: Sequence[Score] | None) -> Earlier | None:
    """For a candidate's bets against a side, whose scores are None if it is awaited. The first answer is kept with the
    candidate's replies: a repeat then stops where the first run did, and is no second chance of a wrong stop."""
    shelf = _shelf(task)
    if pinned := evidence.recall(name := f"{side} {shelf.key}", _Pinned):
        return pinned.earlier
    earlier = None
    if theirs is not None:
        known, kept = tuple(score.value for score in theirs), (shelf.recall(NOTE, _Scores) or _Scores()).by_evidence
        earlier = Earlier.of([values for key, values in kept.items() if key != evidence.key and values != known])
    evidence.keep_note(name, _Pinned(earlier=earlier).model_dump_json())
    return earlier


def _shelf(task: Task) -> ResponseCache:
    return ResponseCache(f"task-{fingerprint(task.rule.identity, [item.requests[0].key for item in task.items])[:32]}")
