"""`dropgate runs`, `logs`, `cancel` and `reject`."""

import time
from itertools import islice
from typing import Annotated

import typer

from dropgate.cli.options import AsJson, RunId, Verbose
from dropgate.cli.status_view import runs_view
from dropgate.cli.terminal import command, plain
from dropgate.config.units import seconds_of
from dropgate.credentials import redact
from dropgate.errors import InputError
from dropgate.findings import Verdict


def runs(
    slot: Annotated[str | None, typer.Option(help="Only this slot's runs.")] = None,
    model: Annotated[str | None, typer.Option(help="Only models whose name contains this.")] = None,
    verdict: Annotated[Verdict | None, typer.Option(case_sensitive=False, help="Only those with this verdict.")] = None,
    state: Annotated[str | None, typer.Option(help="Such as waiting, or 'in production'.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 7d.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The most runs to list.")] = 30,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """List runs, newest first."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.files import suggest
        from dropgate.outcome.standing import State
        from dropgate.registry.store import Registry
        from dropgate.status.activity import bring_up_to_date

        registry, states = Registry(), [each.value for each in State]
        if state and (state := state.strip().lower().replace("-", " ").replace("_", " ")) not in states:
            raise InputError(f"There is no state {state!r}.", suggest(state, states))
        if slot and slot not in (slots := {*registry.site.slots, *registry.models.slots()}):
            raise InputError(f"There is no slot {slot!r}.", suggest(slot, slots))
        wanted = {"slot": slot, "verdict": verdict and verdict.value, "state": state}
        clauses = [f"tags.{name} = '{value}'" for name, value in wanted.items() if value]
        clauses += [f"start_time > {round(1000 * (time.time() - seconds_of('--since', since)))}"] if since else []
        bring_up_to_date(registry)
        found = (run for run in registry.listing.search(*clauses) if (model or "").casefold() in run.model.casefold())
        listed = list(islice(found, limit))
        rows = [run.model_dump() | {"verdict": run.verdict or None} for run in listed]
        terminal.answer({"runs": rows}, runs_view(listed) if listed else plain("No runs found."))


def logs(
    run: RunId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Show a run's own log, and its engine's."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.registry.store import Registry
        from dropgate.status.logs import begun, read_logs

        found, last = begun(registry := Registry(), run, wait=follow), None
        texts: dict[str, str] = {}
        for name, text in read_logs(registry, found, follow=follow) if found else ():
            texts[name] = texts.get(name, "") + redact(text)
            terminal.write(f"==> {name} <==\n" * (name != last) + "\n".join(text.splitlines()))
            last = name
        terminal.answer({"run_id": found.run_id if found else run, "logs": texts})


def cancel(
    run: RunId,
    reason: Annotated[str, typer.Option(help="Why; it is recorded.")] = "",
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Stop a run that is running or queued, on whichever host. It frees the GPU and promotes nothing."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.registry.store import Registry
        from dropgate.status import deciding

        done = deciding.cancel(Registry(), run, reason)
        said = "has stopped" if done.stopped else "is cancelled, and stops as soon as its host hears of it"
        terminal.answer(done.model_dump(), plain(f"Run {done.run_id} ({done.model}) {said}. Nothing is promoted."))


def reject(
    run: RunId,
    reason: Annotated[str, typer.Option(help="Why; it is recorded.")],
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Turn down a pass that waits for approval."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.registry.store import Registry
        from dropgate.status import deciding

        closed = deciding.reject(Registry(), run, reason)
        said = f"Run {closed.run_id} ({closed.name}) is rejected. If it is triaged again, it will wait for approval."
        terminal.answer(closed.model_dump(), plain(said))
