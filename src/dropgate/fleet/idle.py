"""An idle bench completes the answers of incumbents that passed early, and stops when anything wants its GPUs."""

import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from dropgate import paths
from dropgate.config.site import load_site
from dropgate.engine.server.lease import check_window, is_idle, last_wanted_s
from dropgate.errors import DropgateError
from dropgate.hardware.machine import this_machine
from dropgate.orchestration.queue import next_triage
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.processes import Child

IDLE_S = 20
RETRY_S = 1800


def keep_filling(queues: Sequence[str]) -> None:
    """Each in a process of its own, which ends with the worker."""
    not_before_s: dict[tuple[str, str], float] = {}
    was_idle = False
    while True:
        time.sleep(IDLE_S / 2)
        with suppress(DropgateError, OSError):
            was_idle, has_been_idle = _may_fill(queues), was_idle
            gaps = _gaps() if was_idle and has_been_idle else []
            if gap := next((gap for gap in gaps if not_before_s.get(gap, 0) <= time.time()), None):
                not_before_s[gap], was_idle = time.time() + _fill(gap[0]), False


def _may_fill(queues: Sequence[str]) -> bool:
    machine = this_machine(load_site())
    if machine.role != "bench" or not machine.host.backfill or time.time() - last_wanted_s() < IDLE_S:
        return False
    check_window(machine)
    return is_idle(machine) and next_triage(queues, due_by_s=time.time()) is None


def _gaps() -> list[tuple[str, str]]:
    """Slots, each with the run that its incumbent passed early in."""
    models = Registry(site := load_site()).models
    return [(slot, held.run_id) for slot in site.slots if (held := models.incumbent(slot)) and held.items_used]


def _fill(slot: str) -> float:
    """Gives the seconds until it is worth trying again."""
    began_s, log = time.time(), paths.home() / "backfill.log"
    progress.say(f"Idle, so asking the incumbent of {slot} the rest of its suite.")
    log.unlink(missing_ok=True)
    with Child([sys.executable, "-P", "-m", __name__, slot], env=os.environ, log=log) as child:
        while child.status is None and last_wanted_s() < began_s:
            time.sleep(0.2)
        if child.status is None:
            progress.say(f"The incumbent of {slot} gives way to a run; its answers so far are kept.")
            return 0
        progress.say(f"The incumbent of {slot}: {''.join(child.output(2000).splitlines()[-1:])}")
        return RETRY_S if child.status else math.inf


if __name__ == "__main__":
    from dropgate.pipeline.backfill import backfill

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engine has gone before the lease does.
    try:
        print(f"{backfill(sys.argv[1])}.")
    except DropgateError as error:
        sys.exit(f"left for later. {error.message}")
