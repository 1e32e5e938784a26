"""Stopping a run, and turning one down."""

import re
import time

from dropgate.errors import InputError
from dropgate.findings import Verdict
from dropgate.orchestration.lock import promotion_lock
from dropgate.outcome.standing import ENDED, Decision, State, rejected
from dropgate.registry.promotion.alias import refuse_sandbox
from dropgate.registry.runs.listing import RunSummary, only
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.values import Frozen
from dropgate.status.activity import bring_up_to_date, is_silent, queued_for_workers

STOP_LIMIT_S = 120


class Cancelled(Frozen):
    run_id: str
    model: str
    state: str
    stopped: bool
    """False if its host has not answered yet. It can promote nothing either way."""


def run_or_order(registry: Registry, name: str) -> RunSummary | str:
    """The run that a name means; or a flow run's id, if that is queued and has begun no run that still stands."""
    wanted, listing = name.strip().lower(), registry.listing
    ids = listing.matching(wanted)
    if not re.fullmatch("[0-9a-f-]{1,36}", wanted) or (ids and len(wanted) == 32):
        return listing.get(only(name, ids))
    begun = list(listing.search(f"tags.flow_run_id LIKE '{wanted}%'", "tags.`mlflow.parentRunId` IS NULL"))
    # While Prefect is away, a run that has begun can still be named.
    ordered = [] if ids else [order.flow_run_id for order in queued_for_workers(registry.site)]
    flows = {*(each for each in ordered if each.startswith(wanted)), *(run.tags["flow_run_id"] for run in begun)}
    if (found := only(name, ids or sorted(flows))) in ids:
        return listing.get(found)
    return begun[0] if begun and (begun[0].state == State.RUNNING or found not in ordered) else found


def cancel(registry: Registry, name: str, reason: str = "") -> Cancelled:
    bring_up_to_date(registry)
    decision, found = _decision(registry, "cancelled", reason), run_or_order(registry, name)
    if isinstance(found, str):
        refuse_sandbox(registry.site)
        order = next(order for order in queued_for_workers(registry.site) if order.flow_run_id == found)
        _withdraw(found, decision)
        return Cancelled(run_id=found, model=order.model, state=State.ENDED, stopped=bool(order.why))
    if registry.runs.is_official(found.run_id):
        refuse_sandbox(registry.site)
    with promotion_lock(found.slot or "sweep", urgent=True):  # So it has been promoted already, or never will be.
        registry.states.refresh(found.slot or None)
        run = registry.listing.get(found.run_id)
        if run.state != State.RUNNING or any(
            v.run_id == run.run_id and v.moves for v in registry.models.versions(run.slot)
        ):
            fix = f"To turn it down: dropgate reject {run.run_id[:8]} --reason TEXT" * (run.state == State.WAITING)
            state = State.IN_PRODUCTION if run.state == State.RUNNING else run.state
            raise InputError(f"Run {run.run_id} is not running; its state is {state}.", fix)
        registry.runs.decide(run.run_id, decision)
    progress.say(f"Waiting for {run.host} to stop it.")
    deadline = time.monotonic() + STOP_LIMIT_S
    while run.state == State.RUNNING and not is_silent(run) and time.monotonic() < deadline:
        time.sleep(0.5)
        run = registry.listing.get(run.run_id)
    stopped = run.state != State.RUNNING
    if not stopped and is_silent(run):
        if "flow_run_id" in run.tags:  # Another worker would start it again.
            _withdraw(run.tags["flow_run_id"], decision)
        registry.runs.mark(run.run_id, ENDED.model_copy(update={"why": str(decision)}))
    return Cancelled(run_id=run.run_id, model=run.model, state=registry.listing.get(run.run_id).state, stopped=stopped)


def reject(registry: Registry, name: str, reason: str) -> RunSummary:
    """A pass, or an inconclusive run that could have been accepted."""
    refuse_sandbox(registry.site)
    if not reason.strip():
        raise InputError("A rejection needs a reason.", "Pass --reason TEXT.")
    bring_up_to_date(registry)
    run = registry.listing.get(registry.listing.find(name))
    with promotion_lock(run.slot or "sweep", urgent=True):
        registry.states.refresh(run.slot or None)
        run = registry.listing.get(run.run_id)
        undecided = run.state == State.ENDED and run.verdict in (Verdict.PASS, Verdict.INCONCLUSIVE)
        if not (run.state == State.WAITING or undecided) or not registry.runs.is_official(run.run_id):
            others = {State.RUNNING: f"cancel {run.run_id[:8]}", State.IN_PRODUCTION: f"rollback {run.slot}"}
            fix = next((f"Use: dropgate {words}" for state, words in others.items() if run.state == state), "")
            raise InputError(f"Run {run.run_id} waits for no decision; its state is {run.state}.", fix)
        registry.runs.decide(run.run_id, decision := _decision(registry, "rejected", reason))
    registry.runs.restate(registry.runs.outcome(run.run_id), rejected(decision))
    registry.states.refresh(run.slot)
    return registry.listing.get(run.run_id)


def _decision(registry: Registry, kind: str, reason: str) -> Decision:
    said = {"kind": kind, "by": registry.site.this_user(), "at_s": time.time(), "why": reason.strip()[:1000]}
    return Decision.model_validate(said)


def _withdraw(flow_run_id: str, decision: Decision) -> None:
    from dropgate.orchestration.queue import withdraw

    withdraw(flow_run_id, str(decision))
