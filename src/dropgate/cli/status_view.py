"""Slots, activity and lists of runs, drawn for the terminal."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from rich.console import RenderableType

from dropgate.cli.terminal import plain
from dropgate.cli.views import findings_view, table
from dropgate.config.window import show_moment
from dropgate.runtime.progress import duration

if TYPE_CHECKING:
    from dropgate.registry.runs.listing import RunSummary
    from dropgate.registry.slots.history import History
    from dropgate.status.activity import Activity, Entry

SHORT_ID = 8


def slots_view(slots: Mapping[str, "History"]) -> RenderableType:
    rows = [(name, *_slot_cells(history)) for name, history in slots.items()]
    return table(("slot", "version", "production", "engine", "since", "serving"), rows)


def activity_view(activity: "Activity") -> Iterator[RenderableType]:
    if rows := [
        (*_cells(run), run.host, run.stage, run.progress, "" if run.left_s is None else duration(run.left_s))
        for run in activity.running
    ]:
        yield from ("", table(("running", "slot", "what", "host", "stage", "progress", "left"), rows))
    if activity.queued:
        yield from ("", table(("queued", "slot", "what", "why"), [(*_cells(run), run.why) for run in activity.queued]))
    if activity.waiting:
        waits = [(run.run_id[:SHORT_ID], run.slot, run.name, _when(run.since_s or 0)) for run in activity.waiting]
        yield from ("", table(("waiting", "slot", "what", "since"), waits))
        first = waits[0][0]
        yield plain(f"Decide with: dropgate promote {first}, or dropgate reject {first} --reason TEXT", "dim")
    yield from findings_view(activity.findings)


def runs_view(runs: Sequence["RunSummary"]) -> RenderableType:
    rows = [(r.run_id[:SHORT_ID], _when(r.started_s), r.slot, r.name, r.verdict, r.stage, r.state) for r in runs]
    return table(("run", "when", "slot", "what", "verdict", "stage", "state"), rows)


def _cells(entry: "Entry") -> tuple[str, str, str]:
    kind = "" if entry.kind == "triage" else entry.kind
    return entry.run_id[:SHORT_ID], entry.slot, f"{kind} {PurePosixPath(entry.model).name}".strip()


def _when(moment_s: float) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(moment_s))


def _slot_cells(history: "History") -> tuple[object, ...]:
    if (version := history.incumbent) is None:
        lost = history.lost()
        return "", f"none: version {lost.version} ({lost.model}) was taken out in MLflow" if lost else "empty"
    since = "".join(f"{show_moment(move.at_s)}, by {move.by}" for move in version.moves[-1:])
    serving = "; ".join(f"{host}: {state}" for host, state in version.serving.items())
    return version.version, version.model, version.engine, since, serving
