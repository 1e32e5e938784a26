"""Whether there are workers to send a flow to. Prefect is imported late, so that an embedded server starts first."""

import os
from uuid import UUID

from dropgate.config.queues import POOL
from dropgate.config.site import Site
from dropgate.errors import InfrastructureError
from dropgate.orchestration.orchestrator import check_server
from dropgate.runtime.values import Frozen


class HandedOver(Frozen):
    """What a flow returns when another run goes on with its work."""

    flow_run_id: UUID
    message: str

    def __str__(self) -> str:
        return f"{self.message} It is flow run {self.flow_run_id}."


def find_deployment(flow: str, site: Site) -> UUID | None:
    """None where there are no workers to send work to. A sandbox has none, since a bench could promote."""
    if not os.environ.get("PREFECT_API_URL") or site.in_sandbox:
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
