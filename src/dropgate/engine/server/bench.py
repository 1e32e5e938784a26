"""At most one engine at a time on this host's GPUs. It is restarted once if it crashes, and every crash is noted."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from dropgate.checkpoint.scan import holding
from dropgate.engine.client.api import ATTEMPTS, Client, Endpoint
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.engine.install.environment import Engine, installed_packages
from dropgate.engine.server.blame import finding_for, known_good_boots, weigh
from dropgate.engine.server.lease import DEFAULT_SHARE, Lease
from dropgate.engine.server.process import Launch, Server
from dropgate.engine.server.standby import NextStandby
from dropgate.errors import DropgateError, EngineHungError, EngineLostError, InfrastructureError, RequestRefusedError
from dropgate.findings import Finding
from dropgate.hardware.machine import Machine
from dropgate.runtime import cancellation, progress

T = TypeVar("T")
DYING_S = 10
LOG_NAME = "engine.log"
OnCrash = Callable[[Launch, RootCause, bool], None]
"""Is told of each crash before the engine is restarted, and whether the engine was the candidate's."""


class _Booted(NamedTuple):
    launch: Launch
    log_name: str


class Bench:
    def __init__(
        self, folder: Path, *, leases: bool = True, on_crash: OnCrash | None = None, budget_s: float = math.inf
    ) -> None:
        """`serve` takes no lease: its slots share the GPUs, and a run sees them as in use. With no lease, vLLM is
        started by its own command, and not from a standby."""
        self.folder, self.lease = folder, Lease(budget_s)
        self._leases, self._on_crash = leases, on_crash
        self._next = NextStandby(folder)
        self._server: Server | None = None
        self._booted: _Booted | None = None
        self._crash_seen = False
        self._proven: set[Engine] = set()
        """Those that have served a model in this run."""
        self.figures = BootFigures()
        self.boot_s = 0.0
        """How long the last boot took."""
        self.failure: RootCause | None = None
        """Why the last boot failed."""
        self.crashes: list[RootCause] = []
        """Of the candidate's engine."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with closing(self.lease):
            self._next.dismiss()
            self.stop()

    @property
    def endpoint(self) -> Endpoint:
        if self._server is None:
            raise InfrastructureError("No engine is running.")
        return self._server.endpoint

    @property
    def launch(self) -> Launch:
        if self._booted is None:
            raise InfrastructureError("No engine is running.")
        return self._booted.launch

    @property
    def running(self) -> bool:
        return self._server is not None and self._server.running

    @property
    def healthy(self) -> bool:
        return self._server is not None and self._server.alive

    @property
    def resident_bytes(self) -> int:
        return self._server.resident_bytes if self._server else 0

    def serves(self, launch: Launch) -> bool:
        return self.running and self._booted is not None and self._booted.launch is launch

    def expect(self, engine: Engine, machine: Machine) -> None:
        """A boot may follow. Nothing is installed for it, and any trouble is left for it to meet."""
        with suppress(DropgateError, OSError):
            if self._leases and installed_packages(engine):
                self._next.prepare(engine, machine)

    def boot(self, launch: Launch, log_name: str = LOG_NAME) -> Finding | None:
        """Returns a finding when the model, its flags or the GPU are why vLLM did not start, and raises otherwise."""
        self.lease.check_open()
        standby = self._next.prepare(launch.candidate.engine, launch.machine) if self._leases else None
        self.stop()
        if standby:
            standby.wait()
            self.lease.take(launch.machine, float(launch.placement.text("--gpu-memory-utilization") or DEFAULT_SHARE))
        self.lease.check_open()
        began = time.monotonic()
        with ExitStack() as files:
            files.enter_context(holding(launch.checkpoint, launch.candidate.checkpoint_digest))
            for each in launch.candidate.companions:
                files.enter_context(holding(launch.companions[each.name], each.digest))
            self._server = Server(launch, self.folder / log_name, standby)
            self._next.hand_over()
            result = self._server.wait_until_ready()
        if isinstance(result, BootFigures):
            self.figures, self.failure, self._booted, self._crash_seen = result, None, _Booted(launch, log_name), False
            self.boot_s = time.monotonic() - began + (standby.import_s if standby else 0)
            self._proven.add(launch.candidate.engine)
            return None
        self.stop()
        self.lease.check_open()
        proven = launch.candidate.engine in self._proven
        self.failure = weigh(result, launch, lambda: proven or known_good_boots(launch, self.folder))
        self.lease.check_open()
        return finding_for(self.failure, launch, log_name)

    def use(self, work: Callable[[Client], Awaitable[T]]) -> T:
        """Runs `work` against the engine. If that crashes or hangs it is restarted once, and `work` runs again."""
        try:
            return self.attempt(work, ATTEMPTS)
        except (EngineLostError, RequestRefusedError) as error:
            if isinstance(error, RequestRefusedError) and error.status < 500:
                raise
            self._note_crash(error)
            progress.say(f"{error} Restarting the engine, once.")
        self.restart()
        try:
            return self.attempt(work, ATTEMPTS)
        except EngineLostError as error:
            said = f" The log says: {cause.text}" if (cause := self._note_crash(error)) else ""
            raise EngineLostError(f"{error} It had been restarted once already.{said}", "See its log.") from error

    def attempt(self, work: Callable[[Client], Awaitable[T]], attempts: int = 1) -> T:
        """As `use`, but by default nothing is tried twice, so every failure is seen."""
        if self._server:
            self._server.note_well()
        return Client(self.endpoint, attempts).run(work)

    def restart(self) -> None:
        if self._booted is None:
            raise InfrastructureError("No engine is running.")
        if finding := self.boot(*self._booted):
            raise InfrastructureError(f"The engine did not come back. {finding.message}")

    def cause_of_crash(self, symptom: InfrastructureError | None) -> RootCause | None:
        """None while it lives. A front end outlasts its engine by some seconds, which it is given after a symptom."""
        if isinstance(symptom, EngineHungError):
            self._crash_seen = True
            return RootCause(fault="host", text=symptom.message)
        deadline = time.monotonic() + (DYING_S if symptom else 0)
        while self.healthy and time.monotonic() < deadline:
            time.sleep(0.5)
        self.lease.check_open()
        if self._server is None or self.healthy:
            return None
        self._crash_seen = True
        return self._server.cause_of_crash()

    def stop(self) -> None:
        """Every engine ends here, so a crash is noted even if no request was left to meet it."""
        if (server := self._server) is None:
            return
        try:
            watched = self._on_crash and self._booted and not self._crash_seen
            if watched and not (self.lease.window_closed or cancellation.signalled()) and server.crashed:
                self._note_crash(EngineLostError("The engine crashed while no reply was awaited."))
        finally:
            server.stop()
            self._server = self._booted = None

    def _note_crash(self, error: InfrastructureError) -> RootCause | None:
        """An engine that lives, and keeps failing a request, counts too."""
        cause, self._crash_seen = self.cause_of_crash(error), True
        if self._booted and not (isinstance(error, RequestRefusedError) and error.is_about_nan):
            seen, own = cause or RootCause(fault="unknown", text=error.message), self._booted.log_name == LOG_NAME
            self.crashes += [seen] * own
            if self._on_crash:
                self._on_crash(self._booted.launch, seen, own)
        return cause
