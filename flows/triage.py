"""Does this checkpoint fit, does it work, and is it good?"""

from dataclasses import replace

from prefect import flow

from dropgate.engine.server.process import Launch
from dropgate.errors import InfrastructureError
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.drift.trace import stored_trace
from dropgate.orchestration.dispatch import movable
from dropgate.outcome.run import Outcome
from dropgate.pipeline.request import Approval, Job, plan_job
from dropgate.pipeline.run import Run
from dropgate.pipeline.stages.baseline import Baseline, baseline, on_slots_engine
from dropgate.pipeline.stages.converting import SourceResults, convert, reference
from dropgate.pipeline.stages.fitting import dry_boot, fit
from dropgate.pipeline.stages.inspection import Inspection, inspect, resolve
from dropgate.pipeline.stages.plausibility import Until
from dropgate.pipeline.stages.preparation import prepare, pull, scan
from dropgate.pipeline.stages.routing import route
from dropgate.pipeline.stages.trial import boot, drift, evaluate, probe, record, resume
from dropgate.pipeline.stages.turns import no_items, until_decided, until_vouched
from dropgate.pipeline.sweep.screening import screen

MOST_ROUNDS = 5


@flow(name="triage", flow_run_name="{model}", persist_result=False)
@movable
def triage(
    model: str,
    slot: str | None = None,
    suite: str | None = None,
    promote: bool = True,
    fresh: bool = False,
    vllm_args: list[str] | None = None,
    base: bool = False,
    quantize: str | None = None,
    tags: dict[str, str] | None = None,
    wait: bool = False,
    adopt: bool = False,
    here: bool = False,
    approved: Approval | None = None,
    screen_only: bool = False,
    budget_hours: float | None = None,
) -> Outcome:
    """A failing model is a completed run; only a fault on our side fails the flow. With `wait`, a pass waits for
    approval. `here` keeps the run on the host that took it. `tags` go on the MLflow run. A sweep's search gives the
    last two: stop once a conversion's drift is known, and hold the card no longer than this."""
    parameters = dict(locals())
    for _ in range(MOST_ROUNDS):
        if not (outcome := judge(on_slots_engine(plan_job(**parameters)).exactly())).overtaken:
            return outcome
        parameters = outcome.again()
    message = f"It passed {MOST_ROUNDS} times, and each time the incumbent or the terms changed before its promotion."
    raise InfrastructureError(message, "Does something keep writing to a file that the suite's tasks name?")


def judge(job: Job) -> Outcome:
    with Run(job) as run:
        source = run.stage(resolve, job.reference)
        inspection = run.stage(inspect, source, job.settings)
        if job.may_move:
            run.stage(route, inspection, job.settings, run.registry)
        fitted = run.stage(fit, inspection, job.settings)
        if job.settings.dry_boots:
            fitted = run.stage(dry_boot, inspection, job.settings)
        workload = run.stage(prepare, job, inspection, fitted)
        run.bench.expect(job.settings.engine, job.settings.machine)
        run.stage(pull, inspection)
        launch = as_it_is = run.stage(scan, job, inspection, fitted, workload)
        if fitted.recipe:
            launch = run.stage(convert, job, inspection, fitted, as_it_is, workload, run.bench)
            if job.screens:
                run.stage(screen, job, as_it_is, launch, workload, run.bench)
        take_turns(run, job, inspection, as_it_is if fitted.recipe else None, launch, workload)
    # Leaving the block ran the last two stages, verdict and promote, however it was left.
    return run.outcome


def take_turns(
    run: Run, job: Job, inspection: Inspection, source: Launch | None, launch: Launch, workload: Workload
) -> None:
    """The candidate has the card first. Its source and the incumbent follow, if they lack answers that are needed."""

    def ask_source(until: Until | None) -> SourceResults:
        if source is None:
            return SourceResults()
        return run.stage(reference, job, inspection, source, workload, run.registry, run.bench, until)

    def ask_incumbent(until: Until | None) -> Baseline:
        return run.stage(baseline, job, inspection, launch, workload, run.registry, run.bench, until)

    def account_for_the_fail() -> None:
        if original.pending and stored_trace(trial.evidence):
            run.stage(drift, replace(trial, reference=ask_source(no_items)), run.bench)
        if incumbent.awaited:
            ask_incumbent(until_vouched(trial))

    original, incumbent = ask_source(None), ask_incumbent(None)
    trial = run.stage(boot, job, inspection, launch, workload, incumbent, original, run.registry, run.bench)
    with run.before_a_fail(account_for_the_fail):
        if source:
            run.stage(drift, trial, run.bench)
        run.stage(probe, trial, run.bench)
        run.stage(evaluate, job, trial, run.registry, run.bench)
        if trial.awaits and trial.tally.gate.settled:  # So that it need not be booted again.
            run.stage(record, trial, run.bench)
        if original.pending:
            original = ask_source(until_decided(job, trial, source=True))
            trial = run.stage(resume, job, trial, incumbent, original, run.bench)
            run.stage(drift, trial, run.bench)
            run.stage(evaluate, job, trial, run.registry, run.bench)
    if incumbent.awaited:
        incumbent = ask_incumbent(until_decided(job, trial, source=False))
        trial = run.stage(resume, job, trial, incumbent, original, run.bench)
        run.stage(evaluate, job, trial, run.registry, run.bench)
    run.stage(record, trial, run.bench)
