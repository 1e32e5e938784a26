"""Models x recipes: which conversion is the smallest that still passes?"""

from typing import Any

from prefect import flow

from dropgate.config.site import load_site
from dropgate.errors import DropgateError
from dropgate.orchestration.dispatch import movable
from dropgate.orchestration.liveness import worker_tags
from dropgate.orchestration.orchestrator import load_flow
from dropgate.outcome.run import Outcome, UnjudgedError
from dropgate.outcome.sweep import Result, SweepOutcome, Variant
from dropgate.pipeline.sweep.report import publish
from dropgate.pipeline.sweep.search import default_recipes, search_hours, searched
from dropgate.pipeline.sweep.variants import (
    earlier_result,
    plan_variants,
    recommend,
    sweep_key,
)
from dropgate.registry.live import in_sight
from dropgate.registry.store import Registry
from dropgate.runtime import cancellation, progress


@flow(name="sweep", persist_result=False)
@movable
def sweep(
    models: list[str] | None = None,
    recipes: list[str] | None = None,
    slot: str | None = None,
    search: bool | None = None,
    budget: str | None = None,
) -> SweepOutcome:
    """Each variant is a triage of its own, which lets go of the GPU when it ends. A search tries the suite on few of
    them, within a `budget` such as 8h."""
    registry = Registry(site := load_site())
    hours = search_hours(site.sweep, search, budget)
    variants = plan_variants(registry, models, recipes or default_recipes(site.sweep, searching=bool(hours)), slot)
    if not variants:
        return SweepOutcome()
    parent, url = registry.runs.parent(sweep_key([v.screen for v in variants] if hours else variants), "sweep")

    def judge(variant: Variant, **options: Any) -> Result:
        return earlier_result(registry, variant) or _try(variant, parent, **options)

    named = ", ".join(dict.fromkeys(variant.model for variant in variants))[:1000]
    closed = registry.runs.is_closed(parent)

    with in_sight(registry, parent, {"kind": "sweep", "model": named, **worker_tags()}):
        results = recommend(searched(variants, judge, hours) if hours else [judge(variant) for variant in variants])
        if not (closed and all(result.skipped or result.run_id is None for result in results)):
            pairs = zip(variants, results, strict=True)
            results = [_promote(v, r, parent) if v.promotes and r.recommended else r for v, r in pairs]
            publish(registry, parent, results)
    return SweepOutcome(results=tuple(results), run_id=parent, url=url)


def _try(variant: Variant, parent: str, *, promote: bool = False, **options: object) -> Result:
    """A variant that breaks does not end the sweep."""
    progress.say(f"{variant.model} as {variant.recipe}")
    options |= {"quantize": variant.recipe, "tags": {"mlflow.parentRunId": parent, "variant": variant.key}}
    try:
        outcome = load_flow("triage")(variant.model, variant.slot, promote=promote, here=True, **options)
    except DropgateError as error:
        outcome = error.outcome if isinstance(error, UnjudgedError) else error
    cancellation.check_cancelled()  # Of the whole sweep.
    # Anything else is bad input, or was put off to the host's next window.
    return Result.of(variant, outcome if isinstance(outcome, Outcome) else str(outcome))


def _promote(variant: Variant, chosen: Result, parent: str) -> Result:
    result = _try(variant, parent, promote=True).with_drift_of(chosen)
    return result.model_copy(update={"recommended": result.verdict == "pass"})
