"""A comparison of two runs, as the report that a run has."""

from collections.abc import Iterator, Mapping

from dropgate.compare.comparison import Comparison
from dropgate.evaluation.flips import MOST_FLIPS, Flip, in_turn, shown
from dropgate.evaluation.items import ItemResult
from dropgate.evaluation.logs.samples import Side
from dropgate.outcome.parts import Course, Identity, Scores
from dropgate.outcome.run import Outcome
from dropgate.registry.store import Registry
from dropgate.reports.report import render

Sides = Mapping[str, Side]


def comparison_page(baseline_id: str, candidate_id: str, baseline: Sides, candidate: Sides, result: Comparison) -> str:
    theirs, ours = map(Registry().runs.outcome, (baseline_id, candidate_id))
    known = ours.model_dump(include={"kind", "model", "slot", "suite", "engine", "host", "gpu", "started_s", "run_id"})
    outcome = Outcome(**known, command=f"dropgate compare {baseline_id} {candidate_id}").having(
        Identity(commit=ours.commit, digest=ours.digest, candidate=ours.candidate),
        Course(stage="compare", findings=result.findings),
        Scores(tasks=result.tasks, overall=result.overall),
    )
    outcome = outcome.concluded(result.verdict).model_copy(update={"reason": result.reason})
    return render(outcome, in_turn(_flips(baseline, candidate, result))[:MOST_FLIPS], baseline=theirs.title)


def _flips(baseline: Sides, candidate: Sides, result: Comparison) -> Iterator[Flip]:
    for task in (task for task in result.tasks if not task.relative):
        other = baseline.get(task.name) or next(iter(baseline.values()))  # Two single tasks may be named anything.
        for change, items in (("lost", result.flips[task.name].lost), ("won", result.flips[task.name].gained)):
            for ours, theirs in ((candidate[task.name].stored[item], other.stored[item]) for item in items):
                question = ours.asked or theirs.asked or ours.prompt
                yield Flip(
                    task.name, ours.item, change, "baseline", question, ours.target, _reply(theirs), _reply(ours)
                )


def _reply(item: ItemResult) -> str:
    return shown(next(iter(item.replies.values())).text) or f"score {item.score.value:g}"
