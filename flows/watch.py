"""Has a model dropped?"""

from contextlib import suppress

from filelock import FileLock
from prefect import flow

from dropgate import paths
from dropgate.config.site import load_site
from dropgate.errors import UnjudgedError
from dropgate.fleet.dispatch import movable, submit
from dropgate.fleet.starting import deployment_of
from dropgate.fleet.watching import WatchOutcome, poll
from dropgate.pipeline.orchestrator import load_flow
from dropgate.registry.store import Registry


@flow(name="watch", persist_result=False)
@movable
def watch() -> WatchOutcome:
    """Polls the hub once for each of the site's watches, and triages every new checkpoint."""
    site, registry = load_site(), Registry()
    with FileLock(paths.home() / "watch.lock"):
        found = [seen for each in site.watches for seen in poll(registry, each, site.slot_name(each.slot), _triage)]
    return WatchOutcome(results=tuple(found))


def _triage(parameters: dict[str, object], key: str) -> None:
    if deployment := deployment_of("triage"):
        submit(deployment, parameters, key=key)
    else:
        with suppress(UnjudgedError):  # It is on the record, and the next poll tries again.
            load_flow("triage")(**parameters)
