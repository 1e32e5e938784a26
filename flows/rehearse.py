"""Does the slot's incumbent still behave on another engine, driver or set of flags?"""

from prefect import flow

from dropgate.orchestration.dispatch import movable
from dropgate.outcome.run import Outcome
from dropgate.pipeline.rehearsal import soaking
from dropgate.pipeline.rehearsal.stages import before, drift, fetch, plan_rehearsal, restack
from dropgate.pipeline.run import Run
from dropgate.pipeline.stages.converting import SourceResults
from dropgate.pipeline.stages.fitting import dry_boot, fit
from dropgate.pipeline.stages.preparation import prepare
from dropgate.pipeline.stages.routing import route
from dropgate.pipeline.stages.trial import boot, evaluate, forget_rehearsal, probe, record


@flow(name="rehearse", flow_run_name="rehearse {slot}", persist_result=False)
@movable
def rehearse(
    slot: str,
    vllm_version: str | None = None,
    vllm_args: list[str] | None = None,
    soak: str | None = None,
    here: bool = False,
) -> Outcome:
    """`soak` is a duration such as 48h. A pass waits for `promote`."""
    rehearsal = plan_rehearsal(slot, vllm_version, vllm_args, soak, here).exactly()
    job = rehearsal.job
    with Run(job) as run:
        inspection = run.stage(fetch, rehearsal, run.registry)
        if job.may_move:
            run.stage(route, inspection, job.settings)
        fitted = run.stage(fit, inspection, job.settings)
        if job.settings.dry_boots:
            fitted = run.stage(dry_boot, inspection, job.settings)
        workload = run.stage(prepare, job, inspection, fitted)
        launch = run.stage(restack, rehearsal, inspection, fitted, workload)
        old = run.stage(before, rehearsal, workload, run.registry, run.bench)
        trial = run.stage(
            boot, job, inspection, launch, workload, old.baseline, SourceResults(), run.registry, run.bench
        )
        run.stage(drift, job, trial, old, run.bench)
        run.stage(probe, trial, run.bench)
        run.stage(evaluate, job, trial, run.registry, run.bench)
        if rehearsal.soak_s:
            run.stage(soaking.soak, job, trial, old, rehearsal.soak_s, run.report, run.bench)
        run.stage(record, trial, run.bench)
    forget_rehearsal(run.outcome.evidence)
    return run.outcome
