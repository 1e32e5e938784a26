"""Does the slot's incumbent still behave on another engine, driver or set of flags?"""

from prefect import flow

from dropgate.orchestration.dispatch import movable
from dropgate.outcome.run import Outcome
from dropgate.pipeline.bench_run import running
from dropgate.pipeline.rehearsal import soaking
from dropgate.pipeline.rehearsal.stages import (
    before,
    drift,
    evaluate_in_turns,
    fetch,
    forget_rehearsal,
    plan_rehearsal,
    restack,
)
from dropgate.pipeline.stages.baseline import Baseline, Lineup
from dropgate.pipeline.stages.fitting import dry_boot, fit
from dropgate.pipeline.stages.preparation import prepare
from dropgate.pipeline.stages.routing import route
from dropgate.pipeline.stages.trial import boot, probe, record


@flow(name="rehearse", flow_run_name="rehearse {slot}", persist_result=False)
@movable
def rehearse(
    slot: str,
    vllm_version: str | None = None,
    vllm_args: list[str] | None = None,
    soak: str | None = None,
    here: bool = False,
    whole: bool = False,
) -> Outcome:
    """`soak` is a duration such as 48h. `whole` turns early stopping off. A pass waits for `promote`."""
    rehearsal = plan_rehearsal(slot, vllm_version, vllm_args, soak, here, whole).exactly()
    job = rehearsal.job
    with running(job) as (run, context):
        inspection = run.stage(fetch, rehearsal, context.registry)
        if job.may_move:
            run.stage(route, inspection, job.settings)
        fitted = run.stage(fit, inspection, job.settings)
        if job.settings.dry_boots:
            fitted = run.stage(dry_boot, inspection, job.settings)
        workload = run.stage(prepare, job, inspection, fitted)
        launch = run.stage(restack, rehearsal, inspection, fitted, workload)
        old = run.stage(before, rehearsal, workload, context)
        trial = run.stage(boot, Lineup(context, inspection, launch, workload), old.baseline, Baseline())
        run.stage(drift, trial, old)
        run.stage(probe, trial)
        trial = evaluate_in_turns(run, rehearsal, trial)
        if rehearsal.soak_s:
            run.stage(soaking.soak, trial, old, rehearsal.soak_s, run.report)
        run.stage(record, trial)
    forget_rehearsal(run.outcome.evidence)
    return run.outcome
