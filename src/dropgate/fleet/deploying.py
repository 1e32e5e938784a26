"""Registering `prefect.yaml`'s flows with a Prefect server."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyOptions
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker

from dropgate import paths
from dropgate.config.queues import POOL
from dropgate.config.site import Site
from dropgate.errors import InputError
from dropgate.orchestration.orchestrator import check_server, load_flow
from dropgate.runtime.values import Frozen

REQUEUE = "dropgate: queue a silent run again"
"""An automation of format 1's deployments, which would queue runs again beside `liveness.py`."""


class Deployed(Frozen):
    flow: str
    queue: str
    schedules: tuple[str, ...]


def installed_folder() -> dict[str, str]:
    """The deployments' pull step: each worker runs the flows that it has installed."""
    return {"directory": str(paths.bundled())}


def deploy(site: Site) -> list[Deployed]:
    check_server()
    project = yaml.safe_load(paths.bundled("prefect.yaml").read_bytes())
    with get_client(sync_client=True) as client:
        template = ProcessWorker.get_default_base_job_template()
        with suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
        remove_old_automation(client)
        return [_deploy(client, entry, project["pull"], site) for entry in project["deployments"]]


def _deploy(client: SyncPrefectClient, entry: Mapping[str, Any], pull: list[Any], site: Site) -> Deployed:
    name, pool, limit = entry["entrypoint"].partition(":")[2], entry["work_pool"], entry.get("concurrency_limit", {})
    flow = load_flow(name)
    crons = [CronSchedule(**schedule) for schedule in entry.get("schedules", ())]
    if own := getattr(site.schedules, name, None):
        try:
            crons = [] if own == "never" else [CronSchedule(cron=own, timezone="UTC")]
        except ValueError:
            raise InputError(f"schedules.{name}: {own!r} is not a valid cron line.") from None
    crons = [CronSchedule(cron=each.cron, timezone=site.schedules.timezone or each.timezone) for each in crons]
    if name == "watch" and not site.watches:
        crons = []
    client.create_deployment(
        client.create_flow(flow),
        entry["name"],
        entrypoint=entry["entrypoint"],
        description=flow.description,
        tags=entry["tags"],
        pull_steps=pull,
        work_pool_name=pool["name"],
        work_queue_name=pool["work_queue_name"],
        job_variables=pool["job_variables"],
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        schedules=[DeploymentScheduleCreate(schedule=cron) for cron in crons],
        concurrency_limit=limit.get("limit"),
        concurrency_options=ConcurrencyOptions(collision_strategy=limit["collision_strategy"]) if limit else None,
    )
    return Deployed(flow=name, queue=pool["work_queue_name"], schedules=tuple(cron.cron for cron in crons))


def remove_old_automation(client: SyncPrefectClient) -> None:
    for automation in client.read_automations_by_name(REQUEUE):
        client.delete_automation(automation.id)
