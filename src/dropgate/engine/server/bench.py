"""The card, while a run holds it: one lease, and at most one engine."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar

from dropgate.checkpoint.scan import holding
from dropgate.engine.client.api import ATTEMPTS, Client, Endpoint
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.engine.install.environment import Engine, installed_packages
from dropgate.engine.server.blame import finding_for, known_good, weigh
from dropgate.engine.server.lease import DEFAULT_SHARE, check_window, lease
from dropgate.engine.server.process import Launch, Server
from dropgate.engine.server.standby import Standby
from dropgate.errors import (
    DropgateError,
    EngineHungError,
    EngineLostError,
    InfrastructureError,
    RequestRefusedError,
)
from dropgate.findings import Finding
from dropgate.hardware.health import Health, Monitor
from dropgate.hardware.machine import Machine
from dropgate.runtime import cancellation, progress

T = TypeVar("T")
DYING_S = 10
LOG_NAME = "engine.log"
Witness = Callable[[Launch, RootCause, bool], None]
"""Is told of each death before the engine is restarted, and whether that was the candidate's."""


class Bench:
    def __init__(
        self, folder: Path, *, leases: bool = True, witness: Witness | None = None, budget_s: float = math.inf
    ) -> None:
        """`serve` takes no lease: its slots share the cards, and a run sees them as in use. With no lease, vLLM is
        started by its own command, and not from a standby."""
        self.folder = folder
        self._witness = witness
        self._leases = ExitStack()
        self._needs_lease = self._stands_by = leases
        self._standby: Standby | None = None
        self._closes_s = math.inf
        self._budget_s = budget_s
        self.budget_ends_s = math.inf
        """On the monotonic clock. It runs from the lease, so a wait for the card costs nothing."""
        self.held_s = 0.0
        """From the lease to its end, once that has come."""
        self._monitor = Monitor("")
        self._server: Server | None = None
        self._running: tuple[Launch, str] | None = None
        self._death_seen = False
        self._proven: set[Engine] = set()
        """Those that have served a model in this run."""
        self.figures = BootFigures()
        self.boot_s = 0.0
        """How long the last boot took."""
        self.failure: RootCause | None = None
        """Why the last boot failed."""
        self.deaths: list[RootCause] = []
        """Of the candidate's engine."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._leases:
            self._dismiss()
            self.stop()

    @property
    def endpoint(self) -> Endpoint:
        if self._server is None:
            raise InfrastructureError("No engine is running.")
        return self._server.endpoint

    @property
    def running(self) -> bool:
        return self._server is not None and self._server.running

    @property
    def healthy(self) -> bool:
        return self._server is not None and self._server.alive

    @property
    def resident_bytes(self) -> int:
        return self._server.resident_bytes if self._server else 0

    @property
    def health(self) -> Health | None:
        return self._monitor.health

    @property
    def window_closed(self) -> bool:
        """Its engine and converter have then been stopped, whatever they were doing."""
        return time.time() >= self._closes_s

    def expect(self, engine: Engine, machine: Machine) -> None:
        """A boot may follow. Nothing is installed for it, and any trouble is left for it to meet."""
        with suppress(DropgateError, OSError):
            if installed_packages(engine):
                self._stand_by(engine, machine)

    def _stand_by(self, engine: Engine, machine: Machine) -> Standby | None:
        if self._standby and (self._standby.engine, self._standby.machine) != (engine, machine):
            self._dismiss()
        if self._stands_by and not self.window_closed:
            closes_s = check_window(machine)
            self._standby = self._standby or Standby(engine, machine, self.folder)
            self._standby.begin(closes_s)
        return self._standby

    def _dismiss(self) -> None:
        if self._standby:
            self._standby.stop()
        self._standby = None

    def boot(self, launch: Launch, log_name: str = LOG_NAME) -> Finding | None:
        """Returns a finding when the model, its flags or the card are why vLLM did not start, and raises otherwise."""
        standby = self._stand_by(launch.candidate.engine, launch.machine)
        self.stop()
        if standby:
            standby.wait()
        self.lease(launch.machine, float(launch.placement.text("--gpu-memory-utilization") or DEFAULT_SHARE))
        self._check_window()
        began = time.monotonic()
        with ExitStack() as files:
            files.enter_context(holding(launch.checkpoint, launch.candidate.checkpoint_digest))
            for each in launch.candidate.companions:
                files.enter_context(holding(launch.companions[each.name], each.digest))
            self._server, self._standby = Server(launch, self.folder / log_name, standby), None
            result = self._server.wait_until_ready()
        if isinstance(result, BootFigures):
            self.figures, self.failure, self._running, self._death_seen = result, None, (launch, log_name), False
            self.boot_s = time.monotonic() - began + (standby.import_s if standby else 0)
            self._proven.add(launch.candidate.engine)
            return None
        self.stop()
        self._check_window()
        self.failure = weigh(result, launch, lambda: self._boots_known_good(launch))
        return finding_for(self.failure, launch, log_name)

    def _boots_known_good(self, failed: Launch) -> bool:
        if failed.candidate.engine in self._proven:
            return True
        progress.say("Booting a known good model, to see whether the fault is this host's.")
        self._server = Server(known_good(failed, self.folder / ".known-good"), self.folder / "known_good_engine.log")
        boots = isinstance(self._server.wait_until_ready(), BootFigures)
        self.stop()
        self._check_window()
        return boots

    def use(self, work: Callable[[Client], Awaitable[T]]) -> T:
        """Runs `work` against the engine. If the engine dies or hangs it is restarted once, and `work` runs again."""
        try:
            return self.attempt(work, ATTEMPTS)
        except (EngineLostError, RequestRefusedError) as error:
            if isinstance(error, RequestRefusedError) and error.status < 500:
                raise
            self._note_death(error)
            progress.say(f"{error} Restarting the engine, once.")
        self.restart()
        try:
            return self.attempt(work, ATTEMPTS)
        except EngineLostError as error:
            said = f" The log says: {cause.text}" if (cause := self._note_death(error)) else ""
            raise EngineLostError(f"{error} It had been restarted once already.{said}", "See its log.") from error

    def attempt(self, work: Callable[[Client], Awaitable[T]], attempts: int = 1) -> T:
        """As `use`, but by default nothing is tried twice, so every failure is seen."""
        if self._server:
            self._server.note_well()
        return Client(self.endpoint, attempts).run(work)

    def _note_death(self, error: InfrastructureError) -> RootCause | None:
        """An engine that lives, and keeps failing a request, counts too."""
        cause, self._death_seen = self.cause_of_death(error), True
        if self._running and not (isinstance(error, RequestRefusedError) and error.is_about_nan):
            seen, own = cause or RootCause(fault="unknown", text=error.message), self._running[1] == LOG_NAME
            self.deaths += [seen] * own
            if self._witness:
                self._witness(self._running[0], seen, own)
        return cause

    def restart(self) -> None:
        if self._running is None:
            raise InfrastructureError("No engine is running.")
        if finding := self.boot(*self._running):
            raise InfrastructureError(f"The engine did not come back. {finding.message}")

    def cause_of_death(self, symptom: InfrastructureError | None) -> RootCause | None:
        """None while it lives. A front end outlasts its engine by some seconds, which it is given after a symptom."""
        if isinstance(symptom, EngineHungError):
            self._death_seen = True
            return RootCause(fault="host", text=symptom.message)
        deadline = time.monotonic() + (DYING_S if symptom else 0)
        while self.healthy and time.monotonic() < deadline:
            time.sleep(0.5)
        self._check_window()
        if self._server is None or self.healthy:
            return None
        self._death_seen = True
        return self._server.cause_of_death()

    def stop(self) -> None:
        """Every engine ends here, so a crash is noted even if no request was left to meet it."""
        if (server := self._server) is None:
            return
        try:
            watched = self._witness and self._running and not self._death_seen
            if watched and not (self.window_closed or cancellation.signalled()) and server.crashed:
                self._note_death(EngineLostError("The engine crashed while no reply was awaited."))
        finally:
            server.stop()
            self._server = self._running = None

    def lease(self, machine: Machine, free_share: float = DEFAULT_SHARE) -> None:
        if self._needs_lease:
            self._closes_s = self._leases.enter_context(lease(machine, free_share)) or math.inf
            self._leases.callback(self._note_held, time.monotonic())
            self._needs_lease, self.budget_ends_s = False, time.monotonic() + self._budget_s
            self._monitor = self._leases.enter_context(Monitor(machine.visible))

    def _note_held(self, since_s: float) -> None:
        self.held_s = time.monotonic() - since_s

    def _check_window(self) -> None:
        if self.window_closed:
            raise InfrastructureError("The host's window has closed.")
