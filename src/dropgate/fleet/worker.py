"""This host as a member of the work pool."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

from dropgate import paths
from dropgate.config.files import suggest
from dropgate.config.queues import POOL, queues_of
from dropgate.config.site import Site, load_site, site_path
from dropgate.errors import DropgateError, InputError
from dropgate.runtime import progress
from dropgate.runtime.cancellation import STOPS

ERRANDS_AT_ONCE = 4
SITE_CHECK_S = 5
TELL_EVERY_S = 120
STOP_LIMIT_S = 25


async def _while_unchanged(name: str, queues: tuple[list[str], list[str]]) -> None:
    """A box that is lent out must stop taking the fleet's work. What it was running is queued again."""
    while True:
        await asyncio.sleep(SITE_CHECK_S)
        with suppress(InputError):  # A file that is being edited.
            site = load_site()
            if name not in site.hosts or queues_of(site, name) != queues:
                break
    raise InputError(f"The site file has changed the work that {name} takes.", "Start the worker again if it should.")


def _keep_telling() -> None:
    """What site file and version this host has, for the others' `status` and `doctor`."""
    from dropgate.registry.hosts import own_copy, tell
    from dropgate.registry.store import Registry

    told, told_s = None, 0.0
    while True:
        with suppress(DropgateError):
            site = load_site()
            if (sections := own_copy(site).sections) != told or time.time() - told_s > TELL_EVERY_S:
                tell(Registry(site), site, worker=True)
                told, told_s = sections, time.time()
        time.sleep(SITE_CHECK_S)


def work(site: Site) -> None:
    """Two of Prefect's process workers, so that a poll of the hub or a sweep never keeps a triage from the GPU."""
    name, host = site.this_host()
    if name not in site.hosts:
        fix = f"List it under hosts, or set DROPGATE_HOST. {suggest(name, site.hosts) if site.hosts else ''}"
        raise InputError(f"This machine, {name}, is not in the site file.", fix)
    if host.role == "sandbox":
        raise InputError(f"{name} is a sandbox, which takes no work from the fleet.", "Run triages on it directly.")
    from prefect import get_client
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    from dropgate.config.tracking import check_shared
    from dropgate.fleet.deploying import remove_old_automation
    from dropgate.fleet.idle import keep_filling
    from dropgate.fleet.lookahead import keep_looking_ahead
    from dropgate.orchestration.deployments import find_deployment
    from dropgate.orchestration.liveness import requeue_silent_runs
    from dropgate.orchestration.orchestrator import check_server

    check_server()
    check_shared()
    if not find_deployment("triage", site):
        raise InputError("This Prefect server has none of dropgate's flows.", "Run `dropgate deploy` first.")
    # A run starts in another folder, and must find this Python and these files from there.
    os.environ.update(
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        DROPGATE_HOME=str(paths.home()),
        DROPGATE_CACHE=str(paths.cache()),
        DROPGATE_SITE=str(site_path()),
        PREFECT_LOGGING_EXTRA_LOGGERS=progress.log.name,
    )
    with get_client(sync_client=True) as client:
        remove_old_automation(client)
    threading.Thread(target=requeue_silent_runs, daemon=True).start()
    threading.Thread(target=_keep_telling, daemon=True).start()
    for_gpus, errands = queues_of(site, name)
    for beside_the_work in (keep_looking_ahead, keep_filling):
        threading.Thread(target=beside_the_work, args=(for_gpus,), daemon=True).start()
    progress.say(f"{name} takes work from: {', '.join(for_gpus + errands)}. Ctrl-C stops it.")

    async def both() -> None:
        async with get_client() as client:  # A worker that names a queue which is not there gets no work at all.
            for queue in for_gpus + errands:
                with suppress(ObjectAlreadyExists):
                    await client.create_work_queue(queue, work_pool_name=POOL)
        lanes = ((name, for_gpus, 1), (f"{name} errands", errands, ERRANDS_AT_ONCE))
        workers = [
            ProcessWorker(POOL, queues, called, prefetch_seconds=0.1, limit=limit) for called, queues, limit in lanes
        ]
        await asyncio.gather(*(worker.start() for worker in workers), _while_unchanged(name, (for_gpus, errands)))

    _until_stopped(both())


def _until_stopped(work: Coroutine[None, None, None]) -> None:
    """Prefect's workers tell their server that they are stopping, and retry for minutes if it has gone. So they get
    a time limit. Their runs end with this process."""

    def leave() -> None:
        progress.say(f"The workers did not stop within {STOP_LIMIT_S} s, and are ended.")
        os._exit(0)

    def stop(*_: object) -> None:
        timer = threading.Timer(STOP_LIMIT_S, leave)
        timer.daemon = True
        timer.start()
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)

    with asyncio.Runner() as runner:
        task = (loop := runner.get_loop()).create_task(work)
        for number in STOPS:
            signal.signal(number, stop)
        try:
            loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
