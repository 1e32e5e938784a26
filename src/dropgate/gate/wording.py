"""How the gate's figures are written, wherever they are shown."""

import math
from collections.abc import Sequence

from dropgate.findings import some
from dropgate.gate.overall import Overall
from dropgate.gate.task import Rule, TaskResult


def show_score(result: Rule, value: float) -> str:
    return f"{value:.3f}" if result.relative else f"{100 * value:.1f}%"


def show_own_score(result: TaskResult) -> str:
    """With its interval, if it is from part of the task."""
    if result.score_interval is None:
        return show_score(result, result.score)
    low, high = result.score_interval
    return f"{show_score(result, result.score)} ({math.floor(100 * low)} to {math.ceil(100 * high)})"


def show_difference(result: TaskResult | Overall) -> str:
    if result.difference is None or result.interval is None:
        return ""
    unit = result.unit if isinstance(result, TaskResult) else " points"
    return f"{result.difference:+.1f}{unit} ({result.interval[0]:+.1f} to {result.interval[1]:+.1f})"


def show_items(result: TaskResult | Overall) -> str:
    return f"{result.items_used:,} of {result.items:,} items"


def show_limit(points: float | None) -> str:
    """Rounded up, so that it claims no more than was shown."""
    if points is None:
        return ""
    return f"{points:g}" if points == round(points, 2) else f"{math.ceil(10 * points - 1e-6) / 10:g}"


def show_unparsed(result: TaskResult) -> str:
    if not (result.extracts or result.unparsed):
        return ""
    return f"{result.unparsed:,}" + (
        "" if result.baseline_unparsed is None else f" against {result.baseline_unparsed:,}"
    )


def show_items_of(results: Sequence[TaskResult]) -> str:
    return f"{sum(result.items_used for result in results):,} of {sum(result.items for result in results):,} items"


def show_overall(overall: Overall | None) -> str:
    if overall is None or overall.is_one_task:
        return ""
    return f"Over the suite: {show_difference(overall)}, with a tolerance of {show_limit(overall.tolerance)}."


def partial_notice(results: Sequence[TaskResult]) -> str:
    if not any(result.is_partial for result in results):
        return ""
    return f"Partial scores, from {show_items_of(results)}. The intervals allow for the early stop."


def guarantee(results: Sequence[TaskResult], overall: Overall | None, baseline: str) -> str:
    """What a pass has shown, to follow "With 95% confidence, ". Empty if nothing was compared."""
    limited = [result for result in results if result.blocking and result.limit is not None]
    if overall and overall.is_one_task:
        limited = [result for result in limited if result.relative]
    limits = some((f"{result.name} {show_limit(result.limit)}{result.unit}" for result in limited), 8)
    if overall is None:
        return f"no task is worse than {baseline} by more than its limit ({limits})" if limited else ""
    said = f"it is less than {show_limit(overall.tolerance)} points worse than {baseline} over the suite"
    return said + f", and no task is worse by more than its limit ({limits})" * bool(limited)
