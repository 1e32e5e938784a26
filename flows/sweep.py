"""Models x recipes: which conversion is the smallest that still passes?"""

from prefect import flow

from dropgate import progress
from dropgate.errors import DropgateError, UnjudgedError
from dropgate.fleet.dispatch import movable
from dropgate.pipeline.orchestrator import load_flow
from dropgate.pipeline.sweep_report import publish
from dropgate.pipeline.sweep_results import Result, SweepOutcome, Variant
from dropgate.pipeline.sweeping import (
    earlier_result,
    plan_variants,
    recommend,
    sweep_key,
)
from dropgate.registry.store import Registry


@flow(name="sweep", persist_result=False)
@movable
def sweep(models: list[str] | None = None, recipes: list[str] | None = None, slot: str | None = None) -> SweepOutcome:
    """Each variant is a triage of its own, which lets go of the card when it ends."""
    registry = Registry()
    variants = plan_variants(registry, models, recipes, slot)
    if not variants:
        return SweepOutcome()
    parent, url = registry.parent_run(sweep_key(variants), "sweep")
    results = recommend([earlier_result(registry, variant) or _try(variant, parent) for variant in variants])
    if not (registry.is_closed(parent) and all(result.skipped or result.run_id is None for result in results)):
        pairs = zip(variants, results, strict=True)
        results = [_promote(v, parent, result) if v.promotes and result.recommended else result for v, result in pairs]
        publish(registry, parent, results)
    return SweepOutcome(results=tuple(results), run_id=parent, url=url)


def _tags(variant: Variant, parent: str) -> dict[str, str]:
    return {"mlflow.parentRunId": parent, "variant": variant.key}


def _try(variant: Variant, parent: str) -> Result:
    """A variant that breaks does not end the sweep."""
    progress.say(f"{variant.model} as {variant.recipe}")
    tags = _tags(variant, parent)
    try:
        return Result.of(
            variant,
            load_flow("triage")(
                variant.model, variant.slot, quantize=variant.recipe, promote=False, tags=tags, here=True
            ),
        )
    except DropgateError as error:
        return Result.of(variant, error.outcome if isinstance(error, UnjudgedError) else str(error))


def _promote(variant: Variant, parent: str, result: Result) -> Result:
    """A triage that may promote, on the evidence just gathered: it finishes the suite if the first stopped early."""
    try:
        outcome = load_flow("triage")(
            variant.model, variant.slot, quantize=variant.recipe, tags=_tags(variant, parent), here=True
        )
    except UnjudgedError as error:
        outcome = error.outcome
    return Result.of(variant, outcome).model_copy(
        update={"recommended": outcome.verdict == "pass", "promoted": outcome.promoted}
    )
