"""What is kept of a tally: each item's result, and each task's."""

from collections.abc import Iterator, Mapping, Sequence

from dropgate.evaluation.flips import question_of
from dropgate.evaluation.items import PROMPT_TAIL, ItemResult
from dropgate.evaluation.runner.loop import Tally
from dropgate.gate.slices import SlicedItem, with_slices
from dropgate.gate.task import UNASKED, Score, TaskResult


def item_results(tally: Tally, baseline: Mapping[str, Sequence[Score]] | None = None) -> Iterator[ItemResult]:
    for name, index in sorted(tally.gate.counted):
        task = tally.workload.tasks[name]
        item, marks = task.items[index], task.marks(index, tally.replies) if task.judge else ()
        yield ItemResult(
            task=name,
            item=item.id,
            document=item.document_hash,
            score=tally.scores[name, index],
            baseline=theirs.value if (theirs := _theirs(baseline, name, index)) else None,
            prompt=item.requests[0].prompt[-PROMPT_TAIL:],
            asked="" if (asked := question_of(item.requests[0])) == item.requests[0].prompt[-PROMPT_TAIL:] else asked,
            target=item.target[:PROMPT_TAIL],
            replies={request.key: tally.replies[request.key] for request in item.requests},
            slices=dict(item.slices),
            answers=item.question.answers
            if item.question and item.question.answers != (item.target[:PROMPT_TAIL],)
            else (),
            json_schema=item.question.schema if item.question else "",
            demand=item.question.demand if item.question else "",
            decimal_comma=bool(item.question and item.question.decimal_comma),
            verdicts=tuple(reason for mark in marks for reason in mark.reasons),
        )


def task_results(tally: Tally, baseline: Mapping[str, Sequence[Score]] | None = None) -> list[TaskResult]:
    """The gate's, broken down by slice."""
    results = tally.gate.results()
    rows: dict[str, list[SlicedItem]] = {name: [] for name in tally.workload.tasks}
    compared = {result.name for result in results if result.baseline_score is not None}
    for name, index in tally.gate.counted:
        theirs = _theirs(baseline, name, index) if name in compared else None
        rows[name].append((tally.workload.tasks[name].items[index].slices, tally.scores[name, index], theirs))
    return [with_slices(result, rows[result.name]) for result in results]


def _theirs(baseline: Mapping[str, Sequence[Score]] | None, name: str, index: int) -> Score | None:
    return baseline[name][index] if baseline and name in baseline and baseline[name][index] is not UNASKED else None
