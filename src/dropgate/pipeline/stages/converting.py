"""The stage convert: making a conversion, or finding the one that was made before."""

from collections.abc import Iterator
from dataclasses import replace

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.conversion import store
from dropgate.conversion.converter import CONVERTER, LOG_NAME, Order
from dropgate.engine.candidate import Conversion
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import InfrastructureError
from dropgate.evaluation.dataset.workload import Workload
from dropgate.findings import Finding, Staged, note, warn
from dropgate.fit.plan import make_plan
from dropgate.fit.setup import Model
from dropgate.outcome.parts import Identity, Savings
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.calibrating import calibration_for
from dropgate.pipeline.stages.fitting import Fitted
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.placement import blame_for_gpu, launch_of, place, place_candidate
from dropgate.pipeline.stages.preparation import identity_of
from dropgate.runtime.values import GIB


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

    def take_gpus() -> str:
        bench.lease.take(source.machine)
        return source.machine.visible.partition(",")[0]

    output, digest, made = store.obtain(order, bench.folder / LOG_NAME, take_gpus)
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


def _dry_boot_result(launch: Launch, job: Job, fitted: Fitted) -> Iterator[Finding]:
    """From its real headers. Its source was sound, so an output that vLLM cannot load is our fault."""
    settings = job.settings
    for machine in (settings.machine, settings.production) if settings.dry_boots else ():
        placed = place_candidate(launch.candidate, launch.checkpoint, machine, settings, fitted.flags.placement())
        for finding in placed.plan.findings if placed else ():
            if finding.code == "dry-boot-refused":
                raise InfrastructureError(f"The conversion is of no use. {finding.message}", "Try another recipe.")
            if finding.code == "card-unsupported":
                yield finding if machine is settings.production else blame_for_gpu(finding, settings)


def _room_gained(job: Job, inspection: Inspection, output: Checkpoint, fitted: Fitted) -> float | None:
    """For KV cache, on each of the production GPUs that the conversion would run on."""
    if inspection.model is None:
        return None
    converted = Model.read(output.documents, output.tensors, fitted.flags)
    placed = place(converted, fitted.flags, job.settings.production, job.settings)
    return make_plan(replace(placed.setup, model=inspection.model)).weights_gib - placed.plan.weights_gib
