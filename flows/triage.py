"""Does this checkpoint fit, does it work, and is it good?"""

from prefect import flow

from dropgate.engine.bench import Bench
from dropgate.pipeline.baseline import baseline
from dropgate.pipeline.converting import Reference, convert, reference
from dropgate.pipeline.fitting import fit
from dropgate.pipeline.inspection import inspect, resolve
from dropgate.pipeline.job import plan_job
from dropgate.pipeline.preparation import prepare, pull, scan
from dropgate.pipeline.run import Run
from dropgate.pipeline.trial import boot, drift, evaluate, probe
from dropgate.registry.outcome import Outcome


@flow(name="triage", flow_run_name="{model}", persist_result=False)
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
) -> Outcome:
    """A failing model is a completed run. Only a fault on our side fails the flow. `tags` go on the MLflow run."""
    job = plan_job(
        model,
        slot=slot,
        suite=suite,
        promote=promote,
        fresh=fresh,
        vllm_args=vllm_args,
        base=base,
        quantize=quantize,
        tags=tags,
    )
    with Run(job) as run, Bench(run.folder) as bench:
        source = run.stage(resolve, job.reference)
        inspection = run.stage(inspect, source, job.brief)
        fitted = run.stage(fit, inspection, job.brief)
        workload = run.stage(prepare, job, inspection, fitted)
        run.stage(pull, inspection)
        launch = as_it_is = run.stage(scan, job, inspection, fitted, workload)
        original = Reference()
        if fitted.recipe:
            launch = run.stage(convert, job, inspection, fitted, as_it_is, workload, bench)
            original = run.stage(reference, job, inspection, as_it_is, workload, bench)
        incumbent = run.stage(baseline, job, inspection, launch, workload, run.registry, bench)
        trial = run.stage(boot, job, inspection, launch, workload, incumbent, original, bench)
        if fitted.recipe:
            run.stage(drift, trial, bench)
        run.stage(probe, trial, bench)
        run.stage(evaluate, job, trial, bench)
    # Leaving the block ran the last two stages, verdict and promote, however it was left.
    return run.outcome
