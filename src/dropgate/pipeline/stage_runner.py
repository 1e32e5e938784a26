"""Runs stages one after another, and gathers what they find into an outcome."""

import time
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from dropgate.findings import Part, Staged, apply_waivers
from dropgate.outcome.parts import Course, StageTime
from dropgate.outcome.run import Outcome
from dropgate.runtime import cancellation, progress

P = ParamSpec("P")
T = TypeVar("T")
Execute = Callable[[str, Callable[[], Staged[Any]]], Staged[Any]]
"""Runs a stage's work under its name."""


class Ended(Exception):
    """A finding has ended the run."""


def directly(_: str, work: Callable[[], Staged[T]]) -> Staged[T]:
    return work()


class StageRunner:
    def __init__(self, outcome: Outcome, waivers: Mapping[str, str] = {}, execute: Execute = directly) -> None:
        self.outcome, self._waivers, self._execute = outcome, waivers, execute

    @property
    def ended(self) -> bool:
        return any(finding.ends_run for finding in self.outcome.findings)

    def learn(self, *parts: Part) -> None:
        self.outcome = self.outcome.having(*parts)

    def stage(self, function: Callable[P, Staged[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises `Ended` if one of its findings ends the run."""
        value = self.attempt(function, *args, **kwargs)
        self.leave_if_ended()
        return value

    def attempt(self, function: Callable[P, Staged[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """The caller looks at `ended`. The outcome goes on naming the stage that ended the run."""

        def work() -> Staged[T]:
            with cancellation.interruptible():
                return function(*args, **kwargs)

        if not self.ended:
            self.learn(Course(stage=function.__name__))
        self.before_stage()
        return self.timed(function.__name__, work)

    def leave_if_ended(self) -> None:
        if self.ended:
            raise Ended

    def before_stage(self) -> None:
        """For a run that is recorded."""

    def timed(self, name: str, work: Callable[[], Staged[T]]) -> T:
        progress.stage_began(name)
        began, summary, ok = time.monotonic(), "did not finish", False
        try:
            cancellation.check_signal()
            staged: Staged[T] = self._execute(name, work)
            findings = apply_waivers(staged.findings, self._waivers)
            new = tuple(finding for finding in findings if finding not in self.outcome.findings)  # Stages may recur.
            self.learn(Course(findings=self.outcome.findings + new), *staged.parts)
            summary, ok = staged.summary, not any(finding.ends_run for finding in findings)
            return staged.value
        finally:
            timing = StageTime(name=name, seconds=round(time.monotonic() - began, 2), summary=summary)
            self.learn(Course(stages=(*self.outcome.stages, timing)))
            progress.stage_ended(name, summary, timing.seconds, ok)
