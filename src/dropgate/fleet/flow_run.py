"""How a worker starts a run: Prefect's own engine, in a process that does not outlive the worker."""

import logging
import os
import runpy
import signal
import threading
import time
from uuid import UUID

from dropgate.orchestration.orchestrator import WORKERS_RUN
from dropgate.runtime import progress
from dropgate.runtime.processes import collect_rarely


def _die_with(worker: int) -> None:
    while os.getppid() == worker:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    collect_rarely()
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    from dropgate.orchestration.liveness import beat  # It imports Prefect, which takes seconds.

    threading.Thread(target=beat, args=(UUID(os.environ[WORKERS_RUN]),), daemon=True).start()
    progress.log.setLevel(logging.INFO)
    runpy.run_module("prefect.engine", run_name="__main__")
