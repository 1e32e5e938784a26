"""The stages that only a conversion has: making it, and evaluating the source that it is held against."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.conversion import store
from dropgate.conversion.converter import CONVERTER, LOG_NAME, Order
from dropgate.engine.candidate import Conversion
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import InfrastructureError
from dropgate.evaluation import items
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.drift.trace import stored_trace, take_trace
from dropgate.evaluation.flips import Answers, answers_of
from dropgate.evaluation.results import answer, item_results
from dropgate.evaluation.runner.experience import keep_scores
from dropgate.evaluation.runner.loop import Tally
from dropgate.findings import Finding, Staged, hold, note, warn
from dropgate.fit.plan import make_plan
from dropgate.fit.setup import Model
from dropgate.gate.drift import Trace
from dropgate.gate.suite import Gate
from dropgate.gate.task import Score
from dropgate.outcome.parts import Identity, Savings
from dropgate.pipeline.request import Job
from dropgate.pipeline.shared_replies import sharing
from dropgate.pipeline.stages.baseline import as_far_as
from dropgate.pipeline.stages.calibrating import calibration_for
from dropgate.pipeline.stages.fitting import Fitted
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.placement import blame_for_card, launch_of, place, place_candidate
from dropgate.pipeline.stages.plausibility import Record, Until, until_whole
from dropgate.pipeline.stages.preparation import identity_of
from dropgate.pipeline.stages.source import SOURCE_LOG, launch_of_source
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.values import GIB


@dataclass(frozen=True)
class SourceResults:
    """The source's side of the comparison. Empty when this bench cannot run it."""

    scores: Mapping[str, Sequence[Score]] | None = None
    trace: Trace | None = None
    answers: Answers = field(default_factory=dict)
    awaited: Collection[str] = ()
    """The tasks that it has yet to be asked."""
    pending: bool = False
    """It must still be booted, for those or for its trace."""


def convert(
    job: Job, inspection: Inspection, fitted: Fitted, source: Launch, workload: Workload, bench: Bench
) -> Staged[Launch]:
    if (recipe := fitted.recipe) is None:
        return Staged(source, "not needed")
    checkpoint, candidate = inspection.checkpoint, source.candidate
    data = calibration_for(job, source, workload, bench) if recipe.calibrated else None
    template = candidate.flags.text("--chat-template")
    renders = inspection.chat and not inspection.native
    order = Order(
        checkpoint,
        candidate.checkpoint_digest,
        recipe,
        inspection.ignored_by(recipe),
        data,
        renders,
        template,
        candidate.trust_remote_code,
    )

    def take_card() -> str:
        bench.lease(source.machine)
        return source.machine.visible.partition(",")[0]

    output, digest, made = store.obtain(order, bench.folder / LOG_NAME, take_card)
    conversion = Conversion(
        recipe=recipe.name,
        key=output.folder.name,
        source_digest=candidate.checkpoint_digest,
        calibration=data.name if data else None,
        converter=CONVERTER,
    )
    converted = candidate.model_copy(update={"conversion": conversion}).of_files(digest, candidate.companions)
    launch = launch_of(converted, output, job.settings, workload, fitted.flags.placement())
    before, after = (sum(tensor.size_bytes for tensor in each.tensors.values()) / GIB for each in (checkpoint, output))
    savings = Savings(
        source_gib=before, converted_gib=after, kv_room_gained_gib=_room_gained(job, inspection, output, fitted)
    )
    findings = list(_dry_boot_result(launch, job, fitted))
    if data:
        told = f"Calibrated on {len(data.conversations)} conversations of {data.name}"
        told += f"; {data.dropped} that overlap the suite were left out." if data.dropped else "."
        fix = "Give the site's calibration a few hundred conversations like production's."
        findings.append(warn("calibration", told, fix) if data.built_in else note("calibration", told))
    summary = f"{recipe.name}, {before:.2f} to {after:.2f} GiB" + ("" if made else ", made earlier")
    return Staged(launch, summary, tuple(findings), (identity_of(launch), Identity(savings=savings)))


def reference(
    job: Job,
    inspection: Inspection,
    source: Launch,
    workload: Workload,
    registry: Registry,
    bench: Bench,
    until: Until | None = until_whole,
) -> Staged[SourceResults]:
    """With no `until` it is not booted, unless in a sweep, where its answers serve every variant."""
    launch = launch_of_source(job, source, workload)
    if launch is None:
        message = "The source does not fit this bench even in FP8, so the conversion is not held against it."
        return Staged(SourceResults(), "none", (hold("no-reference", message, "Triage it on larger cards."),))
    evidence = ResponseCache(cache_key(launch.candidate, launch.machine))
    record = Record(registry, None)
    tally = record.to_ask_again(Tally(workload, Gate(workload.rules, seed=workload.seed), evidence.replies()))
    trace = stored_trace(evidence)
    if until is None and not job.in_sweep and not (trace and tally.gate.settled):
        whole = tally.gate.settled
        later = (
            SourceResults(tally.scores_by_task(), answers=answers_of(tally))
            if whole
            else SourceResults(awaited=tuple(workload.tasks))
        )
        return Staged(replace(later, pending=True), "the source, which is asked after the conversion")
    enough = (until or until_whole)(tally, record)
    if booted := trace is None or not (tally.gate.settled or enough()):
        progress.say("Booting the source, which the conversion is held against.")
        if refusal := bench.boot(launch, SOURCE_LOG):
            message = f"The source does not run, so the conversion is not held against it. {refusal.message}"
            return Staged(SourceResults(), "none", (hold("no-reference", message, refusal.fix),))
        trace = trace or take_trace(bench, evidence)
        with sharing(job, registry, tally, evidence):
            answer(bench, launch, inspection.rendering, tally, evidence, enough)
        bench.stop()
        keep_scores(tally, evidence)
    items.write_items(bench.folder / "source_items.jsonl", item_results(tally))
    findings: tuple[Finding, ...] = ()
    if "--quantization" in launch.candidate.flags:
        findings = (
            warn("reference-is-fp8", "The source does not fit this bench, so the reference is the source in FP8."),
        )
    summary = ("the source in FP8" if findings else "the source") + ("" if booted else ", from stored evidence")
    return Staged(
        SourceResults(tally.scores_by_task(), trace, answers_of(tally)),
        summary + as_far_as(tally),
        (*findings, *(record.doubts(tally).values() if tally.gate.settled else ())),
    )


def _dry_boot_result(launch: Launch, job: Job, fitted: Fitted) -> Iterator[Finding]:
    """From its real headers. Its source was sound, so an output that vLLM cannot load is our fault."""
    settings = job.settings
    for machine in (settings.machine, settings.production) if settings.dry_boots else ():
        placed = place_candidate(launch.candidate, launch.checkpoint, machine, settings, fitted.flags.placement())
        for finding in placed.plan.findings if placed else ():
            if finding.code == "dry-boot-refused":
                raise InfrastructureError(f"The conversion is of no use. {finding.message}", "Try another recipe.")
            if finding.code == "card-unsupported":
                yield finding if machine is settings.production else blame_for_card(finding, settings)


def _room_gained(job: Job, inspection: Inspection, output: Checkpoint, fitted: Fitted) -> float | None:
    """For KV cache, on each of the production cards that the conversion would run on."""
    if inspection.model is None:
        return None
    converted = Model.read(output.documents, output.tensors, fitted.flags)
    placed = place(converted, fitted.flags, job.settings.production, job.settings)
    return make_plan(replace(placed.setup, model=inspection.model)).weights_gib - placed.plan.weights_gib
