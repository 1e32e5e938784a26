"""A triage's or a rehearsal's run: its stages are Prefect tasks, it may hold the GPUs, and people hear of its end."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import httpx
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.runtime import flow_run

from dropgate.engine.server.bench import Bench
from dropgate.engine.server.lease import check_window
from dropgate.errors import CancelledError, ElsewhereError
from dropgate.findings import Staged, Verdict
from dropgate.orchestration.liveness import withdrawn, worker_tags
from dropgate.orchestration.notifying import notify
from dropgate.orchestration.tasks import as_task
from dropgate.outcome.parts import Conclusion
from dropgate.outcome.run import Outcome, UnjudgedError
from dropgate.pipeline.approval import still_stands
from dropgate.pipeline.context import Context
from dropgate.pipeline.finalize import keep_crash, release_gpus
from dropgate.pipeline.notification import notification
from dropgate.pipeline.request import WAITS, Job
from dropgate.pipeline.run import Run
from dropgate.pipeline.stage_runner import Ended
from dropgate.registry.promotion import alias
from dropgate.registry.store import Registry
from dropgate.reports.markdown import run_description


@contextmanager
def running(job: Job) -> Iterator[tuple[Run, Context]]:
    """Leaving the block gives the GPUs back, logs the verdict, promotes a pass and notifies. Only `error` raises."""
    settings, registry = job.settings, Registry(job.settings.site)
    if job.here:
        check_window(settings.machine)
    outcome = job.opening_outcome(flow_run.ui_url if os.environ.get("PREFECT_API_URL") else None)
    promoter = _Promoter(job, registry)
    run = Run(outcome, registry, waivers=settings.slot.waive, execute=as_task, promoter=promoter, tags=worker_tags())
    budget_hours = settings.slot.budget if job.kind == "triage" else None  # A rehearsal cannot be resumed.
    bench = Bench(run.folder, on_crash=partial(keep_crash, job.kind), budget_s=3600 * (budget_hours or math.inf))
    with run, _giving_back(run, bench, job):
        yield run, Context(job, registry, bench)
    if not (isinstance(run.error, ElsewhereError | CancelledError) or run.outcome.overtaken or job.screens):
        _announce(run.outcome, job)
    if run.outcome.verdict is Verdict.ERROR:
        raise UnjudgedError(run.outcome.reason, run.outcome) from run.error


@contextmanager
def _giving_back(run: Run, bench: Bench, job: Job) -> Iterator[None]:
    left_by: BaseException | None = None
    try:
        yield
    except BaseException as error:
        left_by = error
    run.outcome, cause = release_gpus(bench, job.settings, run.outcome, None if isinstance(left_by, Ended) else left_by)
    run.is_kept = bench.lease.window_closed
    if cause or left_by:
        raise cause or Ended


@dataclass(frozen=True)
class _Promoter:
    job: Job
    registry: Registry

    def held_back(self, outcome: Outcome) -> str:
        if (approved := self.job.approved) is None:
            return self.job.held_back
        if outcome.candidate and outcome.candidate.id != approved.candidate_id:
            return f"The files, flags or engine are no longer those that were approved. {WAITS}"
        news = (finding for finding in outcome.reservations if finding.code not in approved.knew_of)
        unseen = (f"The run that was approved did not show this: {finding.message} {WAITS}" for finding in news)
        return self.job.held_back or next(unseen, "")

    def promote(self, outcome: Outcome) -> Staged[None]:
        job, site = self.job, self.job.settings.site
        if why := withdrawn():
            return Staged(None, "cancelled", parts=(Conclusion(next_step=f"Not promoted. {why}"),))
        by = job.approved.by if job.approved else site.this_user() if job.adopts else None
        asked_s, stands = flow_run.scheduled_start_time.timestamp(), partial(still_stands, outcome, site)
        return alias.promote(self.registry, outcome, by=by, asked_s=asked_s, stands=stands)


def _announce(outcome: Outcome, job: Job) -> None:
    site = job.settings.site
    with suppress(httpx.HTTPError):  # The verdict is in MLflow, whatever has become of Prefect.
        create_markdown_artifact(run_description(outcome), description="The verdict")
        if outcome.url:
            create_link_artifact(outcome.url, "The run in MLflow")
    if outcome.verdict in site.notify.verdicts and not site.not_trusted:
        notify(site.notify, *notification(outcome))
