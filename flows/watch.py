"""Has a model dropped?"""

from contextlib import suppress

from filelock import FileLock
from prefect import flow

from dropgate import paths
from dropgate.config.site import load_site
from dropgate.errors import InputError, UnjudgedError
from dropgate.fleet.dispatch import is_over, movable, submit
from dropgate.fleet.starting import deployment_of
from dropgate.fleet.watching import MOST_TRIES, WatchOutcome, poll
from dropgate.pipeline.orchestrator import load_flow
from dropgate.registry.store import Registry


@flow(name="watch", persist_result=False)
@movable
def watch() -> WatchOutcome:
    """Polls the hub once for each of the site's watches, and triages every new checkpoint."""
    site, registry = load_site(), Registry()
    if site.this_host()[1].role == "sandbox":
        raise InputError("A sandbox cannot watch: the benches would never see what it found.")
    with FileLock(paths.home() / "watch.lock"):
        found = [seen for each in site.watches for seen in poll(registry, each, site.slot_name(each.slot), _triage)]
    return WatchOutcome(results=tuple(found))


def _triage(parameters: dict[str, object], key: str) -> bool:
    if deployment := deployment_of("triage"):
        # A key gives the same run each time, so only the first try that is not over yet is ever new.
        return not all(is_over(submit(deployment, parameters, key=f"{key}-{number}")) for number in range(MOST_TRIES))
    with suppress(UnjudgedError):  # It is on the record, and the next poll tries again.
        load_flow("triage")(**parameters)
    return True
