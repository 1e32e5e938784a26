"""A triage's first two stages need neither Prefect nor MLflow, so the command begins them while those start."""

from concurrent.futures import Future
from threading import Thread

from dropgate.checkpoint.source import Source
from dropgate.findings import Staged
from dropgate.pipeline.request import Job
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages import inspection
from dropgate.pipeline.stages.inspection import Inspection


class HeadStart:
    """A planned job, and its stages `resolve` and `inspect`. Each takes its early result once, if it has one."""

    __slots__ = ("_inspected", "_resolved", "job")  # With no `__dict__`, Prefect records only this parameter's type.

    def __init__(self, job: Job) -> None:
        self.job = job.exactly()
        self._resolved: Future[Staged[Source]] | None = None
        self._inspected: Future[Staged[Inspection]] | None = None

    def begin(self) -> None:
        import dropgate.checkpoint.hub  # noqa: F401 (so that two threads do not import the hub's client at once)

        resolved = self._resolved = Future()
        inspected = self._inspected = Future()

        def both() -> None:
            try:
                resolved.set_result(source := inspection.resolve(self.job.model_ref))
                inspected.set_result(inspection.inspect(source.value, self.job.settings))
            except Exception as error:
                (inspected if resolved.done() else resolved).set_exception(error)

        Thread(target=both, daemon=True).start()

    @property
    def found_a_fault(self) -> bool:
        """So far."""
        done = [each for each in (self._resolved, self._inspected) if each and each.done()]
        return any(each.exception() or any(finding.ends_run for finding in each.result().findings) for each in done)

    def resolve(self) -> Staged[Source]:
        early, self._resolved = self._resolved, None
        if early is None:
            self._inspected = None  # After a first try that failed, it will never come.
        return early.result() if early else inspection.resolve(self.job.model_ref)

    def inspect(self, source: Source, settings: Settings) -> Staged[Inspection]:
        """The slot's engine may have turned out to be another."""
        early, self._inspected = self._inspected, None
        if early:
            early.exception()
        return early.result() if early and settings == self.job.settings else inspection.inspect(source, settings)
