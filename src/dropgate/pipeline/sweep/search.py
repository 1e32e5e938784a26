"""Finding the smallest conversion that passes, with few runs of the suite. It decides; the flow does the work."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import groupby

from pydantic import TypeAdapter, ValidationError

from dropgate.config.site import Sweep
from dropgate.config.units import Hours
from dropgate.errors import InputError
from dropgate.findings import Verdict
from dropgate.outcome.sweep import Result, Variant

LADDER = (
    *("nvfp4-mixed", "fp8", "nvfp4-mixed@0", "nvfp4-mixed@5", "nvfp4-mixed@20"),
    *("nvfp4a16", "nvfp4-mixed@2.5", "nvfp4-mixed@40"),
)
"""In the order of screening, so that a short budget still spans the range."""
SCREENING_SHARE = 0.5
Judge = Callable[..., Result]


def search_hours(settings: Sweep, search: bool | None, budget: str | None) -> float:
    """Zero for a sweep that is no search."""
    if not (settings.search if search is None else search):
        if budget is not None:
            raise InputError("--budget is for a search.", "Add --search.")
        return 0
    try:
        return settings.budget if budget is None else TypeAdapter(Hours).validate_python(budget)
    except ValidationError:
        raise InputError(f"--budget {budget} is not a time.", "Write it as 8h or 90m.") from None


def default_recipes(settings: Sweep, *, searching: bool) -> Sequence[str]:
    return LADDER if searching and "recipes" not in settings.model_fields_set else settings.recipes


def searched(
    variants: Sequence[Variant], judge: Judge, hours: float, clock: Callable[[], float] = time.monotonic
) -> list[Result]:
    """A result for each variant. Each model gets an equal share of the time that is left when its turn comes."""
    ends_s, results = clock() + 3600 * hours, []
    models = [list(group) for _, group in groupby(variants, lambda variant: (variant.model, variant.slot))]
    for done, ladder in enumerate(models):
        results += _search(ladder, judge, (ends_s - clock()) / (len(models) - done), clock)
    return results


def frontier(results: Sequence[Result]) -> list[Result]:
    """From the smallest up, each that is closer to the source than all before it."""
    kept: list[Result] = []
    for result in sorted((each for each in results if each.size_gib and each.kl is not None), key=lambda r: r.rank):
        if not kept or (result.kl or 0) < (kept[-1].kl or 0):
            kept.append(result)
    return kept


def _search(variants: Sequence[Variant], judge: Judge, seconds: float, clock: Callable[[], float]) -> list[Result]:
    """Bisects the frontier: a pass rules out all that are larger, and anything else all that drift further."""
    began_s, results = clock(), {}
    for variant in variants:
        in_time = clock() - began_s < SCREENING_SHARE * seconds
        results[variant.recipe] = judge(variant.screen, screen_only=True) if in_time else _untried(variant)
    left = frontier([result for result in results.values() if result.screened_only])
    for result in (result for result in results.values() if result.screened_only and result not in left):
        results[result.recipe] = _because(result, "Another is no larger, and closer to the source.")
    by_recipe = {variant.recipe: variant for variant in variants}
    while left and (hours := (began_s + seconds - clock()) / 3600) > 0:
        screened = left.pop(place := math.ceil(len(left) / 2) - 1)
        judged = judge(by_recipe[screened.recipe], budget_hours=hours).with_drift_of(screened)
        results[judged.recipe] = judged
        if judged.over_budget:
            break
        if judged.verdict is Verdict.PASS:
            ruled_out, left, why = left[place:], left[:place], f"{judged.recipe} is smaller, and passed."
        elif judged.verdict is Verdict.ERROR:
            continue
        else:
            ruled_out, left, why = (
                left[:place],
                left[place:],
                f"{judged.recipe} is closer to the source, and did not pass.",
            )
        results |= {result.recipe: _because(result, why) for result in ruled_out}
    results |= {
        result.recipe: _because(result, "The budget ran out before its suite.", over_budget=True) for result in left
    }
    return list(results.values())


def _because(result: Result, reason: str, *, over_budget: bool = False) -> Result:
    return result.model_copy(update={"reason": reason, "over_budget": over_budget})


def _untried(variant: Variant) -> Result:
    result = Result.of(variant, "The budget ran out before its screen.")
    return result.model_copy(update={"verdict": Verdict.INCONCLUSIVE, "over_budget": True})
