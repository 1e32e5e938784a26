"""Prefect does not notice a dead worker. So a run beats, and the other workers queue a silent one again.

Prefect's own automations cannot do this: they count no starts, and take the server's outage for a run's silence.
"""

import os
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NoReturn
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled, Failed, Scheduled

from dropgate.config.queues import POOL
from dropgate.orchestration.orchestrator import WORKERS_RUN
from dropgate.runtime import cancellation, progress

HEARTBEAT_S = 15
LOOK_S = 10
SILENT_LOOKS = 9
MOST_STARTS = 3
BEAT = "dropgate.beat"
REQUEUED, ABANDONED = "Requeued", "Abandoned"
BRIEFLY = {"timeout": 10}


def beat(run: UUID) -> NoReturn:
    """For a thread of the run's own process, which it ends if the run was given to another while it was cut off."""
    losses_before = None
    while True:
        try:
            with get_client(BRIEFLY, sync_client=True) as client:
                losses = _losses(client, run)
                if losses_before not in (None, losses):
                    os._exit(0)  # Any other status would have its worker mark the new start as crashed.
                losses_before = losses
                if (why := _withdrawal(client, run)) and not cancellation.cancel_all(why):
                    os._exit(0)
                client.update_flow_run_labels(run, {BEAT: time.time()})
        except Exception as error:
            progress.log.debug("no heartbeat: %r", error)
        time.sleep(HEARTBEAT_S)


def worker_tags() -> dict[str, str]:
    """For MLflow, so that `status` can tell which of the workers' flow runs have begun."""
    return {"flow_run_id": os.environ[WORKERS_RUN]} if WORKERS_RUN in os.environ else {}


def withdrawn() -> str:
    """Why this worker's flow run was cancelled in Prefect, if it was."""
    with suppress(httpx.HTTPError):
        if WORKERS_RUN in os.environ:
            with get_client(BRIEFLY, sync_client=True) as client:
                return _withdrawal(client, UUID(os.environ[WORKERS_RUN]))
    return ""


def was_withdrawn(run: UUID) -> bool:
    with get_client(BRIEFLY, sync_client=True) as client:
        return bool(_withdrawal(client, run))


def _withdrawal(client: SyncPrefectClient, run: UUID) -> str:
    states = (state for state in client.read_flow_run_states(run) if state.is_cancelled())
    return next((state.message or "It was cancelled in Prefect." for state in states), "")


def requeue_silent_runs() -> NoReturn:
    """Silence is counted in looks that Prefect answered, so no outage counts as any."""
    looks: Counter[object] = Counter()
    while True:
        try:
            with get_client(BRIEFLY, sync_client=True) as client:
                runs = {(run.id, run.state_id, run.labels.get(BEAT)): run for run in _unfinished(client)}
                looks = Counter({signs: looks[signs] + 1 for signs in runs})
                for run in (run for signs, run in runs.items() if looks[signs] > SILENT_LOOKS):
                    _give_up_or_requeue(client, run)
        except Exception as error:
            progress.log.debug("cannot look for silent runs: %r", error)
            looks.clear()
        time.sleep(LOOK_S)


def _unfinished(client: SyncPrefectClient) -> list[FlowRun]:
    """Only those of deployments: a sweep's own triages start again with it. A crash is silence too."""
    kinds = filters.FlowRunFilterStateType(any_=[StateType.PENDING, StateType.RUNNING, StateType.CRASHED])
    wanted = filters.FlowRunFilter(
        state=filters.FlowRunFilterState(type=kinds),
        tags=filters.FlowRunFilterTags(all_=[POOL]),
        deployment_id=filters.FlowRunFilterDeploymentId(is_null_=False),
    )
    runs = client.read_flow_runs(flow_run_filter=wanted, sort=FlowRunSort.EXPECTED_START_TIME_DESC)
    lately = datetime.now(UTC) - timedelta(days=1)
    return [run for run in runs if BEAT in run.labels or (run.state and run.state.timestamp > lately)]


def _give_up_or_requeue(client: SyncPrefectClient, run: FlowRun) -> None:
    state: State[None]
    if why := _withdrawal(client, run.id):
        state = Cancelled(message=why)
    elif _losses(client, run.id) + 1 < MOST_STARTS:
        state = Scheduled(name=REQUEUED, message="Its worker fell silent.")
    else:
        state = Failed(name=ABANDONED, message=f"The run was lost {MOST_STARTS} times, and is not tried again.")
    if client.read_flow_run(run.id).state_id == run.state_id:  # Or another worker has seen to it.
        client.set_flow_run_state(run.id, state, force=True)
        progress.say(f"Flow run {run.name}: {state.message}")


def _losses(client: SyncPrefectClient, run: UUID) -> int:
    return sum(state.name in (REQUEUED, ABANDONED) for state in client.read_flow_run_states(run))
