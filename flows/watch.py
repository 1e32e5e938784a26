"""Has a model dropped?"""

from contextlib import suppress
from functools import partial

from filelock import FileLock
from prefect import flow

from dropgate import paths
from dropgate.config.site import Site, load_site
from dropgate.errors import InputError
from dropgate.fleet.watch import MOST_TRIES, WatchOutcome, poll
from dropgate.orchestration.deployments import find_deployment
from dropgate.orchestration.dispatch import is_over, movable, submit
from dropgate.orchestration.liveness import was_withdrawn
from dropgate.orchestration.orchestrator import load_flow
from dropgate.outcome.run import UnjudgedError
from dropgate.registry.store import Registry


@flow(name="watch", persist_result=False)
@movable
def watch() -> WatchOutcome:
    """Polls the hub once for each of the site's watches, and triages every new checkpoint."""
    site = load_site()
    registry, start = Registry(site), partial(_triage, site)
    if site.in_sandbox:
        raise InputError("A sandbox cannot watch: the benches would never see what it found.")
    with FileLock(paths.home() / "watch.lock"):
        found = [seen for each in site.watches for seen in poll(registry, each, site.slot_name(each.slot), start)]
    return WatchOutcome(results=tuple(found))


def _triage(site: Site, parameters: dict[str, object], key: str) -> bool:
    if deployment := find_deployment("triage", site):
        # A key gives the same run each time, so only the first try that is not over yet is ever new.
        for number in range(MOST_TRIES):
            if was_withdrawn(run := submit(deployment, parameters, key=f"{key}-{number}")):
                break
            if not is_over(run):
                return True
        return False
    with suppress(UnjudgedError):  # It is on the record, and the next poll tries again.
        load_flow("triage")(**parameters)
    return True
