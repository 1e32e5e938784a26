"""Does this checkpoint fit, does it work, and is it good?"""

from prefect import flow

from dropgate.errors import InfrastructureError
from dropgate.fleet.dispatch import movable
from dropgate.outcome.run import Outcome
from dropgate.pipeline.baseline import baseline, on_slots_engine
from dropgate.pipeline.converting import SourceResults, convert, reference
from dropgate.pipeline.fitting import dry_boot, fit
from dropgate.pipeline.inspection import inspect, resolve
from dropgate.pipeline.job import Approval, Job, plan_job
from dropgate.pipeline.preparation import prepare, pull, scan
from dropgate.pipeline.routing import route
from dropgate.pipeline.run import Run
from dropgate.pipeline.screening import screen
from dropgate.pipeline.trial import boot, drift, evaluate, probe, record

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
        run.stage(pull, inspection)
        launch = as_it_is = run.stage(scan, job, inspection, fitted, workload)
        original = SourceResults()
        if fitted.recipe:
            launch = run.stage(convert, job, inspection, fitted, as_it_is, workload, run.bench)
            if job.screens:
                run.stage(screen, job, as_it_is, launch, workload, run.bench)
            original = run.stage(reference, job, inspection, as_it_is, workload, run.registry, run.bench)
        incumbent = run.stage(baseline, job, inspection, launch, workload, run.registry, run.bench)
        trial = run.stage(boot, job, inspection, launch, workload, incumbent, original, run.registry, run.bench)
        if fitted.recipe:
            run.stage(drift, trial, run.bench)
        run.stage(probe, trial, run.bench)
        run.stage(evaluate, job, trial, run.registry, run.bench)
        run.stage(record, trial, run.bench)
    # Leaving the block ran the last two stages, verdict and promote, however it was left.
    return run.outcome
