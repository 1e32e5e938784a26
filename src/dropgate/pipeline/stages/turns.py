"""Carries out the schedule: the candidate's stages after its boot, and the turns of baselines that lack answers."""

from collections.abc import Callable
from dataclasses import replace

from dropgate.engine.server.process import Launch
from dropgate.evaluation.runner.loop import Enough, Tally
from dropgate.findings import verdict_of
from dropgate.gate.suite import Side
from dropgate.pipeline.schedule import Stage, State, Turn, next_turn
from dropgate.pipeline.stage_runner import StageRunner
from dropgate.pipeline.stages.baseline import baseline
from dropgate.pipeline.stages.gating import gate_for
from dropgate.pipeline.stages.lead import leading
from dropgate.pipeline.stages.plausibility import Record, Until
from dropgate.pipeline.stages.source import reference
from dropgate.pipeline.stages.trial import Trial, drift, evaluate, probe, record, resume

CANDIDATES_STAGES = {"drift": drift, "probe": probe, "evaluate": evaluate, "record": record}
LOOK_AGAIN_AT = 1.25


def take_turns(run: StageRunner, trial: Trial, source: Launch | None) -> None:
    done: list[Stage] = ["boot"]
    while turn := next_turn(_state(run, trial, done, converted=source is not None)):
        done.append(turn.stage)
        if run.ended:  # What is left is short, and makes the fail stand.
            trial.bench.lease.lift_budget()
        if turn.stage == "reference" and source:
            trial = replace(trial, source=run.attempt(reference, trial.lineup, source, _until(turn, trial)))
        elif turn.stage == "baseline":
            trial = replace(trial, incumbent=run.attempt(baseline, trial.lineup, _until(turn, trial)))
        elif turn.stage == "resume":
            trial = run.attempt(resume, trial)
        else:
            run.attempt(CANDIDATES_STAGES[turn.stage], trial)
    run.leave_if_ended()


def _state(run: StageRunner, trial: Trial, done: list[Stage], *, converted: bool) -> State:
    lacking = {} if run.ended else trial.tally.gate.lacking
    return State(
        done=tuple(done),
        converted=converted,
        source_pending=trial.source.pending or "source" in lacking,
        incumbent_pending=trial.incumbent.pending or "incumbent" in lacking,
        answered=trial.tally.gate.settled or not (trial.incumbent.pending or trial.source.pending),
        traced=run.ended and trial.source.pending and trial.model.cached_trace() is not None,
        ended=verdict_of(run.outcome.findings) if run.ended else None,
    )


def _until(turn: Turn, trial: Trial) -> Until:
    if turn.how_far == "decided":
        return until_decided(trial, "source" if turn.stage == "reference" else "incumbent")
    return _until_trusted(trial) if turn.how_far == "trusted" else lambda *_: lambda: True


def until_decided(trial: Trial, side: Side) -> Until:
    """Until the candidate's answers so far give a verdict against it, or it is well ahead of them. Either way it goes
    on until it looks sound, or to the end, where it can be checked against its record."""

    def until(theirs: Tally, record: Record) -> Enough:
        sides, workload = {"incumbent": trial.incumbent, "source": trial.source}, trial.tally.workload
        sides[side] = replace(sides[side], scores=theirs.scores_by_task())
        gate = gate_for(trial.lineup, workload, trial.model.cache, sides["incumbent"], sides["source"], side)
        for (name, index), score in trial.tally.scores.items():
            task = workload.tasks[name]
            if side == "source" or not task.rule.head_to_head or (task.rivals and task.rivals[index] is not None):
                gate.add(name, index, score)  # A judge has yet to see the others.
        heard, sound = 0, _now_and_then(theirs, lambda: record.can_be_used(theirs))
        reached = trial.tally.gate.items_counted
        is_well_ahead = leading(trial.bench, theirs.gate, gate, lambda: gate.items_counted >= reached)

        def enough() -> bool:
            nonlocal heard
            for step in theirs.gate.order[heard : theirs.gate.items_counted]:
                gate.add_theirs(side, *step, theirs.scores[step])
            heard = theirs.gate.items_counted
            return (is_well_ahead() or gate.is_done_with(side)) and sound()

        return enough

    return until


def _until_trusted(trial: Trial) -> Until:
    """For a candidate that has failed by itself: until the incumbent has shown that the engine works, and that the
    floors which were missed can be reached. What it has answered before may do."""
    missed = [result.name for result in trial.tally.gate.results() if result.cause == "below-floor"]

    def until(theirs: Tally, record: Record) -> Enough:
        if theirs.replies and not missed:
            return lambda: True
        return _now_and_then(theirs, lambda: record.looks_sound(theirs, missed or theirs.workload.tasks))

    return until


def _now_and_then(tally: Tally, test: Callable[[], bool]) -> Enough:
    """The test reads every score, so it waits for a share more of them."""
    next_at, passed = 0.0, False

    def enough() -> bool:
        nonlocal next_at, passed
        if not passed and len(tally.scores) >= next_at:
            next_at, passed = LOOK_AGAIN_AT * len(tally.scores), test()
        return passed

    return enough
