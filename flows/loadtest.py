"""Is the served slot fast enough? Only production can say."""

import tempfile
from pathlib import Path

from prefect import flow

from dropgate.config.units import seconds_of
from dropgate.engine.bench import Bench
from dropgate.engine.lease import check_window
from dropgate.errors import InfrastructureError
from dropgate.fleet.dispatch import movable
from dropgate.pipeline.job import plan_brief
from dropgate.registry.store import Registry
from dropgate.speed.driving import check_host, drive, find_target
from dropgate.speed.figures import LoadTest
from dropgate.speed.report import publish


@flow(name="loadtest", flow_run_name="loadtest {slot}", persist_result=False)
@movable
def loadtest(
    slot: str, duration: str = "10m", concurrency: list[int] | None = None, url: str | None = None
) -> LoadTest:
    """`duration` is shared among the levels of concurrency. `url` is for a slot that something else serves."""
    brief, seconds, registry = plan_brief(slot), seconds_of("duration", duration), Registry()
    check_host(brief)
    with tempfile.TemporaryDirectory() as scratch:
        with Bench(Path(scratch)) as bench:
            try:
                target = find_target(brief, url, registry, bench)
                measured = drive(brief, target, concurrency or list(brief.slot.load.concurrency), seconds, bench.folder)
            except InfrastructureError:
                check_window(brief.machine)  # If its end stopped the test, that is put off to the next.
                raise
        return publish(registry, measured, Path(scratch))
