"""A sweep's parent run: its table, its plot of quality against size, and its recommendation."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from dropgate.outcome.sweep import Result
from dropgate.pipeline.sweep.search import frontier
from dropgate.registry.store import Registry
from dropgate.reports.markdown import as_markdown_text

MARKS = {"pass": ("o", "tab:green"), "fail": ("X", "tab:red"), "inconclusive": ("s", "tab:orange")}


def recommendations(results: Sequence[Result]) -> list[str]:
    lines = []
    for model, slot in dict.fromkeys((result.model, result.slot) for result in results):
        best = next((r for r in results if r.recommended and (r.model, r.slot) == (model, slot)), None)
        choice = (
            f"{best.recipe} is the smallest that passed, at {best.size_gib:.3g} GiB" if best else "no variant passed"
        )
        lines.append(f"{model} for {slot}: {choice}{', and is now in production' if best and best.promoted else ''}.")
    if any(result.over_budget for result in results):
        lines.append("The budget ran out, so a smaller one may pass. The same sweep goes on from here.")
    return lines


def publish(registry: Registry, run_id: str, results: Sequence[Result]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        table = {"format": 1, "results": [result.model_dump(mode="json") for result in results]}
        Path(scratch, "sweep.json").write_text(json.dumps(table, indent=1))
        plot(results, Path(scratch, "quality-against-size.png"))
        registry.runs.close_parent(run_id, "\n\n".join(map(as_markdown_text, recommendations(results))), Path(scratch))


def plot(results: Sequence[Result], path: Path) -> None:
    """Size against loss. Scores are coarse, and a search has them for few variants, so the frontier is drawn in KL."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    by_drift, by_score = figure.subplots(1, 2, sharex=True, width_ratios=(3, 2))
    models = list(dict.fromkeys((result.model, result.slot) for result in results))
    for model in models:
        best = frontier([result for result in results if (result.model, result.slot) == model])
        by_drift.plot([r.size_gib for r in best], [r.kl for r in best], color="0.7", zorder=0)
    panels = (
        (by_drift, "kl", "KL from the source, nats a token"),
        (by_score, "recovery_percent", "% of the source's score"),
    )
    for axes, field, label in panels:
        axes.set(xlabel="weights, GiB", ylabel=label)
        axes.margins(0.2, 0.1)
        for result in (result for result in results if None not in (result.size_gib, getattr(result, field))):
            point, (marker, colour) = (result.size_gib, getattr(result, field)), MARKS.get(result.label, ("o", "0.6"))
            axes.plot(
                *point, "*" if result.recommended else marker, color=colour, markersize=8 + 7 * result.recommended
            )
            name = f"{PurePosixPath(result.model).name[:24]} " * (len(models) > 1) + f"{result.recipe}: {result.label}"
            name += " (partial)" * (result.partial and axes is by_score)
            axes.annotate(name, point, (0, 9), textcoords="offset points", ha="center", parse_math=False, fontsize=9)
    by_drift.set_ylim(bottom=0)
    by_score.axhline(100, color="0.85", zorder=0)
    figure.savefig(path, dpi=110)
