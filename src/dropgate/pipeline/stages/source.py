"""A conversion's source as a model to evaluate, and the stage reference, which gives its results."""

from dataclasses import replace
from functools import partial

from dropgate.config.flags import Flags
from dropgate.engine.server.process import Launch
from dropgate.errors import BootRefusedError
from dropgate.evaluation import items
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.results import item_results
from dropgate.evaluation.runner.loop import never
from dropgate.findings import Staged, hold, warn
from dropgate.pipeline.model_eval import Bootable, look_up, on_bench
from dropgate.pipeline.request import Job
from dropgate.pipeline.shared_replies import sharing
from dropgate.pipeline.stages.baseline import Baseline, Lineup, as_far_as
from dropgate.pipeline.stages.placement import launch_of
from dropgate.pipeline.stages.plausibility import Record, Until

KERNEL_FLAGS = ("--linear-backend", "--moe-backend")
SOURCE_LOG = "source_engine.log"


def launch_of_source(job: Job, source: Launch, workload: Workload) -> Launch | None:
    """As it is if the bench holds that, and otherwise in FP8. None if neither fits."""
    plain = source.candidate.flags.without(*(flag for flag in KERNEL_FLAGS if flag not in job.settings.flags))
    for flags in (plain, plain | Flags.of(quantization="fp8")):
        candidate = source.candidate.model_copy(update={"flags": flags})
        launch = launch_of(candidate, source.checkpoint, job.settings, workload)
        if launch.plan is None or launch.plan.fits:
            return launch
    return None


def reference(lineup: Lineup, source: Launch, until: Until | None = None) -> Staged[Baseline]:
    """With no `until` it is only looked up, unless in a sweep, where its answers serve every variant."""
    job, registry, bench, workload = lineup.context.job, lineup.context.registry, lineup.context.bench, lineup.workload
    if (launch := launch_of_source(job, source, workload)) is None:
        message = "The source does not fit this bench even in FP8, so the conversion is not compared with it."
        return Staged(Baseline(), "none", (hold("no-reference", message, "Triage it on larger GPUs."),))
    notice = "Booting the source, which the conversion is compared with."
    model = on_bench(bench, Bootable(launch, lineup.inspection.rendering), SOURCE_LOG, notice)
    record = Record(registry, None)
    model.sharing, tally = partial(sharing, job, registry), record.to_ask_again(look_up(model.cache, workload))
    if until is None and not job.in_sweep:
        key, is_usable = model.cache.key, record.can_be_used(tally)
        if not (is_usable and model.cached_trace()):
            later = replace(Baseline.of(tally, key), pending=True) if is_usable else Baseline.unasked(workload, key)
            return Staged(later, "the source, which is asked after the conversion")
    try:
        trace = model.trace()
        if until or job.in_sweep:
            model.answer(tally, until(tally, record) if until else never)
    except BootRefusedError as refusal:
        message = f"The source does not run, so the conversion is not compared with it. {refusal.message}"
        return Staged(Baseline(), "none", (hold("no-reference", message, refusal.fix),))
    if model.asked:
        bench.stop()
    items.write_items(bench.folder / "source_items.jsonl", item_results(tally))
    findings = [*record.doubts(tally).values()] if tally.gate.settled else []
    if in_fp8 := "--quantization" in launch.candidate.flags:
        findings.insert(0, warn("reference-is-fp8", "The source does not fit this bench, so it was run in FP8."))
    summary = "the source" + " in FP8" * in_fp8 + ", from cached results" * (not model.asked) + as_far_as(tally)
    return Staged(replace(Baseline.of(tally, model.cache.key), trace=trace), summary, tuple(findings))
