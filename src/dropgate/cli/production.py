"""`dropgate promote`, `rollback` and `serve`."""

import ipaddress
import os
import shlex
import signal
from typing import Annotated

import typer

from dropgate.cli.options import AsJson, RunId, Slot, Verbose
from dropgate.cli.terminal import command, plain
from dropgate.cli.views import outcome_view
from dropgate.errors import InputError
from dropgate.findings import Verdict
from dropgate.runtime.processes import API_KEY


def promote(
    run: RunId,
    accept: Annotated[
        str | None, typer.Option(metavar="REASON", help="Promote an inconclusive run, and record this reason.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Approve a run that passed, and make its candidate the slot's incumbent."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site
        from dropgate.orchestration.starting import start_flow
        from dropgate.outcome.run import Outcome
        from dropgate.pipeline.approval import approvable
        from dropgate.registry.store import Registry

        site = load_site()
        run = (registry := Registry(site)).listing.find(run)
        approvable(registry, run, accept)  # Refused here, before Prefect is started.
        parameters = {"run_id": run, "accept": accept, "by": site.this_user()}
        outcome = Outcome.model_validate(start_flow(site, "promote", Outcome, parameters, here=True, detach=False))
        shown = [plain(outcome.next_step)] if outcome.run_id == run else outcome_view(outcome)
        code = 0 if outcome.version else outcome.verdict.exit_code or Verdict.INCONCLUSIVE.exit_code
        terminal.answer(outcome.model_dump(mode="json"), *shown, code=code)


def rollback(
    slot: Slot,
    reason: Annotated[str, typer.Option(help="Why; it is recorded.")] = "",
    to: Annotated[int | None, typer.Option(min=1, help="Any version that has been in production.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Put the version before the incumbent back in production."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site
        from dropgate.registry.promotion.alias import roll_back
        from dropgate.registry.store import Registry

        site = load_site()
        move, version = roll_back(Registry(site), site.slot_name(slot), reason, to)
        said = f"{slot} is back at version {version.version} ({version.model}, {version.engine})"
        said += f", from {move.replaced}." if move.replaced else "."
        terminal.answer({"slot": slot, "model": version.model, **move.model_dump()}, plain(said))


def serve(
    slot: Slot,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default the slot's, or 8000.")] = None,
    host: Annotated[str, typer.Option(help=f"Any address but loopback needs a key in {API_KEY}.")] = "127.0.0.1",
    show: Annotated[bool, typer.Option("--print", help="Print the `vllm serve` command, and serve nothing.")] = False,
    poll_s: Annotated[float, typer.Option("--poll", min=0.1, help="Seconds between checks for a new version.")] = 10,
    as_json: AsJson = False,
    verbose: Verbose = False,
    drain_s: Annotated[
        float, typer.Option("--drain", min=0, help="Seconds that requests get to finish at a swap.")
    ] = 60,
    haproxy: Annotated[bool, typer.Option(help="Put HAProxy in front, if it is installed.")] = True,
) -> None:
    """Serve the slot's incumbent on the OpenAI API, and follow its alias."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.pipeline.settings import load_settings

        settings, key = load_settings(slot), os.environ.get(API_KEY, "").strip()
        port = port or settings.slot.port
        if not (key or show or _is_loopback(host)):
            raise InputError(f"Serving on {host} needs a key.", f"Set {API_KEY}.")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

        from filelock import Timeout

        from dropgate.engine.server.bench import Bench
        from dropgate.engine.server.lease import serving_on
        from dropgate.registry.promotion import weights
        from dropgate.registry.runs.presentation import serve_command
        from dropgate.registry.store import Registry
        from dropgate.serving.front import find_haproxy
        from dropgate.serving.presence import folder_of, lock_of
        from dropgate.serving.proxy import Proxy
        from dropgate.serving.service import Service

        registry = Registry(settings.site)
        if show:
            version = registry.models.held(slot)
            candidate = registry.models.candidate(version)
            folder = None if candidate.on_hub else weights.fetch(registry, version, candidate).folder
            line = serve_command(registry.runs.outcome(version.run_id), candidate, folder, host=host, port=port)
            terminal.say(f"Version {version.version} was judged on {candidate.engine}.")
            data = {"command": line, "version": version.version, "engine": version.engine}
            terminal.answer_with_command(data, shlex.split(line))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        local = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        front = find_haproxy() if haproxy else None
        try:
            with (
                lock_of(slot, wait_s=1),
                serving_on(settings.machine, slot),
                Bench(folder_of(slot), leases=False) as bench,
                Proxy(host, port, key or None, drain_s, front) as proxy,
            ):
                terminal.say(f"It takes {proxy.limits.requests:,} requests at a time, through {front or 'Python'}.")
                try:
                    Service(settings, registry, proxy, bench, f"http://{local}:{port}").run(poll_s)
                except KeyboardInterrupt:
                    terminal.say("Letting requests finish.")
                    proxy.drain()
        except Timeout:
            raise InputError(f"Slot {slot} is being served from this home already.") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
