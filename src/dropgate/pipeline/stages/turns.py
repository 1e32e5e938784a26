"""How far a baseline is asked, once the candidate has had its first turn on the card.

These rules say only who is asked what, and when. The verdict is the gate's, which counts items in one order however
they were gathered.
"""

from collections.abc import Callable
from dataclasses import replace

from dropgate.evaluation.runner.loop import Enough, Tally
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.gating import gate_for
from dropgate.pipeline.stages.plausibility import Record, Until
from dropgate.pipeline.stages.trial import Trial

LOOK_AGAIN_AT = 1.25


def until_decided(job: Job, trial: Trial, *, source: bool) -> Until:
    """Until the candidate's answers so far fail against it. A pass rests on a whole baseline, which can be held to
    its record."""

    def until(theirs: Tally, record: Record) -> Enough:
        baseline, reference, scores = trial.baseline, trial.reference, theirs.scores_by_task()
        if source:
            reference = replace(reference, scores=scores, awaited=())
        else:
            baseline = replace(baseline, scores=scores, awaited=())
        gate = gate_for(job, trial.launch, trial.tally.workload, trial.evidence, baseline, reference)
        for step, score in trial.tally.scores.items():
            gate.add(*step, score)
        heard, sound = 0, _now_and_then(theirs, lambda: record.vouches(theirs, theirs.workload.tasks))

        def enough() -> bool:
            nonlocal heard
            for name, index in theirs.gate.order[heard : theirs.gate.items_counted]:
                gate.add_theirs((name, source), index, theirs.scores[name, index])
            heard = theirs.gate.items_counted
            return gate.failed and sound()

        return enough

    return until


def until_vouched(trial: Trial) -> Until:
    """For a candidate that has failed by itself: until the incumbent has shown that the engine works, and that the
    floors which were missed can be reached. What it has answered before may do."""
    missed = [result.name for result in trial.tally.gate.results() if result.cause == "below-floor"]

    def until(theirs: Tally, record: Record) -> Enough:
        if theirs.replies and not missed:
            return lambda: True
        return _now_and_then(theirs, lambda: record.vouches(theirs, missed or theirs.workload.tasks))

    return until


def no_items(_: Tally, __: Record) -> Enough:
    return lambda: True


def _now_and_then(tally: Tally, test: Callable[[], bool]) -> Enough:
    """The test reads every score, so it waits for a share more of them."""
    next_at, passed = 0.0, False

    def enough() -> bool:
        nonlocal next_at, passed
        if not passed and len(tally.scores) >= next_at:
            next_at, passed = LOOK_AGAIN_AT * len(tally.scores), test()
        return passed

    return enough
