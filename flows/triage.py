"""Does this checkpoint fit, does it work, and is it good?"""

from typing import Any

from prefect import flow
from pydantic.json_schema import SkipJsonSchema

from dropgate.errors import InfrastructureError
from dropgate.orchestration.dispatch import movable
from dropgate.outcome.run import Outcome
from dropgate.pipeline.bench_run import running
from dropgate.pipeline.head_start import HeadStart
from dropgate.pipeline.request import Approval, TriageRequest, plan_job
from dropgate.pipeline.stages.baseline import Baseline, Lineup, baseline, on_slots_engine
from dropgate.pipeline.stages.converting import convert
from dropgate.pipeline.stages.fitting import dry_boot, fit
from dropgate.pipeline.stages.preparation import prepare, pull, scan
from dropgate.pipeline.stages.routing import route
from dropgate.pipeline.stages.source import reference
from dropgate.pipeline.stages.trial import boot
from dropgate.pipeline.stages.turns import take_turns
from dropgate.pipeline.sweep.screening import screen

MOST_ROUNDS = 5


def judge(start: HeadStart) -> Outcome:
    job = on_slots_engine(start.job)
    with running(job) as (run, context):
        source = run.stage(start.resolve)
        inspection = run.stage(start.inspect, source, job.settings)
        if job.may_move:
            run.stage(route, inspection, job.settings, context.registry)
        fitted = run.stage(fit, inspection, job.settings)
        if job.settings.dry_boots:
            fitted = run.stage(dry_boot, inspection, job.settings)
        workload = run.stage(prepare, job, inspection, fitted)
        context.bench.expect(job.settings.engine, job.settings.machine)
        run.stage(pull, inspection)
        launch = unconverted = run.stage(scan, job, inspection, fitted, workload)
        if fitted.recipe:
            launch = run.stage(convert, job, inspection, fitted, unconverted, workload, context.bench)
            if job.screens:
                run.stage(screen, job, unconverted, launch, workload, context.bench)
        lineup = Lineup(context, inspection, launch, workload)
        original = run.stage(reference, lineup, unconverted) if fitted.recipe else Baseline()
        incumbent = run.stage(baseline, lineup)
        trial = run.stage(boot, lineup, incumbent, original)
        take_turns(run, trial, unconverted if fitted.recipe else None)  # probe, evaluate, and any baseline's turn
    return run.outcome  # Leaving the block ran the last two stages, verdict and promote.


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
    whole: bool = False,
    head_start: SkipJsonSchema[Any] = None,
) -> Outcome:
    """A failing model is a completed run; only a fault on our side fails the flow. With `wait`, a pass waits for
    approval. `whole` turns early stopping off. `here` keeps the run on the host that took it. `tags` go on the MLflow
    run. A sweep's search gives `screen_only`, to stop once a conversion's drift is known, and `budget_hours`, the most
    time on the GPUs."""
    given = {name: value for name, value in locals().items() if name in TriageRequest.model_fields}
    # The command line has planned the job already, and begun it.
    start = head_start if isinstance(head_start, HeadStart) else HeadStart(plan_job(TriageRequest(**given)))
    for _ in range(MOST_ROUNDS):
        if not (outcome := judge(start)).overtaken:
            return outcome
        start = HeadStart(plan_job(TriageRequest(**outcome.again())))
    message = f"It passed {MOST_ROUNDS} times, and each time the incumbent or the slot changed before its promotion."
    raise InfrastructureError(message, "Does something keep writing to a file that the suite's tasks name?")
