"""Runs stages as Prefect tasks, gathers their findings, and sees that every run ends with a recorded verdict."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

import httpx
from prefect import Task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run

from dropgate.engine.server.bench import Bench
from dropgate.engine.server.lease import check_window
from dropgate.errors import CancelledError, DropgateError, ElsewhereError, InputError, TransientError
from dropgate.findings import Finding, Part, Staged, Verdict, apply_waivers, block, verdict_of
from dropgate.orchestration.liveness import withdrawn, worker_tags
from dropgate.orchestration.notifying import notify
from dropgate.outcome.parts import Conclusion, Course, Delivery, Endurance, StageTime
from dropgate.outcome.run import Outcome, UnjudgedError
from dropgate.outcome.standing import RUNNING
from dropgate.pipeline.approval import still_stands
from dropgate.pipeline.finalize import release_card, witness_for
from dropgate.pipeline.notification import notification
from dropgate.pipeline.request import WAITS, Job
from dropgate.pipeline.terms import terms_of
from dropgate.registry.live import LiveRun
from dropgate.registry.outbox import Envelope, deliver_abandoned
from dropgate.registry.promotion import alias
from dropgate.registry.store import Registry
from dropgate.reports.markdown import run_description
from dropgate.runtime import cancellation, progress
from dropgate.runtime.host_faults import host_fault

P = ParamSpec("P")
T = TypeVar("T")
RETRY_DELAYS_S: list[float] = [1, 5]
AGAIN = "Run the same command again; finished work is kept."
log = logging.getLogger(__name__)


class _Ended(Exception):
    """A finding has ended the run."""


class Run:
    """Leaving the `with` block, in any way, logs the verdict and promotes a pass."""

    def __init__(self, job: Job) -> None:
        if job.here:
            check_window(job.settings.machine)
        self._job = job
        self._failing = False
        self._envelope = Envelope.new()
        self.folder = self._envelope.folder
        self.registry = Registry(job.settings.site)
        budget_hours = job.settings.slot.budget if job.kind == "triage" else None  # A rehearsal cannot be resumed.
        self.bench = Bench(self.folder, witness=witness_for(job.kind), budget_s=3600 * (budget_hours or math.inf))
        machine = job.settings.machine
        self.outcome = Outcome(
            kind=job.kind,
            barred=job.barred,
            parameters=dict(job.parameters),
            terms=job.terms or terms_of(job.settings.site.slots[job.settings.slot_name], job.settings.site),
            site_engine=job.settings.site_engine,
            flow_run_url=flow_run.ui_url if os.environ.get("PREFECT_API_URL") else None,
            model=job.reference.name,
            slot=job.settings.slot_name,
            suite=job.suite_name,
            engine=str(job.settings.engine),
            host=machine.name,
            gpu=machine.gpu,
            driver=machine.driver,
            command=job.command,
            tags=dict(job.tags),
            started_s=time.time(),
        )

    def __enter__(self) -> Self:
        opening = partial(self.registry.runs.open, self.outcome, worker_tags())
        self._live = LiveRun(self.registry, self.folder, lambda: str(opening().run_id)).__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        try:
            return self._end(error)
        finally:
            self._live.__exit__()

    def _end(self, error: BaseException | None) -> bool:
        cut_short, error = error is not None, None if isinstance(error, _Ended) else error
        self.outcome, error = release_card(self.bench, self._job.settings, self.outcome, error)
        if cancellation.signalled() and isinstance(error, Exception | None):
            error = KeyboardInterrupt()
        self._live.listen()
        self._learn_id()
        if cancellation.reason() and isinstance(error, Exception | None):
            error = CancelledError(cancellation.reason())
        if isinstance(error, InputError) and not (self.outcome.boot or self.bench.window_closed):
            self._live.withdraw()
            self._envelope.discard()
            raise error
        if error is None:
            ended = self.outcome if cut_short else self.outcome.having(Course(stage="verdict"))
            self.outcome = ended.concluded(verdict_of(self.outcome.findings))
        else:
            self.outcome = self._broken(_as_finding(error))
        progress.now.note(f"{self.outcome.verdict.value}: {self.outcome.reason}")
        if error is not None and not isinstance(error, Exception):
            self._leave_interrupted()
            cancellation.check_signal()
            return False
        self._finish()
        cancellation.check_signal()
        if not (isinstance(error, ElsewhereError | CancelledError) or self.outcome.overtaken or self._job.screens):
            self._announce()
        if self.outcome.verdict is Verdict.ERROR:
            raise UnjudgedError(self.outcome.reason, self.outcome) from error
        return True

    def stage(self, function: Callable[P, Staged[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        def work() -> Staged[T]:
            with cancellation.interruptible():
                return function(*args, **kwargs)

        if not self._failing:
            self._learn(Course(stage=function.__name__))
        self._learn_id()
        # What the record will say if this process is killed now.
        self._envelope.keep(self._broken(_as_finding(KeyboardInterrupt())))
        result = self._as_task(function.__name__, work)
        if not self._failing and any(finding.ends_run for finding in self.outcome.findings):
            raise _Ended
        return result

    @contextmanager
    def before_a_fail(self, last_stages: Callable[[], object]) -> Iterator[None]:
        """If a stage in the block fails the candidate, these still run, whatever the budget."""
        try:
            yield
        except _Ended:
            if verdict_of(self.outcome.findings) is Verdict.FAIL:
                self._failing, self.bench.budget_ends_s = True, math.inf
                last_stages()
            raise

    def report(self, so_far: Part, metrics: Mapping[str, float], step: int) -> None:
        """For a long stage: keeps what it has learnt so far, and shows it in MLflow if that answers."""
        self._learn(so_far, Endurance(health=self.bench.health))
        self._learn_id()
        with suppress(TransientError):
            if self.outcome.run_id:
                self.registry.runs.log_step(self.outcome.run_id, metrics, step)
        self._envelope.keep(self._broken(_as_finding(KeyboardInterrupt())))

    def _learn(self, *parts: Part) -> None:
        self.outcome = self.outcome.having(*parts)

    def _learn_id(self) -> None:
        if self._live.run_id and not self.outcome.run_id:
            self._learn(self.registry.runs.delivery(self._live.run_id))

    def _as_task(self, name: str, work: Callable[[], Staged[T]]) -> T:
        # The arguments stay in the closure: Prefect would otherwise walk through every tensor and item in them.
        def stage() -> Callable[[], Staged[T]]:
            staged = work()
            return lambda: staged

        runnable = Task(
            stage,
            name=name,
            retries=len(RETRY_DELAYS_S),
            retry_delay_seconds=RETRY_DELAYS_S,
            retry_condition_fn=_is_transient,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        progress.stage_began(name)
        began, summary, ok = time.monotonic(), "did not finish", False
        try:
            cancellation.check_signal()
            staged = runnable()()
            findings = apply_waivers(staged.findings, self._job.settings.slot.waive)
            new = tuple(finding for finding in findings if finding not in self.outcome.findings)  # Stages may recur.
            self._learn(Course(findings=self.outcome.findings + new), *staged.parts)
            summary, ok = staged.summary, not any(finding.ends_run for finding in findings)
            return staged.value
        finally:
            timing = StageTime(name=name, seconds=round(time.monotonic() - began, 2), summary=summary)
            self._learn(Course(stages=(*self.outcome.stages, timing)))
            progress.stage_ended(name, summary, timing.seconds, ok)

    def _finish(self) -> None:
        passed, held_back, approved = self.outcome.verdict is Verdict.PASS, self._job.held_back, self._job.approved
        if approved and self.outcome.candidate and self.outcome.candidate.id != approved.candidate_id:
            held_back = f"The files, flags or engine are no longer those that were approved. {WAITS}"
        elif approved and (news := [each for each in self.outcome.reservations if each.code not in approved.knew_of]):
            held_back = held_back or f"The run that was approved did not show this: {news[0].message} {WAITS}"
        if passed:
            self._learn(Conclusion(next_step=held_back))
        try:
            self._envelope.keep(self.outcome)
            self._as_task("verdict", partial(self._deliver, goes_on=passed and not held_back))
            if passed and not held_back:
                self._learn(Course(stage="promote"))
                self._as_task("promote", self._promote)
                self._envelope.keep(self.outcome)
                self._live.fall_silent()
                self._live.send_own_log()
                self.registry.runs.log(self.outcome, None)
                self.registry.states.refresh(self.outcome.slot)
            self._envelope.discard()
        except Exception as error:
            kept = f"The verdict ({self.outcome.verdict.value}) is kept in {self.folder} for the next run to deliver."
            if self.outcome.verdict is not Verdict.ERROR and not self.outcome.promoted:
                self.outcome = self._broken(_as_finding(error).model_copy(update={"fix": f"{kept} {AGAIN}"}))
        finally:
            self._envelope.release()

    def _deliver(self, *, goes_on: bool) -> Staged[None]:
        """One that goes on to its promotion is still running: publishing weights may take long."""
        deliver_abandoned(self.registry)
        if not goes_on:
            self._live.fall_silent()
        self._live.settle()
        self._learn_id()
        self._envelope.keep(self.outcome)
        delivered = self._envelope.deliver(self.registry, RUNNING if goes_on else None)
        summary = f"{delivered.verdict.value}, logged as run {delivered.run_id}"
        parts = (Delivery(run_id=delivered.run_id, url=delivered.url), Conclusion(next_step=delivered.next_step))
        return Staged(None, summary, parts=parts)

    def _promote(self) -> Staged[None]:
        job, site = self._job, self._job.settings.site
        by = job.approved.by if job.approved else site.this_user() if job.adopts else None
        if why := withdrawn():
            return Staged(None, "cancelled", parts=(Conclusion(next_step=f"Not promoted. {why}"),))
        stands = partial(still_stands, self.outcome, site)
        asked_s = flow_run.scheduled_start_time.timestamp()
        return alias.promote(self.registry, self.outcome, by=by, asked_s=asked_s, stands=stands)

    def _announce(self) -> None:
        outcome, settings = self.outcome, self._job.settings
        with suppress(httpx.HTTPError):  # The verdict is in MLflow, whatever has become of Prefect.
            create_markdown_artifact(run_description(outcome), description="The verdict")
            if outcome.url:
                create_link_artifact(outcome.url, "The run in MLflow")
        if outcome.verdict in settings.site.notify.verdicts and not settings.site.not_trusted:
            notify(settings.site.notify, *notification(outcome))

    def _leave_interrupted(self) -> None:
        self._live.fall_silent()
        try:
            self._envelope.keep(self.outcome)
            self._envelope.deliver(self.registry)
            self._envelope.discard()
        except (DropgateError, OSError):
            self._envelope.release()

    def _broken(self, cause: Finding) -> Outcome:
        findings = (cause, *self.outcome.findings)
        return self.outcome.having(Course(findings=findings)).concluded(Verdict.ERROR)


def _as_finding(error: BaseException) -> Finding:
    if not isinstance(error, Exception):
        return block("interrupted", "The run was interrupted.", AGAIN)
    if isinstance(error, CancelledError):
        return block("cancelled", error.message, AGAIN)
    if isinstance(error, ElsewhereError):
        return block("interrupted", f"The run was stopped, and goes on in the next window. {error.message}", error.fix)
    if isinstance(error, DropgateError):
        return block("our-fault", error.message, error.fix or AGAIN)
    if fault := host_fault(error):
        return block("our-fault", fault.message, fault.fix)
    if isinstance(error, OSError):
        return block("our-fault", f"This host failed: {error}.", AGAIN)
    log.error("unexpected failure", exc_info=error)
    return block("our-fault", f"dropgate broke: {type(error).__name__}: {error}", "Run it with -v for the traceback.")


def _is_transient(_task: Any, _run: Any, state: State[Any]) -> bool:
    error = state.result(raise_on_failure=False)
    if isinstance(error, TransientError):
        progress.say(f"{error.message} Trying again.")
    return isinstance(error, TransientError)
