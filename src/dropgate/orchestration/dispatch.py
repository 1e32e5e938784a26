"""Sending a flow's run to a worker, following it, and handing it from one host to another."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.objects import State
from prefect.client.schemas.sorting import ArtifactSort
from prefect.context import FlowRunContext
from prefect.states import Scheduled
from pydantic import BaseModel

from dropgate.config.site import load_site
from dropgate.errors import DropgateError, ElsewhereError, InfrastructureError, InputError
from dropgate.orchestration.deployments import HandedOver, find_deployment
from dropgate.orchestration.orchestrator import outwait_outage
from dropgate.outcome.run import UnjudgedError
from dropgate.runtime import cancellation, progress

P = ParamSpec("P")
M = TypeVar("M", bound=BaseModel)

ANSWER = "dropgate-answer"
POLL_S = 2.0


def submit(
    deployment: UUID,
    parameters: Mapping[str, Any],
    *,
    queue: str | None = None,
    not_before_s: float = 0,
    key: str | None = None,
) -> UUID:
    """A `key` that was used before gives the run that was made then."""
    state: State[Any] = Scheduled(scheduled_time=datetime.fromtimestamp(max(not_before_s, time.time()), UTC))
    with get_client(sync_client=True) as client:
        return client.create_flow_run_from_deployment(
            deployment, parameters=dict(parameters), state=state, work_queue_name=queue, idempotency_key=key
        ).id


def follow(run: UUID) -> dict[str, Any]:
    """Shows the run's log until it has answered. A crash is not its end: the run is queued again."""
    of_run, shown, was = filters.LogFilterFlowRunId(any_=[run]), 0, ""
    while True:
        try:
            with get_client(sync_client=True) as client:
                state = client.read_flow_run(run).state
                for entry in client.read_logs(filters.LogFilter(flow_run_id=of_run), offset=shown):
                    shown += 1
                    if entry.name == progress.log.name:
                        progress.say(entry.message)
                if state and state.is_final() and not state.is_crashed():
                    if answer := _answer(client, run):
                        return answer
                    raise InfrastructureError(f"Flow run {run} ended as {state.name}: {state.message}")
            now = str(state.name) if state else ""
        except httpx.TransportError:
            now = "out of sight: Prefect does not answer"
        if now != was and not now.startswith(("Pending", "Submitting", "Infra")):
            progress.say(f"The run is {(was := now).lower()}.")
        time.sleep(POLL_S)


def is_over(run: UUID) -> bool:
    """It has ended, and so has any run that it was handed to."""
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(run).state
        if not (state and state.is_final()) or state.is_crashed():
            return False
        successor = _answer(client, run).get("handed_over")
    return successor is None or is_over(HandedOver(**successor).flow_run_id)


def _answer(client: SyncPrefectClient, run: UUID) -> dict[str, Any]:
    wanted = filters.ArtifactFilter(
        flow_run_id=filters.ArtifactFilterFlowRunId(any_=[run]), type=filters.ArtifactFilterType(any_=[ANSWER])
    )
    answers = client.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC)
    return answers[0].data if answers and isinstance(answers[0].data, dict) else {}


def movable(function: Callable[P, M]) -> Callable[P, M | HandedOver]:
    """For a flow's body: work that belongs elsewhere is queued there, and a worker's answer is left for `follow`."""

    @functools.wraps(function)
    def body(*args: P.args, **kwargs: P.kwargs) -> M | HandedOver:
        try:
            with cancellation.watching_signals():
                result = function(*args, **kwargs)
        except DropgateError as error:
            outwait_outage()
            parameters = inspect.signature(function).bind(*args, **kwargs).arguments
            parameters.pop("head_start", None)  # It is of this process alone.
            if moved := _hand_over(function.__name__, parameters, error):
                _leave_answer(handed_over=moved.model_dump(mode="json"))
                return moved
            if isinstance(error, UnjudgedError):
                _leave_answer(result=error.outcome.model_dump(mode="json"))
            else:
                _leave_answer(error=error.message, fix=error.fix, input=isinstance(error, InputError))
            raise
        outwait_outage()
        if isinstance(result, HandedOver):  # By a flow that this one called.
            _leave_answer(handed_over=result.model_dump(mode="json"))
        else:
            _leave_answer(result=result.model_dump(mode="json"))
        return result

    return body


def _hand_over(flow: str, parameters: Mapping[str, Any], error: DropgateError) -> HandedOver | None:
    wanted = error.__cause__ if isinstance(error, UnjudgedError) else error
    if not isinstance(wanted, ElsewhereError):
        return None
    if not (deployment := find_deployment(wanted.flow or flow, load_site())):
        return None
    if isinstance(error, UnjudgedError):  # It had begun, and goes on from there.
        parameters = error.outcome.again()
    parameters = wanted.parameters or parameters
    if "here" in parameters and not wanted.flow:
        parameters = {**parameters, "here": True}
    run = submit(deployment, parameters, queue=wanted.queue, not_before_s=wanted.not_before_s)
    progress.say(str(wanted))
    return HandedOver(flow_run_id=run, message=f"Handed to the queue {wanted.queue}.")


def _leave_answer(**answer: object) -> None:
    context = FlowRunContext.get()
    if context and context.flow_run and context.flow_run.deployment_id:
        with get_client(sync_client=True) as client:
            client.create_artifact(ArtifactCreate(type=ANSWER, flow_run_id=context.flow_run.id, data=answer))
