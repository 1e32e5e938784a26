"""`dropgate init`, `deploy`, `worker` and `watch`."""

import shlex
import time
from contextlib import suppress
from typing import Annotated

import typer

from dropgate import paths
from dropgate.cli.options import AsJson, Verbose
from dropgate.cli.terminal import command, plain
from dropgate.cli.views import findings_view, table
from dropgate.config.units import seconds_of
from dropgate.errors import InfrastructureError, InputError
from dropgate.findings import Finding, Verdict


def init(
    slot: Annotated[str, typer.Option(help="The name of the first slot.")] = "chat",
    force: Annotated[bool, typer.Option("--force", help="Replace the site file, keeping a copy.")] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    systemd: Annotated[
        bool, typer.Option("--systemd", help="Also write units for `worker` and `serve`. A site file is kept.")
    ] = False,
) -> None:
    """Write a commented site file from what is on this machine."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site, site_path
        from dropgate.fleet.systemd import write_units
        from dropgate.hardware.survey import first_site
        from dropgate.pipeline.outlook import slot_outlook

        path, text, steps = site_path(), first_site(slot), []
        findings: list[Finding] = []
        if path.exists() and force:
            path.rename(copy := path.with_name(f"{path.name}.{time.time_ns()}.old"))
            terminal.say(f"The old file is now {copy}.")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            paths.write_atomically(path, text)
            steps.append(f"Wrote {path}. Edit it, then run `dropgate doctor` and `dropgate adopt MODEL --slot {slot}`.")
            ((name, written),) = load_site().slots.items()
            findings += slot_outlook(name, written)
        elif not systemd:
            raise InputError(f"{path} exists already.", "Edit it, or pass --force.")
        if units := write_units(load_site()) if systemd else []:
            steps.append(f"Wrote units. Put tokens in {units[0].with_name('secrets.env')}, and enable this host's:")
            steps += [f"  sudo systemctl enable --now {shlex.quote(str(unit))}" for unit in units]
        data = {"path": str(path), "units": list(map(str, units)), "findings": [f.model_dump() for f in findings]}
        terminal.answer(data, *map(plain, steps), *findings_view(findings))


def deploy(as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Register the flows, their schedules and the work pool with the Prefect server."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site
        from dropgate.config.tracking import is_shared
        from dropgate.fleet import deploying
        from dropgate.registry.hosts import tell
        from dropgate.registry.store import Registry

        deployed = deploying.deploy(site := load_site())
        if is_shared():
            tell(Registry(site), site, deploying=True)
        listing = table(("flow", "queue", "schedule"), [(d.flow, d.queue, ", ".join(d.schedules)) for d in deployed])
        data = {"deployments": [each.model_dump() for each in deployed]}
        terminal.answer(data, listing, plain("\nNext: run `dropgate worker` on each host."))


def worker() -> None:
    """Take work from the Prefect server, for as long as this runs."""
    with command(verbose=True), suppress(KeyboardInterrupt):
        from dropgate.config.site import load_site
        from dropgate.fleet.worker import work

        work(load_site())


def watch(
    every: Annotated[str | None, typer.Option(metavar="DURATION", help="Keep polling, such as every 10m.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Poll the hub for the site's watches, and triage each new checkpoint once."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site, site_path

        pause_s = seconds_of("--every", every)
        if not load_site().watches:
            raise InputError(f"{site_path()} has no watches.", "Add one, such as watches: [{models: Qwen/Qwen3*}]")
        from dropgate.orchestration.orchestrator import run_flow

        while pause_s:
            try:
                for seen in run_flow("watch").results:
                    terminal.say(f"{seen.model}: {seen.state}. {seen.detail}")
            except InfrastructureError as error:
                terminal.say(str(error))
            time.sleep(pause_s)
        outcome = run_flow("watch")
        rows = [(seen.model, seen.state, seen.detail) for seen in outcome.results]
        postponed = any(seen.state == "postponed" for seen in outcome.results)
        shown = table(("model", "state", ""), rows) if rows else plain("Nothing new.")
        terminal.answer(outcome.model_dump(mode="json"), shown, code=Verdict.ERROR.exit_code if postponed else 0)
