"""One move of a slot's alias at a time. MLflow has no compare-and-swap for it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock

from dropgate import paths
from dropgate.errors import DropgateError, InfrastructureError, TransientError
from dropgate.orchestration.orchestrator import check_server, outwait_outage
from dropgate.runtime import progress

LEASE_S = 60
WAIT_S = 300


@contextmanager
def promotion_lock(slot: str, *, urgent: bool = False) -> Iterator[None]:
    """A Prefect concurrency slot where there is a server. An embedded server would forget a killed holder's lease,
    so one home's runs rely on a file lock. An `urgent` move goes ahead when Prefect is down."""
    if not urgent:
        outwait_outage()
    with FileLock(paths.home() / "promotion.lock"), ExitStack() as held:
        try:
            if os.environ.get("PREFECT_API_URL"):
                _take_slot(f"dropgate-promote-{slot}", held)
        except Exception as error:
            trouble = (
                error
                if isinstance(error, DropgateError)
                else TransientError(f"Prefect failed ({type(error).__name__}).")
            )
            if not urgent:
                raise trouble from error.__cause__
            progress.say(f"{trouble.message} Going on without its lock.")
        yield


def _take_slot(name: str, held: ExitStack) -> None:
    from prefect import get_client
    from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate
    from prefect.concurrency.sync import concurrency
    from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError

    check_server()
    with get_client(sync_client=True) as client:
        try:
            client.read_global_concurrency_limit_by_name(name)
        except ObjectNotFound:
            try:
                client.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name=name, limit=1))
            except PrefectHTTPStatusError as error:
                if error.response.status_code != 409:  # Another host made it first.
                    raise
    try:
        held.enter_context(concurrency(name, timeout_seconds=WAIT_S, lease_duration=LEASE_S, strict=True))
    except TimeoutError:
        message = f"Prefect's concurrency limit {name} stayed taken for {WAIT_S} s."
        raise InfrastructureError(message, "If nothing is being promoted, reset it in Prefect's UI.") from None
