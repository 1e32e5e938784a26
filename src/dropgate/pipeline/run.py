"""A run's record: it is in MLflow from its start, and ends with a verdict there however it ends."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Protocol, Self

from dropgate.errors import CancelledError, DropgateError, ElsewhereError, InputError, TransientError
from dropgate.findings import Finding, Part, Staged, Verdict, block, verdict_of
from dropgate.outcome.parts import Conclusion, Course, Delivery
from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import RUNNING
from dropgate.pipeline.stage_runner import Ended, Execute, StageRunner, directly
from dropgate.registry.live import LiveRun
from dropgate.registry.outbox import Envelope, deliver_abandoned
from dropgate.registry.store import Registry
from dropgate.runtime import cancellation, progress
from dropgate.runtime.host_faults import host_fault

AGAIN = "Run the same command again; finished work is kept."
log = logging.getLogger(__name__)


class Promoter(Protocol):
    def held_back(self, outcome: Outcome) -> str:
        """Why a pass is not promoted at once, if it is not."""

    def promote(self, outcome: Outcome) -> Staged[None]: ...


class Run(StageRunner):
    """Leaving the `with` block, in any way, logs the verdict and promotes a pass. An `Exception` ends up in `error`,
    unless it is bad input, which leaves no record."""

    def __init__(
        self,
        outcome: Outcome,
        registry: Registry,
        *,
        waivers: Mapping[str, str] = {},
        execute: Execute = directly,
        promoter: Promoter | None = None,
        tags: Mapping[str, str] = {},
        to_resume: str = "",
    ) -> None:
        """`to_resume` is said after any fault, where the same command would not go on from there."""
        super().__init__(outcome, waivers, execute)
        self.registry, self._promoter, self._to_resume = registry, promoter, to_resume
        self._envelope = Envelope.new()
        self.folder = self._envelope.folder
        self.error: BaseException | None = None
        self.is_kept = False
        """Even after bad input."""
        self._live = LiveRun(registry, self.folder, lambda: str(registry.runs.open(outcome, tags).run_id))

    def __enter__(self) -> Self:
        self._live.__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        try:
            if error is None:
                self.learn(Course(stage="verdict"))
            self.error = self._real_cause(None if isinstance(error, Ended) else error)
            return self._end()
        finally:
            self._live.__exit__()

    def before_stage(self) -> None:
        """Keeps what the record will say if this process is killed now."""
        self._learn_id()
        self._envelope.keep(self._broken(self._as_finding(KeyboardInterrupt())))

    def report(self, so_far: Part, metrics: Mapping[str, float], step: int) -> None:
        """For a long stage: keeps what it has learnt so far, and shows it in MLflow if that answers."""
        self.learn(so_far)
        self.before_stage()
        with suppress(TransientError):
            if self.outcome.run_id:
                self.registry.runs.log_step(self.outcome.run_id, metrics, step)

    def _real_cause(self, error: BaseException | None) -> BaseException | None:
        """A library may have lost the exception that a signal or a cancellation raised, or turned it into another."""
        if cancellation.signalled() and isinstance(error, Exception | None):
            error = KeyboardInterrupt()
        self._live.listen()
        self._learn_id()
        if cancellation.reason() and isinstance(error, Exception | None):
            return CancelledError(cancellation.reason())
        return error

    def _end(self) -> bool:
        if isinstance(error := self.error, InputError) and not (self.outcome.boot or self.is_kept):
            self._live.withdraw()
            self._envelope.discard()
            raise error
        concluded = self.outcome.concluded(verdict_of(self.outcome.findings))
        self.outcome = self._broken(self._as_finding(error)) if error else concluded
        progress.now.note(f"{self.outcome.verdict.value}: {self.outcome.reason}")
        goes_on = isinstance(error, Exception | None)
        self._finish() if goes_on else self._leave_interrupted()
        cancellation.check_signal()
        return goes_on

    def _finish(self) -> None:
        promoter = self._promoter if self.outcome.verdict is Verdict.PASS else None
        if promoter and (held_back := promoter.held_back(self.outcome)):
            self.learn(Conclusion(next_step=held_back))
            promoter = None
        try:
            self._envelope.keep(self.outcome)
            self.timed("verdict", partial(self._deliver, still_runs=promoter is not None))
            if promoter:
                self.learn(Course(stage="promote"))
                self.timed("promote", partial(promoter.promote, self.outcome))
                self._envelope.keep(self.outcome)
                self._live.stop_heartbeat()
                self._live.send_own_log()
                self.registry.runs.log(self.outcome, None)
                self.registry.states.refresh(self.outcome.slot)
            self._envelope.discard()
        except Exception as error:
            kept = f"The verdict ({self.outcome.verdict.value}) is kept in {self.folder} for the next run to deliver."
            if self.outcome.verdict is not Verdict.ERROR and not self.outcome.promoted:
                cause = self._as_finding(error)
                fix = f"{kept} {cause.fix}" if isinstance(error, DropgateError) else f"{kept} {AGAIN}"
                self.outcome = self._broken(cause.model_copy(update={"fix": fix}))
        finally:
            self._envelope.release()

    def _deliver(self, *, still_runs: bool) -> Staged[None]:
        """One that goes on to its promotion is still running: publishing weights may take long."""
        deliver_abandoned(self.registry)
        if not still_runs:
            self._live.stop_heartbeat()
        self._live.settle()
        self._learn_id()
        self._envelope.keep(self.outcome)
        delivered = self._envelope.deliver(self.registry, RUNNING if still_runs else None)
        summary = f"{delivered.verdict.value}, logged as run {delivered.run_id}"
        parts = (Delivery(run_id=delivered.run_id, url=delivered.url), Conclusion(next_step=delivered.next_step))
        return Staged(None, summary, parts=parts)

    def _leave_interrupted(self) -> None:
        self._live.stop_heartbeat()
        try:
            self._envelope.keep(self.outcome)
            self._envelope.deliver(self.registry)
            self._envelope.discard()
        except (DropgateError, OSError):
            self._envelope.release()

    def _learn_id(self) -> None:
        if self._live.run_id and not self.outcome.run_id:
            self.learn(self.registry.runs.delivery(self._live.run_id))

    def _broken(self, cause: Finding) -> Outcome:
        return self.outcome.having(Course(findings=(cause, *self.outcome.findings))).concluded(Verdict.ERROR)

    def _as_finding(self, error: BaseException) -> Finding:
        again = self._to_resume or AGAIN
        if not isinstance(error, Exception):
            return block("interrupted", "The run was interrupted.", again)
        if isinstance(error, CancelledError):
            return block("cancelled", error.message, again)
        if isinstance(error, ElsewhereError):
            message = f"The run was stopped, and goes on in the next window. {error.message}"
            return block("interrupted", message, error.fix)
        if fault := error if isinstance(error, DropgateError) else host_fault(error):
            return block("our-fault", fault.message, f"{fault.fix} {self._to_resume}".strip() or again)
        if isinstance(error, OSError):
            return block("our-fault", f"This host failed: {error}.", again)
        log.error("unexpected failure", exc_info=error)
        message = f"dropgate broke: {type(error).__name__}: {error}"
        return block("our-fault", message, "Run it with -v for the traceback.")
