"""What `doctor` looks at besides the cards: the site's files, the services, the disks and the token."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from dropgate import paths
from dropgate.checkpoint import hub
from dropgate.config.queues import POOL
from dropgate.config.site import Site, site_path
from dropgate.config.tracking import check_shared, has_records
from dropgate.conversion.recipe import load_recipe
from dropgate.errors import DropgateError
from dropgate.evaluation.dataset.prompts import read_prompts
from dropgate.evaluation.suite import find_suite, load_suite
from dropgate.findings import Finding, block, note, some, warn
from dropgate.runtime.values import GIB

ENGINE_DISK_GIB = 15


def examine(site: Site) -> list[Finding]:
    """A mistake in a file is raised, as any command would."""
    for slot in site.slots.values():
        load_suite(find_suite(slot.suite, site_path().parent))
        read_prompts(slot.load.prompts)
    for recipe in {*site.sweep.recipes, *(slot.quantize for slot in site.slots.values())} - {"none", "auto"}:
        load_recipe(recipe)
    findings: list[Finding] = []
    checks: tuple[Callable[[Site], Iterator[Finding]], ...] = (_disks, _mlflow, _prefect, _token, _windows, _suites)
    for check in checks:
        try:
            findings += check(site)
        except DropgateError as error:
            findings.append(block("service-down", error.message, error.fix))
    return findings


def _disks(_: Site) -> Iterator[Finding]:
    hub_cache = Path(constants.HF_HUB_CACHE).absolute()
    folders = {"HF_HOME": next(path for path in (hub_cache, *hub_cache.parents) if path.exists())}
    folders |= {"DROPGATE_HOME": paths.home(), "DROPGATE_CACHE": paths.cache()}
    for variable, folder in folders.items():
        if (free_gib := shutil.disk_usage(folder).free / GIB) < ENGINE_DISK_GIB:
            message = f"{folder} has {free_gib:.0f} GiB free; an engine alone takes up to {ENGINE_DISK_GIB}."
            yield warn("low-disk", message, f"Run `dropgate gc`, or move {variable}.")


def _mlflow(site: Site) -> Iterator[Finding]:
    if os.environ.get("MLFLOW_TRACKING_URI"):
        from dropgate.registry.hosts import compare_hosts
        from dropgate.registry.store import Registry

        Registry(site).models.slots()
        with suppress(DropgateError):  # An account that may only read.
            yield from compare_hosts(Registry(site), site)
    if site.hosts and (name := site.this_host()[0]) not in site.hosts:
        message = f"{name} is not among the site's hosts, so it cannot promote or roll back."
        yield warn("host-unlisted", message, "Add it to hosts, or set DROPGATE_HOST to its name there.")
    if site.is_fleet and not all(map(os.environ.get, ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"))):
        fix = "Set MLFLOW_TRACKING_URI and PREFECT_API_URL on every host."
        yield warn("not-joined", "This host is not connected to the site's MLflow and Prefect servers.", fix)


def _prefect(site: Site) -> Iterator[Finding]:
    if not os.environ.get("PREFECT_API_URL") or site.in_sandbox:
        return
    from prefect import get_client

    from dropgate.orchestration.deployments import find_deployment

    if not find_deployment("triage", site):
        yield warn("not-joined", "The Prefect server has none of dropgate's flows.", "Run `dropgate deploy`.")
        return
    check_shared()
    with get_client(sync_client=True) as client:
        online = {worker.name for worker in client.read_workers_for_work_pool(POOL) if worker.status.value == "ONLINE"}
    wanted = [
        name for name, host in site.hosts.items() if host.role == "bench" or (host.role == "production" and host.window)
    ]
    if absent := [name for name in wanted if name not in online]:
        yield warn("worker-absent", f"No worker is online on {some(absent)}.", "Run `dropgate worker` there.")


def _token(_: Site) -> Iterator[Finding]:
    try:
        account = hub.account()
    except DropgateError as error:
        yield warn("hub-token", error.message, error.fix)
        return
    yield note(
        "hub-token",
        f"The hub token is {account}'s." if account else "There is no hub token, so gated repos cannot be read.",
    )


def _windows(site: Site) -> Iterator[Finding]:
    for name, host in site.hosts.items():
        if host.role == "production" and site.is_fleet and not (host.window and host.free):
            lacks = "free and restore commands" if host.window else "window"
            yield note(
                "production-unused", f"{name} has no {lacks}, so models that need its GPUs will be inconclusive."
            )


def _suites(site: Site) -> Iterator[Finding]:
    from dropgate.pipeline.outlook import recent_triages, slot_outlook
    from dropgate.registry.store import Registry

    for name, slot in site.slots.items():
        runs = []
        with suppress(DropgateError):  # `_mlflow` has said what is wrong with it.
            runs = recent_triages(Registry(site), name) if has_records() else []
        yield from slot_outlook(name, slot, runs)
