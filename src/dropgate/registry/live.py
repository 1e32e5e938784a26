"""A run while it runs: its place in MLflow, its heartbeat, its own log, and polling for `dropgate cancel`."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Self

from dropgate import paths
from dropgate.config.tracking import is_shared
from dropgate.errors import DropgateError
from dropgate.findings import as_plain_text
from dropgate.outcome.standing import ENDED, RUNNING, State
from dropgate.registry.outbox import Envelope
from dropgate.registry.runs.listing import Heartbeat
from dropgate.registry.store import Registry
from dropgate.runtime import cancellation, progress
from dropgate.runtime.values import fingerprint

RUN_LOG = "run.log"
HEARTBEAT_S = 3
LAST_WORD_S = 10
PROGRESS_EVERY_S = 30
UPLOAD_BYTES_PER_S = 100_000
"""A log goes to MLflow whole, so the longer it is, the more seldom."""


def this_home() -> str:
    return fingerprint(paths.home())[:16]


class LiveRun:
    """Nothing here can fail a run: while MLflow is away, the run is only out of sight."""

    def __init__(self, registry: Registry, folder: Path, opening: Callable[[], str]) -> None:
        """`opening` makes the run in MLflow, and gives its id. `folder` is its envelope's."""
        self._registry, self._folder = registry, folder
        self._opening: Callable[[], str] | None = opening
        self._opening_lock = threading.Lock()
        self.run_id: str | None = None
        self._over, self._scopes = threading.Event(), ExitStack()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._uploaded: dict[str, tuple[int, float]] = {}

    def __enter__(self) -> Self:
        with suppress(DropgateError):
            self._open()
        self._cancellation = self._scopes.enter_context(cancellation.cancellable())
        progress.now.stage = ""
        progress.now.journals.append(self._write)
        self._scopes.callback(progress.now.journals.remove, self._write)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_heartbeat()
        self._scopes.close()

    def stop_heartbeat(self) -> None:
        """Before its state is written for the last time."""
        self._over.set()
        self._thread.join(LAST_WORD_S)

    def settle(self) -> None:
        """Whoever delivers the run opens it now, if that is still to do."""
        with self._opening_lock:
            self._opening = None

    def withdraw(self) -> None:
        """It turned out to be no run."""
        self.stop_heartbeat()
        with suppress(DropgateError):
            if self.run_id:
                self._registry.runs.forget(self.run_id)

    def listen(self) -> None:
        """At once, and not at the next beat."""
        with suppress(DropgateError):
            if self.run_id and (decision := self._registry.listing.get(self.run_id).decision):
                self._cancellation.cancel(str(decision))

    def send_own_log(self) -> None:
        with suppress(DropgateError):
            if self.run_id and (self._folder / RUN_LOG).exists():
                self._registry.runs.log_file(self.run_id, self._folder / RUN_LOG)

    def _open(self) -> None:
        with self._opening_lock:
            if self._opening and not self.run_id:
                self.run_id = self._opening()

    def _write(self, line: str) -> None:
        with suppress(OSError), (self._folder / RUN_LOG).open("a", encoding="utf-8") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), as_plain_text(line), file=file)

    def _keep_beating(self) -> None:
        wait_s = 0.0
        while not self._over.wait(wait_s):
            if (step := progress.now.step) and step.is_due(PROGRESS_EVERY_S):
                progress.now.note(str(step))
            with suppress(Exception):  # It is tried again.
                self._beat()
            wait_s = HEARTBEAT_S

    def _beat(self) -> None:
        now, runs = progress.now, self._registry.runs
        self._open()
        if self.run_id is None:
            return
        seen, step = self._registry.listing.get(self.run_id), now.step
        if seen.decision:
            self._cancellation.cancel(str(seen.decision))
        if seen.state != State.RUNNING and not (seen.verdict or self._over.is_set()):  # It was taken for lost.
            runs.mark(self.run_id, RUNNING)
        told = {"progress": step.count, "left_s": step.left_s} if step else {}
        place = {"stage": now.stage, "waits_for": now.waits_for, "envelope": self._folder.name, "home": this_home()}
        runs.heartbeat(self.run_id, Heartbeat.model_validate({"at_s": time.time(), **told, **place}))
        for path in self._folder.glob("*.log") if is_shared() else ():
            (sent, sent_s), size = self._uploaded.get(path.name, (0, 0)), path.stat().st_size
            if size != sent and time.time() - sent_s > size / UPLOAD_BYTES_PER_S and not self._over.is_set():
                runs.log_file(self.run_id, path)
                self._uploaded[path.name] = size, time.time()


@contextmanager
def in_sight_meanwhile(registry: Registry, name: str, tags: Mapping[str, str]) -> Iterator[None]:
    """For work whose record goes elsewhere, such as a load test."""
    run_id = None
    with suppress(DropgateError):
        run_id = registry.runs.begin(name, {}, time.time())
    try:
        with in_sight(registry, run_id, tags) if run_id else nullcontext(), cancellation.interruptible():
            yield
    finally:
        with suppress(DropgateError):
            if run_id:
                registry.runs.forget(run_id)


@contextmanager
def in_sight(registry: Registry, run_id: str, tags: Mapping[str, str]) -> Iterator[None]:
    """For work that ends in no verdict of its own, such as a sweep, whose run may have been cancelled before."""
    envelope = Envelope.new()

    def reopened() -> str:
        registry.runs.reopen(run_id, {**tags, "host": registry.site.this_host()[0]})
        return run_id

    try:
        with LiveRun(registry, envelope.folder, reopened) as live:
            try:
                yield
            finally:
                live.stop_heartbeat()
                live.send_own_log()
                with suppress(DropgateError):
                    registry.runs.mark(run_id, ENDED.model_copy(update={"why": cancellation.reason()}))
    finally:
        envelope.discard()
