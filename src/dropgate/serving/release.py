"""A version made ready to serve, and the probe that it must pass on production's own kernels."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import field_validator

from dropgate import paths
from dropgate.config.flags import Flags
from dropgate.config.site import Policy
from dropgate.engine.candidate import Candidate
from dropgate.engine.client.api import Client
from dropgate.engine.install.environment import check_runs_on, engine_python
from dropgate.engine.server.bench import Bench
from dropgate.errors import DropgateError, InfrastructureError
from dropgate.evaluation.drift.reference import REFERENCE_FILE, ReferenceAnswers, at_full_context, by_part, replay
from dropgate.findings import apply_waivers
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.inspection import inspection_of
from dropgate.pipeline.stages.placement import launch_of
from dropgate.probes.rounds import run_probes
from dropgate.probes.subject import Subject
from dropgate.registry.promotion import weights
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry
from dropgate.runtime.values import Frozen

OTHER_GPU_KL = 0.05
"""Wider than a rehearsal's limit, since the stored answers come from another GPU's kernels."""
NOISE_FACTOR = 10


class Release(Frozen):
    """All that it takes to boot and probe a version with neither MLflow nor the hub."""

    format: Literal[1] = 1
    version: int
    moved_s: float
    """When the alias last came to it."""
    candidate: Candidate
    folder: Path
    placement: Flags
    """What the fit in production rested on. The site's own flags come first."""
    imprint: ReferenceAnswers | None
    """The reference, under the name that `served.json` has for it."""

    @field_validator("folder")
    @classmethod
    def _in_this_home(cls, folder: Path) -> Path:
        """The home may have been moved or copied since. It keeps published weights in one of two places."""
        tails = (
            Path(*folder.parts[-count:])
            for count, top in ((4, "artifacts"), (2, "weights"))
            if folder.parts[-count:][:1] == (top,)
        )
        return next((here for tail in tails if (here := paths.home() / tail).is_dir()), folder)


def prepare_release(registry: Registry, version: Version, settings: Settings) -> Release:
    candidate = registry.models.candidate(version)
    check_runs_on(candidate.engine, on_cpu=settings.machine.spec.is_cpu)
    checkpoint = weights.fetch(registry, version, candidate)
    engine_python(candidate.engine)
    with registry.runs.artifact(version.run_id, REFERENCE_FILE) as path:
        stored = ReferenceAnswers.model_validate_json(path.read_bytes()) if path else None
    return Release(
        version=version.version,
        moved_s=version.moved_s,
        candidate=candidate,
        folder=checkpoint.folder,
        placement=registry.runs.outcome(version.run_id).serving_flags.placement(),
        imprint=stored,
    )


def bring_up(release: Release, settings: Settings, bench: Bench, *, probe: bool) -> str:
    """Why it cannot be served, or nothing."""
    candidate, slot, log = release.candidate, settings.slot, bench.folder / f"version-{release.version}.log"
    try:
        if (checkpoint := weights.verified(release.folder, candidate)) is None:
            raise InfrastructureError(f"The files in {release.folder} are not those that were judged.")
        placement = release.placement | settings.machine.flags | settings.flags.placement()
        launch = launch_of(candidate, checkpoint, replace(settings, engine=candidate.engine), placement=placement)
        if log.exists():
            log.replace(log.with_suffix(".old.log"))
        if refusal := bench.boot(replace(launch, served_name=settings.slot_name), log.name):
            return refusal.message
        if not probe:
            return ""
        inspection = inspection_of(candidate, checkpoint)
        subject = Subject(candidate, inspection.rendering, slot.needs, inspection.native, frozenset(slot.waive))
        findings = apply_waivers(bench.use(lambda client: run_probes(client, subject)), slot.waive)
        blocked = next((finding.message for finding in findings if finding.ends_run), "")
        return blocked or bench.use(lambda client: _answers_as_stored(client, release, slot.policy))
    except Exception as error:  # Whatever it is, the last good version must get its turn.
        return str(error) if isinstance(error, DropgateError) else repr(error)


async def _answers_as_stored(client: Client, release: Release, policy: Policy) -> str:
    stored = release.imprint
    for part, drift in by_part(stored.samples, await replay(client, stored.samples)).items() if stored else ():
        noise = stored.noise.get(part, 0) if stored else 0
        if not drift.kl <= (limit := max(OTHER_GPU_KL, NOISE_FACTOR * noise, policy.max_drift_kl or 0)):
            return f"Its answers ({part}) are a KL of {drift.kl:.3f} from those on the bench; the limit is {limit:.3f}."
    if stored and stored.thorough:
        return ""
    samples = await at_full_context(client, release.candidate.context_tokens, 4)
    finite = all(math.isfinite(max(place.values())) for sample in samples for place in sample.trace.logprobs)
    return "" if finite else "At full context its log-probabilities are not numbers."
