"""`dropgate compare`."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dropgate.cli.options import AsJson, Verbose
from dropgate.cli.records import write_page
from dropgate.cli.terminal import command, plain
from dropgate.cli.views import findings_view, tasks_view, verdict_line
from dropgate.errors import InputError
from dropgate.findings import some

if TYPE_CHECKING:
    from dropgate.evaluation.logs.samples import Side

SIDE = "A run (its id, a prefix of it, or latest), or a file or folder from lm_eval --log_samples."


class Policy(StrEnum):
    DEFAULT = "default"
    STRICT = "strict"
    BETTER = "better"


def compare(
    baseline: Annotated[str, typer.Argument(help=SIDE)],
    candidate: Annotated[str, typer.Argument(help=SIDE)],
    margin: Annotated[
        str | None, typer.Option(help="A margin for every task, in points (percent for likelihood).")
    ] = None,
    drop_points: Annotated[
        str | None,
        typer.Option(help="The drop over all tasks that a pass must rule out. Default: 1.5, or none with --margin."),
    ] = None,
    metric: Annotated[str | None, typer.Option(help="The lm-eval metric. Default: the first.")] = None,
    filter_name: Annotated[
        str | None, typer.Option("--filter", help="The lm-eval filter, such as strict-match.")
    ] = None,
    policy: Annotated[Policy, typer.Option(help="How strict the gate is.")] = Policy.DEFAULT,
    stop_early: Annotated[
        bool, typer.Option("--stop-early", help="Read items only until the verdict is known.")
    ] = False,
    seed: Annotated[int, typer.Option(help="The seed for --stop-early's item order.")] = 0,
    as_json: AsJson = False,
    verbose: Verbose = False,
    report: Annotated[
        Path | None, typer.Option("--report", "--output", "-o", help="Write an HTML report. Both sides must be runs.")
    ] = None,
) -> None:
    """Compare two runs, or two sets of lm-eval samples, item by item."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.compare.comparison import compare as compare_sides

        margin_points, tolerance = _points("--margin", margin), _points("--drop-points", drop_points)
        if Path(baseline).exists() != Path(candidate).exists() and any(map(_is_run, (baseline, candidate))):
            raise InputError("One side is a run and the other a file.", "Compare two runs, or two sets of samples.")
        if report and any(Path(side).exists() for side in (baseline, candidate)):
            raise InputError("--report is for two runs; sample files lack what it shows.")
        baseline, candidate = (side if Path(side).exists() else _run_id(side) for side in (baseline, candidate))
        sides = _side(baseline, metric, filter_name), _side(candidate, metric, filter_name)
        result = compare_sides(
            *sides,
            margin=margin_points,
            drop_points=tolerance,
            strictness=policy.value,
            stop_early=stop_early,
            seed=seed,
        )
        shown = list(tasks_view(result.tasks, result.overall))
        for task in result.tasks:
            flips, scored = result.flips[task.name], " ".join(filter(None, (task.metric, task.filter)))
            lost, gained = (some(items, 8) or "none" for items in (flips.lost, flips.gained))
            shown.append(plain(f"\n{task.name} ({scored})\n  lost: {lost}\n  won:  {gained}"))
        shown += [*findings_view(result.findings), verdict_line(result.verdict, result.reason)]
        data = result.model_dump(mode="json") | {"reason": result.reason}
        if report:
            from dropgate.compare.report import comparison_page

            data["report"] = str(write_page(report, comparison_page(baseline, candidate, *sides, result)).absolute())
            shown.append(plain(f"The report is {report}"))
        terminal.answer(data, *shown, code=result.verdict.exit_code)


def _points(option: str, text: str | None) -> float | None:
    if text is not None and not (re.fullmatch(r"\d*\.?\d+%?", text) and 0 < float(text.rstrip("%")) <= 100):
        raise InputError(f"{option} {text} is not a number of points above 0 and up to 100, such as 2.")
    return float(text.rstrip("%")) if text else None


def _is_run(name: str) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]{1,32}|latest", name) is not None and not Path(name).exists()


def _run_id(name: str) -> str:
    if not _is_run(name):
        raise InputError(f"{name} is neither a file, a folder nor a run id.", "`dropgate runs` lists runs.")
    from dropgate.registry.store import Registry

    return Registry().listing.find(name)


def _side(name: str, metric: str | None, filter_name: str | None) -> dict[str, "Side"]:
    from dropgate.compare.comparison import read_run
    from dropgate.evaluation.logs.samples import read_samples

    if Path(name).exists():
        return read_samples(Path(name), metric, filter_name)
    if metric or filter_name:
        raise InputError("A run keeps the metric and filter of its suite.", "Leave out --metric and --filter.")
    from dropgate.registry.store import Registry

    return read_run(Registry(), name)
