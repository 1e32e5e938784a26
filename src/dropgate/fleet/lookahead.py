"""While a worker's GPU is held, the weights of the next triage in its queues are pulled and scanned."""

import json
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from dropgate import paths
from dropgate.checkpoint.pull import bytes_to_pull
from dropgate.checkpoint.scan import scan
from dropgate.errors import DropgateError
from dropgate.findings import Staged, apply_waivers
from dropgate.orchestration.queue import next_triage
from dropgate.pipeline.request import TriageRequest, plan_job
from dropgate.pipeline.stages.baseline import on_slots_engine
from dropgate.pipeline.stages.fitting import dry_boot, fit
from dropgate.pipeline.stages.inspection import inspect, resolve
from dropgate.pipeline.stages.preparation import pull
from dropgate.pipeline.stages.routing import baseline_test, best_host
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.processes import Child

T = TypeVar("T")
LOOK_EVERY_S = 5
WAITED_S = 15
"""Longer than an idle worker takes to notice a run."""


def keep_looking_ahead(queues: Sequence[str]) -> None:
    """Each in a process of its own, which ends with the worker. Its failures are left for the run itself to meet."""
    done = None
    while True:
        time.sleep(LOOK_EVERY_S)
        with suppress(DropgateError, OSError):
            if (run := next_triage(queues, due_by_s=time.time() - WAITED_S)) and run.id != done:
                done, log = run.id, paths.home() / "lookahead.log"
                progress.say(f"{run.parameters.get('model')} is next; fetching it meanwhile.")
                log.unlink(missing_ok=True)
                command = [sys.executable, "-P", "-m", __name__, json.dumps(run.parameters)]
                with Child(command, env=os.environ, log=log) as child:
                    child.wait()


def fetch_for(parameters: Mapping[str, Any]) -> None:
    """Only what the run would fetch on this host, and only if the disk has as much again for the run in hand."""
    job = on_slots_engine(plan_job(TriageRequest.model_validate(parameters))).exactly()
    settings = job.settings

    def passed(staged: Staged[T]) -> T:
        for finding in apply_waivers(staged.findings, settings.slot.waive):
            if finding.ends_run:
                sys.exit(f"Not fetched: {finding.message}")
        return staged.value

    inspection = passed(inspect(resolve(job.model_ref).value, settings))
    has_baseline, checkpoint = baseline_test(settings, Registry(settings.site)), inspection.checkpoint
    if job.may_move and best_host(inspection, settings, has_baseline) is not settings.machine:
        sys.exit("Not fetched: it is work for another host.")
    for stage in (fit, dry_boot) if settings.dry_boots else (fit,):
        passed(stage(inspection, settings))
    if 2 * bytes_to_pull(checkpoint) > shutil.disk_usage(checkpoint.folder).free:
        sys.exit("Not fetched: the disk has too little room.")
    print(pull(inspection).summary, scan(checkpoint).summary, sep="; ")


if __name__ == "__main__":
    os.nice(19)
    fetch_for(json.loads(sys.argv[1]))
