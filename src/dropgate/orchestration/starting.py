"""Starting a flow from the command line. Prefect is imported late, so that an embedded server starts meanwhile."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from dropgate.config.site import Site
from dropgate.errors import InfrastructureError, InputError
from dropgate.orchestration.deployments import HandedOver, find_deployment
from dropgate.orchestration.orchestrator import Meanwhile, run_flow
from dropgate.outcome.run import UnjudgedError
from dropgate.runtime import progress

M = TypeVar("M", bound=BaseModel)


def start_flow(
    site: Site,
    flow: str,
    kind: type[M],
    parameters: Mapping[str, Any],
    *,
    here: bool,
    detach: bool,
    meanwhile: Meanwhile = dict,
) -> M | HandedOver:
    """On a worker where there is a fleet, and otherwise in this process. With `detach` no worker is waited for."""
    answer: M | HandedOver
    deployment = find_deployment(flow, site)
    if deployment and not here:
        from dropgate.orchestration.dispatch import submit

        answer = HandedOver(flow_run_id=submit(deployment, parameters), message="Queued for a worker.")
    elif detach and not deployment:
        raise InputError("--detach needs a worker to run it.", "See `dropgate deploy` and `dropgate worker`.")
    else:
        try:
            answer = run_flow(flow, parameters, meanwhile)
        except UnjudgedError as error:
            answer = kind.model_validate(error.outcome)
    while isinstance(answer, HandedOver) and not detach:
        from dropgate.orchestration.dispatch import follow

        progress.say(f"{answer} Ctrl-C leaves it running.")
        found = follow(answer.flow_run_id)
        if "error" in found:
            raise (InputError if found["input"] else InfrastructureError)(found["error"], found["fix"])
        answer = HandedOver(**found["handed_over"]) if "handed_over" in found else kind.model_validate(found["result"])
    return answer
