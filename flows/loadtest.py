"""Is the served slot fast enough? Only production can say."""

import tempfile
from pathlib import Path

from prefect import flow

from dropgate.config.units import seconds_of
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.lease import check_window
from dropgate.errors import InfrastructureError
from dropgate.loadtest.benchmark import check_host, drive, find_target
from dropgate.loadtest.figures import LoadTest
from dropgate.loadtest.report import publish
from dropgate.orchestration.dispatch import movable
from dropgate.orchestration.liveness import worker_tags
from dropgate.pipeline.settings import load_settings
from dropgate.registry.live import in_sight_meanwhile
from dropgate.registry.store import Registry


@flow(name="loadtest", flow_run_name="loadtest {slot}", persist_result=False)
@movable
def loadtest(
    slot: str, duration: str = "10m", concurrency: list[int] | None = None, url: str | None = None
) -> LoadTest:
    """`duration` is shared among the levels of concurrency. `url` is for a slot that something else serves."""
    settings, seconds = load_settings(slot), seconds_of("duration", duration)
    registry = Registry(settings.site)
    check_host(settings)
    with tempfile.TemporaryDirectory() as scratch:
        tags = {"kind": "loadtest", "slot": slot, "model": slot, **worker_tags()}
        with Bench(Path(scratch)) as bench, in_sight_meanwhile(registry, f"loadtest {slot}", tags):
            try:
                target = find_target(settings, url, registry, bench)
                measured = drive(
                    settings, target, concurrency or list(settings.slot.load.concurrency), seconds, bench.folder
                )
            except InfrastructureError:
                check_window(settings.machine)  # If its end stopped the test, that is put off to the next.
                raise
        return publish(registry, measured, Path(scratch))
