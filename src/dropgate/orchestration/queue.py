"""The flow runs that Prefect holds for the workers: why each waits, and taking one back."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled

from dropgate.config.queues import POOL, queues_of
from dropgate.config.site import Site
from dropgate.config.window import show_moment
from dropgate.errors import InfrastructureError
from dropgate.findings import some
from dropgate.orchestration.liveness import BRIEFLY, REQUEUED
from dropgate.runtime.values import Frozen

UNFINISHED = (StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.CRASHED)


class Order(Frozen):
    flow_run_id: str
    flow: str
    model: str
    slot: str
    why: str
    """Why it waits. Empty once a worker has taken it."""


def orders(site: Site) -> list[Order]:
    """Oldest first, without polls of the hub and without what a schedule has in store."""
    with _prefect() as client:
        kinds = filters.FlowRunFilterStateType(any_=list(UNFINISHED))
        wanted = filters.FlowRunFilter(
            state=filters.FlowRunFilterState(type=kinds),
            tags=filters.FlowRunFilterTags(all_=[POOL]),
            deployment_id=filters.FlowRunFilterDeploymentId(is_null_=False),
        )
        flows = {flow.id: flow.name for flow in client.read_flows() if flow.name != "watch"}
        of_flows = filters.FlowFilter(id=filters.FlowFilterId(any_=list(flows)))
        runs = client.read_flow_runs(
            flow_filter=of_flows, flow_run_filter=wanted, sort=FlowRunSort.EXPECTED_START_TIME_ASC
        )
        online = {each.name for each in client.read_workers_for_work_pool(POOL) if each.status.value == "ONLINE"}
    return [
        Order(
            flow_run_id=str(run.id),
            flow=flows[run.flow_id],
            model=str(run.parameters.get("model") or ", ".join(run.parameters.get("models") or ())),
            slot=str(run.parameters.get("slot") or ""),
            why=_why(run, site, online),
        )
        for run in runs
        if not (run.auto_scheduled and _due_s(run) > time.time())
    ]


def next_triage(queues: Sequence[str], *, due_by_s: float) -> FlowRun | None:
    """The one that has waited longest in those queues."""
    wanted = filters.FlowRunFilter(
        state=filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=[StateType.SCHEDULED])),
        tags=filters.FlowRunFilterTags(all_=[POOL]),
        work_queue_name=filters.FlowRunFilterWorkQueueName(any_=list(queues)),
    )
    triages = filters.FlowFilter(name=filters.FlowFilterName(any_=["triage"]))
    with _prefect() as client:
        order = FlowRunSort.NEXT_SCHEDULED_START_TIME_ASC
        first = client.read_flow_runs(flow_filter=triages, flow_run_filter=wanted, sort=order, limit=1)
    return next((run for run in first if _due_s(run) <= due_by_s), None)


def withdraw(flow_run_id: str, why: str) -> None:
    """A worker that has taken it notices at its next beat."""
    with _prefect() as client:
        client.set_flow_run_state(UUID(flow_run_id), Cancelled(message=why), force=True)


def _due_s(run: FlowRun) -> float:
    return run.next_scheduled_start_time.timestamp() if run.next_scheduled_start_time else 0


def _why(run: FlowRun, site: Site, online: set[str]) -> str:
    if run.state_type is StateType.CRASHED:
        return "Its worker was lost, and it will be queued again."
    if run.state_type is not StateType.SCHEDULED:
        return ""
    takers = [host for host in site.hosts if any(run.work_queue_name in lane for lane in queues_of(site, host))]
    if _due_s(run) > time.time() + 60:
        return f"It is for the window of {some(takers)}, which opens {show_moment(_due_s(run))}."
    again = "Its last worker fell silent. " * (run.state_name == REQUEUED)
    if not (ready := [host for host in takers if host in online]):
        return (
            f"{again}No worker is online for the queue {run.work_queue_name}: start one on {some(takers) or 'a host'}."
        )
    return f"{again}It waits for its turn on {' or '.join(ready)}."


@contextmanager
def _prefect() -> Iterator[SyncPrefectClient]:
    try:
        with get_client(BRIEFLY, sync_client=True) as client:
            yield client
    except httpx.HTTPError as error:
        raise InfrastructureError(f"Prefect failed ({type(error).__name__}).", "Check PREFECT_API_URL.") from error
