"""Starting a flow from the command line. Prefect is imported late, so that an embedded server starts meanwhile."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar
from uuid import UUID

from pydantic import BaseModel

from dropgate import progress
from dropgate.config.site import load_site
from dropgate.errors import InfrastructureError, InputError, UnjudgedError
from dropgate.fleet.queues import POOL
from dropgate.pipeline.orchestrator import check_server, run_flow
from dropgate.values import Frozen

M = TypeVar("M", bound=BaseModel)


class HandedOver(Frozen):
    """What a flow returns when another run goes on with its work."""

    flow_run_id: UUID
    message: str

    def __str__(self) -> str:
        return f"{self.message} It is flow run {self.flow_run_id}."


def deployment_of(flow: str) -> UUID | None:
    """None where there are no workers to send work to. A sandbox has none, since a bench could promote."""
    if not os.environ.get("PREFECT_API_URL") or load_site().this_host()[1].role == "sandbox":
        return None
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError

    check_server()
    with get_client(sync_client=True) as client:
        try:
            return client.read_deployment_by_name(f"{flow}/{POOL}").id
        except ObjectNotFound:
            return None
        except PrefectHTTPStatusError as error:
            message = f"Prefect answered HTTP {error.response.status_code}."
            raise InfrastructureError(message, "Check PREFECT_API_AUTH_STRING and the server's log.") from None


def start(flow: str, kind: type[M], parameters: Mapping[str, Any], *, here: bool, detach: bool) -> M | HandedOver:
    """On a worker where there is a fleet, and otherwise in this process. With `detach` no worker is waited for."""
    answer: M | HandedOver
    deployment = deployment_of(flow)
    if deployment and not here:
        from dropgate.fleet.dispatch import submit

        answer = HandedOver(flow_run_id=submit(deployment, parameters), message="Queued for a worker.")
    elif detach and not deployment:
        raise InputError("--detach needs a worker to run it.", "See `dropgate deploy` and `dropgate worker`.")
    else:
        try:
            answer = run_flow(flow, **parameters)
        except UnjudgedError as error:
            answer = kind.model_validate(error.outcome)
    while isinstance(answer, HandedOver) and not detach:
        from dropgate.fleet.dispatch import follow

        progress.say(f"{answer} Ctrl-C leaves it running.")
        found = follow(answer.flow_run_id)
        if "error" in found:
            raise (InputError if found["input"] else InfrastructureError)(found["error"], found["fix"])
        answer = HandedOver(**found["handed_over"]) if "handed_over" in found else kind.model_validate(found["result"])
    return answer
