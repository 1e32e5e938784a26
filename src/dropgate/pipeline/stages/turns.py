"""Carries out the schedule: the candidate's stages after its boot, and the turns of baselines that lack answers."""

from collections.abc import Callable
from dataclasses import replace

from dropgate.engine.server.process import Launch
from dropgate.evaluation.runner.loop import Enough, Tally
from dropgate.findings import verdict_of
from dropgate.pipeline.schedule import Stage, State, Turn, next_turn
from dropgate.pipeline.stage_runner import StageRunner
from dropgate.pipeline.stages.baseline import baseline
from dropgate.pipeline.stages.gating import gate_for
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
    return State(
        done=tuple(done),
        converted=converted,
        source_pending=trial.source.pending,
        incumbent_pending=bool(trial.incumbent.awaited),
        answered=trial.tally.gate.settled,
        traced=run.ended and trial.source.pending and trial.model.cached_trace() is not None,
        ended=verdict_of(run.outcome.findings) if run.ended else None,
    )


def _until(turn: Turn, trial: Trial) -> Until:
    if turn.how_far == "decided":
        return _until_decided(trial, is_source=turn.stage == "reference")
    return _until_trusted(trial) if turn.how_far == "trusted" else lambda *_: lambda: True


def _until_decided(trial: Trial, *, is_source: bool) -> Until:
    """Until the candidate's answers so far fail against it. A pass rests on a whole baseline, which can be checked
    against its record."""

    def until(theirs: Tally, record: Record) -> Enough:
        sides = [trial.incumbent, trial.source]
        sides[is_source] = replace(sides[is_source], scores=theirs.scores_by_task(), awaited=())
        gate = gate_for(trial.lineup, trial.tally.workload, trial.model.cache, *sides)
        for step, score in trial.tally.scores.items():
            gate.add(*step, score)
        heard, sound = 0, _now_and_then(theirs, lambda: record.looks_sound(theirs, theirs.workload.tasks))

        def enough() -> bool:
            nonlocal heard
            for name, index in theirs.gate.order[heard : theirs.gate.items_counted]:
                gate.add_theirs((name, is_source), index, theirs.scores[name, index])
            heard = theirs.gate.items_counted
            return gate.failed and sound()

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
