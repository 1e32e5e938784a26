"""What the models that this host has judged scored on each item, for the sequential tests."""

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


def keep_scores(tally: Tally, cache: ResponseCache) -> None:
    for name, task in tally.workload.tasks.items():
        scores = [tally.scores.get((name, index)) for index in range(task.rule.items)]
        if can_forecast(task.rule) and not task.rule.head_to_head and None not in scores:
            scores_seen = _score_cache(task)
            kept = (scores_seen.recall(NOTE, _Scores) or _Scores()).by_evidence
            kept = kept | {cache.key: tuple(score.value for score in scores if score)}
            scores_seen.keep_note(NOTE, _Scores(by_evidence=dict([*kept.items()][-KEPT_RUNS:])).model_dump_json())


def earlier_for(cache: ResponseCache, task: Task, side: str, theirs: Sequence[Score] | None) -> Earlier | None:
    """For testing a candidate against a side, whose scores are None if it is awaited. The first answer is kept with the
    candidate's replies: a repeat then stops where the first run did, and is no second chance of a wrong stop."""
    scores_seen = _score_cache(task)
    if pinned := cache.recall(name := f"{side} {scores_seen.key}", _Pinned):
        return pinned.earlier
    earlier = None
    if theirs is not None:
        known, kept = (
            tuple(score.value for score in theirs),
            (scores_seen.recall(NOTE, _Scores) or _Scores()).by_evidence,
        )
        earlier = Earlier.of([values for key, values in kept.items() if key != cache.key and values != known])
    cache.keep_note(name, _Pinned(earlier=earlier).model_dump_json())
    return earlier


def _score_cache(task: Task) -> ResponseCache:
    return ResponseCache(f"task-{fingerprint(task.rule.identity, [item.requests[0].key for item in task.items])[:32]}")
