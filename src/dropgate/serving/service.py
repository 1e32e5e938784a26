"""Keeps the slot's incumbent up behind the proxy, and follows the alias."""

import threading
import time
from typing import Literal, NoReturn

from dropgate import paths
from dropgate.engine.server.bench import Bench
from dropgate.errors import DropgateError, InfrastructureError
from dropgate.orchestration.notifying import notify
from dropgate.pipeline.settings import Settings
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.damage import read_stored
from dropgate.runtime.values import Frozen
from dropgate.serving.presence import REFUSED, RESTARTING, SERVING, Reporter, folder_of
from dropgate.serving.proxy import Proxy
from dropgate.serving.release import Release, bring_up, prepare_release

FIRST_LOOK_S = 15
"""How long a start waits to hear of a newer version before it boots the last good one."""
RESTART_PAUSE_S = 10
MISSED_CHECKS = 12


class Served(Frozen):
    """The last good version on this host."""

    format: Literal[1] = 1
    url: str
    release: Release
    refused: tuple[int, float] | None = None
    """A version that failed here, which is tried again only when the alias comes to it again."""


def last_served(slot: str) -> Served | None:
    return read_stored(folder_of(slot) / "served.json", Served)


class Service:
    def __init__(self, settings: Settings, registry: Registry, proxy: Proxy, bench: Bench, url: str) -> None:
        self._settings, self._registry, self._proxy, self._bench, self._url = settings, registry, proxy, bench, url
        served = last_served(settings.slot_name)
        self._good = served.release if served else None
        self._refused = served.refused if served else None
        self._wanted: Release | None = None
        self._tried: Release | None = None
        self._trouble: DropgateError | None = None
        self._looked = threading.Event()
        self._reporter = Reporter(registry.models, settings.slot_name, settings.machine.name)

    def run(self, poll_s: float) -> NoReturn:
        """MLflow is asked and weights are fetched in another thread, so neither can delay a restart."""
        threading.Thread(target=self._follow, args=(poll_s,), daemon=True).start()
        self._looked.wait(FIRST_LOOK_S if self._good else None)
        if self._good is None and self._wanted is None and self._trouble:
            raise self._trouble
        with self._reporter:
            self._keep_up()

    def _keep_up(self) -> NoReturn:
        missed = MISSED_CHECKS
        while True:
            wanted = self._wanted
            if wanted and wanted is not self._tried:
                self._tried = wanted
                # Numbers begin again when the registered model is deleted.
                good = self._good and (self._good.version, self._good.candidate.id)
                if good == (wanted.version, wanted.candidate.id) and missed < MISSED_CHECKS:
                    self._reporter.report(wanted.version, SERVING)
                else:
                    missed = 0 if self._swap(wanted) else MISSED_CHECKS
            elif missed >= MISSED_CHECKS or not self._bench.running:
                missed = 0 if self._restart() else MISSED_CHECKS
            else:
                time.sleep(1)
                # An engine under load may be slow to answer us, while it answers its clients.
                missed = 0 if self._proxy.hears_engine() or self._bench.healthy else missed + 1

    def _swap(self, release: Release) -> bool:
        progress.say(f"Booting version {release.version}, {release.candidate.model}.")
        self._proxy.drain()
        if problem := bring_up(release, self._settings, self._bench, probe=True):
            if self._good is None:
                self._reporter.report(release.version, REFUSED + problem)
                subject = f"Version {release.version} of {self._settings.slot_name} is not being served"
                raise InfrastructureError(f"{subject}. {problem}", f"The log is in {self._bench.folder}.")
            self._refused = (release.version, release.moved_s)
            self._tell_not_served(release.version, problem, "Roll the slot back.")
            return False
        if self._good and self._good.version != release.version:
            self._reporter.report(self._good.version, "replaced")
        self._good = release
        self._admit(release)
        return True

    def _restart(self) -> bool:
        if self._good is None:
            raise InfrastructureError("There is no version to serve.")
        progress.say(f"Starting the last good version, {self._good.version}.")
        self._reporter.report(self._good.version, RESTARTING)
        self._bench.stop()  # First, or requests to a hung engine would be waited for.
        self._proxy.drain()
        if problem := bring_up(self._good, self._settings, self._bench, probe=False):
            progress.say(f"{problem} Trying again in {RESTART_PAUSE_S} s.")
            time.sleep(RESTART_PAUSE_S)
            return False
        self._admit(self._good)
        return True

    def _admit(self, release: Release) -> None:
        self._proxy.open(self._bench.endpoint, {"slot": self._settings.slot_name, "version": release.version})
        progress.say(f"Serving version {release.version} as {self._settings.slot_name} at {self._url}/v1")
        self._reporter.report(release.version, SERVING)
        served = Served(url=self._url, release=release, refused=self._refused)
        try:
            paths.write_atomically(self._bench.folder / "served.json", served.model_dump_json())
        except OSError as error:
            progress.say(f"The last good version cannot be noted down: {error.strerror}.")

    def _follow(self, poll_s: float) -> None:
        seen, told, failures = self._refused, None, 0
        while True:
            version = None
            try:
                version = self._registry.models.held(self._settings.slot_name)
                if (now := (version.version, version.moved_s)) != seen:
                    self._wanted, seen = prepare_release(self._registry, version, self._settings), now
                self._trouble, told, failures = None, None, 0
            except Exception as error:  # Whatever it is, the version that is up stays up.
                self._trouble = error if isinstance(error, DropgateError) else InfrastructureError(repr(error))
                failures, about = failures + 1, version.version if version else 0
                # MLflow may be away for a moment. A version that cannot be had is told of at once.
                is_up = self._good and self._good.version == about
                if self._good and not is_up and about != told and (version or failures > 1):
                    told = about
                    self._tell_not_served(about, str(self._trouble), "It keeps trying.")
            self._looked.set()
            time.sleep(poll_s if self._trouble is None else 6 * poll_s)

    def _tell_not_served(self, number: int, problem: str, advice: str) -> None:
        """With no number, it is not known where the alias points."""
        slot, host = self._settings.slot_name, self._settings.machine.name
        instead = f"Version {self._good.version} is served instead. " if self._good else ""
        subject = (
            f"Version {number} of {slot} is not being served" if number else f"{host} cannot follow the alias of {slot}"
        )
        if number:
            self._reporter.report(number, f"{REFUSED}{problem} {instead}".strip())
        progress.say(f"{subject}. {problem} {instead}{advice}")
        fields = {"slot": slot, "refused": number or None}
        notify(self._settings.site.notify, subject, f"{problem} {instead}{advice}", fields)
