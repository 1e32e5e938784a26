"""What is running, what is queued and why, and what waits for a person."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from dropgate import paths
from dropgate.config.site import Site
from dropgate.config.tracking import is_shared
from dropgate.errors import DropgateError, InfrastructureError
from dropgate.findings import Finding, warn
from dropgate.orchestration.deployments import find_deployment
from dropgate.outcome.standing import ENDED, State, in_utc
from dropgate.registry.hosts import compare_hosts
from dropgate.registry.live import this_home
from dropgate.registry.outbox import deliver_abandoned
from dropgate.registry.runs.listing import Heartbeat, RunSummary
from dropgate.registry.store import Registry
from dropgate.runtime.values import Frozen

if TYPE_CHECKING:
    from dropgate.orchestration.queue import Order

SILENT_S = 60


class Entry(Frozen):
    run_id: str
    """MLflow's. Until a worker has begun it, the flow run's, which `logs` and `cancel` take too."""
    model: str
    kind: str
    slot: str


class Running(Entry):
    host: str = ""
    stage: str = "starting"
    progress: str = ""
    left_s: float | None = None
    """Of the step that `progress` names."""
    started_s: float | None = None
    silent: bool = False


class Queued(Entry):
    why: str


class Waiting(Entry):
    name: str
    since_s: float | None
    command: str
    url: str


class Activity(Frozen):
    running: tuple[Running, ...]
    queued: tuple[Queued, ...]
    waiting: tuple[Waiting, ...]
    findings: tuple[Finding, ...]


def bring_up_to_date(registry: Registry) -> None:
    deliver_abandoned(registry)
    for run in list(registry.listing.search(f"tags.state = '{State.RUNNING}'", "tags.verdict IS NULL", own=True)):
        # Its envelope held nothing to deliver, as a sweep's never does.
        if run.heartbeat and run.heartbeat.home == this_home() and run.host == registry.site.this_host()[0]:
            gone = not (paths.home("outbox") / run.heartbeat.envelope).exists()
            if gone and registry.listing.get(run.run_id).state == State.RUNNING:
                registry.runs.mark(run.run_id, ENDED.model_copy(update={"why": "It was interrupted"}))
    registry.states.refresh()


def activity(registry: Registry) -> Activity:
    site, live = registry.site, list(registry.listing.search(f"tags.state = '{State.RUNNING}'"))[::-1]
    held_up = {
        run.run_id: run.heartbeat.waits_for
        for run in live
        if run.heartbeat and not is_silent(run) and run.kind != "sweep"
    }
    running = [_running(run) for run in live if not held_up.get(run.run_id)]
    queued = [Queued(**_named(run), why=f"{run.host}: {why}") for run in live if (why := held_up.get(run.run_id))]
    findings: list[Finding] = []
    try:
        begun = {run.tags.get("flow_run_id") for run in live if not is_silent(run)}
        for order in (order for order in queued_for_workers(site) if order.flow_run_id not in begun):
            named = {"run_id": order.flow_run_id, "model": order.model, "kind": order.flow, "slot": order.slot}
            if order.why:
                queued.append(Queued(**named, why=order.why))
            elif all(run.tags.get("flow_run_id") != order.flow_run_id for run in live):
                running.append(Running.model_validate(named))
    except InfrastructureError as error:
        findings.append(
            warn("queue-unknown", f"What is queued for the workers cannot be shown. {error.message}", error.fix)
        )
    with suppress(DropgateError):  # An account that may only read.
        findings += compare_hosts(registry, site) if is_shared() else ()
    waiting = [
        Waiting(
            **_named(run),
            name=run.name,
            since_s=run.standing.at_s,
            command=run.standing.command,
            url=registry.runs.url(run.run_id),
        )
        for run in registry.listing.search(f"tags.state = '{State.WAITING}'")
        if run.standing
    ]
    return Activity(
        running=tuple(running), queued=tuple(queued), waiting=tuple(waiting[::-1]), findings=tuple(findings)
    )


def queued_for_workers(site: Site) -> list["Order"]:
    if not find_deployment("triage", site):
        return []
    from dropgate.orchestration.queue import orders  # It imports Prefect, which one machine's `status` can do without.

    return orders(site)


def is_silent(run: RunSummary) -> bool:
    return time.time() - (run.heartbeat.at_s if run.heartbeat else run.started_s) > SILENT_S


def _named(run: RunSummary) -> dict[str, str]:
    return {"run_id": run.run_id, "model": run.model, "kind": run.kind, "slot": run.slot}


def _running(run: RunSummary) -> Running:
    heartbeat, silent = run.heartbeat or Heartbeat(at_s=run.started_s), is_silent(run)
    return Running(
        **_named(run),
        host=run.host,
        stage=heartbeat.stage or "starting",
        progress=f"silent since {in_utc(heartbeat.at_s)}" if silent else heartbeat.progress,
        left_s=None if silent else heartbeat.left_s,
        started_s=run.started_s,
        silent=silent,
    )
