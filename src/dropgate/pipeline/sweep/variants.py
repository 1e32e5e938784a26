"""A sweep's variants, which of them are done already, and what it recommends."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dropgate.checkpoint.metadata import read_checkpoint, resolve
from dropgate.checkpoint.source import parse_model_ref
from dropgate.conversion.converter import CONVERTER, METHOD
from dropgate.conversion.obstacles import is_convertible
from dropgate.conversion.recipe import Recipe, load_recipe
from dropgate.engine.server.variables import shaping_variables
from dropgate.errors import DropgateError
from dropgate.findings import Verdict
from dropgate.outcome.run import Outcome
from dropgate.outcome.sweep import Result, Variant
from dropgate.pipeline.criteria import wider_criteria
from dropgate.pipeline.request import TriageRequest, plan_job
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.values import fingerprint


def plan_variants(
    registry: Registry, models: Sequence[str] | None, recipes: Sequence[str] | None, slot: str | None
) -> list[Variant]:
    site = registry.site
    loaded = [load_recipe(name) for name in recipes or site.sweep.recipes]
    if models := models or site.sweep.models:
        sources = [(model, site.slot_name(slot or site.sweep.slot)) for model in models]
    else:
        held = {name: registry.models.incumbent(name) for name in ([site.slot_name(slot)] if slot else site.slots)}
        serving = {name: registry.models.candidate(version) for name, version in held.items() if version}
        sources = [(candidate.model_ref, name) for name, candidate in serving.items()]
    variants = [
        Variant(model=model, slot=name, recipe=recipe.name)
        for model, name in sources
        for recipe in _that_apply(model, loaded, named=bool(models))
    ]
    return [_keyed(variant) for variant in dict.fromkeys(variants)]


def sweep_key(variants: Sequence[Variant]) -> str:
    return fingerprint([variant.model_dump() for variant in variants])[:32]


def earlier_result(registry: Registry, variant: Variant) -> Result | None:
    """A variant that ended in `error`, or past its budget, is not done."""
    if variant.problem:
        return Result.of(variant, variant.problem)
    runs = (run for run in registry.runs.recent(1, variant=variant.key) if run.verdict != Verdict.ERROR)
    outcome = next((registry.runs.outcome(run.run_id) for run in runs), None)
    if outcome is None or (result := Result.of(variant, outcome, skipped=True)).over_budget:
        return None
    return result if _still_holds(registry, outcome) else None


def _still_holds(registry: Registry, outcome: Outcome) -> bool:
    """Not against another incumbent, unless that is itself a conversion of the same source."""
    version, conversion = registry.models.incumbent(outcome.slot), outcome.candidate and outcome.candidate.conversion
    if version is None or version.version == outcome.incumbent_version or not conversion:
        return True
    theirs = registry.models.candidate(version).conversion
    return theirs is not None and theirs.source_digest == conversion.source_digest


def recommend(results: Sequence[Result]) -> list[Result]:
    """For each model and slot, the smallest variant that passed."""
    best: dict[tuple[str, str], Result] = {}
    passed = [result for result in results if result.verdict is Verdict.PASS and result.size_gib]
    for result in sorted(passed, key=lambda result: result.rank):
        best.setdefault((result.model, result.slot), result)
    return [result.model_copy(update={"recommended": result in best.values()}) for result in results]


def _that_apply(model: str, recipes: list[Recipe], *, named: bool) -> list[Recipe]:
    """An FP8 release has no FP8 variant, and any other quantised one has none at all. If it was named, that is said."""
    with suppress(DropgateError):  # Its triage will say what is wrong.
        checkpoint = read_checkpoint(resolve(parse_model_ref(model)), tokenizer=False)
        if (fitting := [recipe for recipe in recipes if is_convertible(checkpoint, recipe)]) or not named:
            if not fitting:
                progress.say(f"{model} is already quantised, and is left out.")
            return fitting
    return recipes


def _keyed(variant: Variant) -> Variant:
    try:
        job = plan_job(TriageRequest(model=variant.model, slot=variant.slot, quantize=variant.recipe))
        source = resolve(job.model_ref)
    except DropgateError as error:
        return variant.model_copy(update={"problem": str(error)})
    settings, data = job.settings, job.settings.site.calibration.file
    files = [] if source.commit else [Path(source.name, name) for name in sorted(source.files)]
    files += [path for path in (data, *(task.file for task in job.suite.tasks)) if path and path.exists()]
    key = fingerprint(
        str(source),
        [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files],
        (settings.recipe, settings.site.calibration.model_dump(), CONVERTER, METHOD),
        (variant.slot, settings.slot.model_dump(), job.suite.model_dump()),
        (settings.engine.model_dump(), settings.machine.gpu, settings.machine.driver),
        *filter(None, [shaping_variables(), wider_criteria(settings.slot, settings.site)]),
    )
    return variant.model_copy(update={"key": key[:32], "promotes": settings.slot.policy.sweep_promotes})
