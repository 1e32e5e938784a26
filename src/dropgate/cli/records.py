"""`dropgate status`, `report` and `dropgate ui`."""

import os
import socket
import sys
import time
import webbrowser
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dropgate import paths
from dropgate.cli.options import AsJson, RunId, Verbose
from dropgate.cli.status_view import activity_view, runs_view, slots_view
from dropgate.cli.terminal import command, plain
from dropgate.config.tracking import UI_PORT, has_own_server, tracking_uri, ui_address
from dropgate.errors import InfrastructureError, InputError
from dropgate.runtime.processes import Child, child_environment

if TYPE_CHECKING:
    from dropgate.registry.slots.history import History


def status(
    recent: Annotated[int, typer.Option(min=1, max=1000, help="How many verdicts to list.")] = 10,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Show each slot's version, what is running, queued or waiting for approval, and the latest verdicts."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site
        from dropgate.registry.store import Registry
        from dropgate.serving.presence import not_served, with_true_states
        from dropgate.status.activity import activity, bring_up_to_date

        site = load_site()
        bring_up_to_date(registry := Registry(site))
        slots = {name: registry.history.of(name) for name in dict.fromkeys([*site.slots, *registry.models.slots()])}
        for name, history in slots.items():
            held = history.incumbent and with_true_states(history.incumbent, name, site.this_host()[0])
            slots[name] = replace(history, incumbent=held)
        now, runs = activity(registry), registry.runs.recent(recent)
        unserved = [f for name, each in slots.items() if each.incumbent for f in not_served(each.incumbent, name)]
        now = now.model_copy(update={"findings": (*unserved, *now.findings)})
        data = {
            "slots": [{"name": name, **_slot_fields(history)} for name, history in slots.items()],
            **now.model_dump(mode="json"),
            "recent": [run.model_dump() for run in runs],
        }
        verdicts = runs_view(runs) if runs else plain("No verdicts yet. Start with: dropgate triage MODEL")
        terminal.answer(data, slots_view(slots), *activity_view(now), "", verdicts)


def report(
    run: RunId,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default report-RUN.html, here.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write a run's report as one self-contained HTML file."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.registry.store import Registry
        from dropgate.reports.report import render

        run = (registry := Registry()).listing.find(run)
        outcome = registry.runs.outcome(run)
        registry.states.refresh(outcome.slot)
        page = render(outcome, registry.runs.flips(run), registry.listing.get(run).standing)
        path = write_page(output or Path(f"report-{run[:8]}.html"), page)
        terminal.answer({"path": str(path.absolute())}, plain(path))


def write_page(path: Path, page: str) -> Path:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The local port.")] = UI_PORT,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
    verbose: Verbose = False,
    waiting: Annotated[bool, typer.Option("--waiting", help="Open it on what waits for a decision.")] = False,
) -> None:
    """Open the MLflow UI on this home's verdicts."""
    with command(verbose=verbose) as terminal:
        from dropgate.registry.store import Registry
        from dropgate.registry.views import LEADERBOARD, WAITING
        from dropgate.status.activity import bring_up_to_date

        # Before the server starts, since it and a triage must not create the database at once.
        bring_up_to_date(registry := Registry())
        address = ui_address(port) + registry.runs.table(WAITING if waiting else LEADERBOARD)
        if has_own_server():
            _open(address, browser)
            terminal.answer({}, plain(address))
        if _listening(port):
            raise InputError(f"Port {port} is in use.", "Pass --port with another.")
        serve = [sys.executable, "-P", "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
        serve += ["--workers", "1", "--no-serve-artifacts", "--default-artifact-root", str(paths.home("artifacts"))]
        own = {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        env = child_environment(own, trusted_with="MLFLOW_* PG* AWS_* AZURE_* GOOGLE_*")  # Its stores' own.
        with Child(serve, env=env, log=paths.cache() / "mlflow-ui.log") as server:
            while server.status is None and not _listening(port):
                time.sleep(0.2)
            if server.status is None:
                terminal.say(f"MLflow is at {address} until Ctrl-C.")
                _open(address, browser)
            try:
                server.wait()
            except KeyboardInterrupt:
                return
            raise InfrastructureError(f"MLflow's server stopped: {server.output().strip()[-400:]}")


def _slot_fields(history: "History") -> dict[str, object]:
    held, lost = history.incumbent, history.lost()
    return {"production": held and held.model_dump(), "lost": lost and lost.model_dump(include={"version", "model"})}


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _open(address: str, wanted: bool) -> None:
    # With no display, webbrowser would start a text browser in this terminal.
    if wanted and (sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        webbrowser.open(address)
