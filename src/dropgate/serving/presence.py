"""What `serve` tells MLflow of itself, and what `status` may believe of that."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from dropgate import paths
from dropgate.config.window import show_moment
from dropgate.errors import InputError
from dropgate.findings import Finding, warn
from dropgate.registry.live import this_home
from dropgate.registry.slots.models import Models
from dropgate.registry.slots.version import Beat, Version

BEAT_S = 15
SILENT_S = 60
LAST_WORD_S = 5
SERVING, RESTARTING, STOPPED = "serving", "restarting", "stopped"
REFUSED = "refused: "
LIVE = (SERVING, RESTARTING)


def folder_of(slot: str) -> Path:
    return paths.home("serving", slot)


def lock_of(slot: str, wait_s: float = 0) -> FileLock:
    """Held for as long as `serve` lives."""
    return FileLock(folder_of(slot) / "lock", timeout=wait_s)


class Reporter:
    """One thread, so that states arrive in their order, and are sent again after an outage. Nothing waits for it."""

    def __init__(self, models: Models, slot: str, host: str) -> None:
        self._models, self._slot, self._host = models, slot, host
        self._states: dict[int, str] = {}
        self._sent: dict[int, str] = {}
        self._news, self._over = threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._states = {version: STOPPED if state in LIVE else state for version, state in self._states.items()}
        self._over = True
        self._news.set()
        self._thread.join(LAST_WORD_S)

    def report(self, version: int, state: str) -> None:
        self._states = self._states | {version: state}
        self._sent.pop(version, None)
        self._news.set()

    def _run(self) -> None:
        last = False
        while not last:
            self._news.wait(BEAT_S)
            self._news.clear()
            last = self._over
            for version, state in self._states.items():
                with suppress(Exception):  # It is sent again.
                    if state in LIVE:
                        self._models.note_beat(
                            self._slot, version, self._host, Beat(at_s=time.time(), home=this_home())
                        )
                    if self._sent.get(version) != state:
                        with suppress(InputError):  # The version has been deleted.
                            self._models.note_serving(self._slot, version, self._host, state)
                        self._sent[version] = state


def with_true_states(version: Version, slot: str, this_host: str) -> Version:
    """A `serve` that was killed has not said so: this home's has let go of its lock, and another is silent."""

    def true(host: str, state: str) -> str:
        beat = version.beats.get(host)
        if state not in LIVE:
            return state
        if host == this_host and (beat.home == this_home() if beat else (folder_of(slot) / "served.json").exists()):
            with suppress(Timeout), lock_of(slot):
                return STOPPED
            return state
        return f"silent since {show_moment(beat.at_s)}" if beat and time.time() - beat.at_s > SILENT_S else state

    return version.model_copy(update={"serving": {host: true(host, state) for host, state in version.serving.items()}})


def not_served(version: Version, slot: str) -> list[Finding]:
    return [
        warn(
            "not-served",
            f"Version {version.version} of {slot} is not being served on {host}. {state.removeprefix(REFUSED)}",
            f"Mend that, or move the slot to a version that can be served: dropgate rollback {slot} --to VERSION",
        )
        for host, state in version.serving.items()
        if state.startswith(REFUSED)
    ]
