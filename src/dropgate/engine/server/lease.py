"""Taking this host's cards: inside its window, one job at a time, and from whatever else is using them."""

import math
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from dropgate import paths
from dropgate.config.queues import host_queue
from dropgate.config.window import show_moment
from dropgate.errors import ElsewhereError, InfrastructureError, InputError
from dropgate.hardware.health import Health, Monitor
from dropgate.hardware.machine import Machine
from dropgate.hardware.nvml import visible_devices
from dropgate.runtime import guard, progress

POLL_S = 5.0
FREEING_S = 300.0
DEFAULT_SHARE = 0.92


def check_window(machine: Machine) -> float | None:
    """When the window closes. Outside it, the run is put off until it opens."""
    if machine.host.window is None:
        if machine.role == "production" and machine.in_fleet:
            message = f"{machine.name} is a production host with no window, so nothing runs on it."
            raise InputError(message, "Use a bench, or give the host a window in the site file.")
        return None
    opens_s, closes_s = machine.host.window.span(time.time())
    if opens_s > time.time():
        raise ElsewhereError(
            f"{machine.name} is outside its window.",
            f"The next one opens {show_moment(opens_s)}.",
            queue=host_queue(machine.name),
            not_before_s=opens_s,
        )
    return closes_s


class Lease:
    """A run's hold on this host's GPUs, from the first moment that it needs them until `close`."""

    def __init__(self, budget_s: float = math.inf) -> None:
        self._held, self._budget_s = ExitStack(), budget_s
        self._taken, self._closes_s = False, math.inf
        self._monitor = Monitor("")
        self.budget_ends_s = math.inf
        """On the monotonic clock. It runs from `take`, so a wait for the GPUs costs nothing."""
        self.held_s = 0.0
        """Known once it is closed."""

    def take(self, machine: Machine, free_share: float = DEFAULT_SHARE) -> None:
        if not self._taken:
            self._closes_s = self._held.enter_context(lease(machine, free_share)) or math.inf
            began = time.monotonic()
            self._held.callback(lambda: setattr(self, "held_s", time.monotonic() - began))
            self._taken, self.budget_ends_s = True, began + self._budget_s
            self._monitor = self._held.enter_context(Monitor(machine.visible))

    def close(self) -> None:
        self._held.close()

    def lift_budget(self) -> None:
        self.budget_ends_s = math.inf

    @property
    def health(self) -> Health | None:
        return self._monitor.health

    @property
    def window_closed(self) -> bool:
        """The engine and the converter have then been stopped, whatever they were doing."""
        return time.time() >= self._closes_s

    def check_open(self) -> None:
        if self.window_closed:
            raise InfrastructureError("The host's window has closed.")


@contextmanager
def lease(machine: Machine, free_share: float) -> Iterator[float | None]:
    """A file lock for each GPU, so the lease dies with its holder. `free_share` of each GPU's memory must be free.
    Gives the time at which the window closes."""
    check_window(machine)
    with ExitStack() as held:
        for lock in _locks(machine):
            try:
                lock.acquire(blocking=False)
            except Timeout:
                with progress.waiting("Another run holds the GPU; waiting for it."):
                    while not lock.is_locked:
                        _wanted_mark().touch()
                        with suppress(Timeout):
                            lock.acquire(timeout=1)
            held.callback(lock.release)
        closes_s = check_window(machine)
        if _in_use(machine, free_share):
            held.enter_context(_freed(machine))
            _wait_until_free(machine, free_share)
        if closes_s:
            os.environ[guard.UNTIL] = str(closes_s)
            held.callback(os.environ.pop, guard.UNTIL)
        yield closes_s


@contextmanager
def serving_on(machine: Machine, slot: str) -> Iterator[None]:
    """Marks the GPUs as in use, also in the moments between one engine and the next."""
    _wanted_mark().touch()
    with ExitStack() as held:
        for gpu in filter(None, machine.visible.split(",")):
            held.enter_context(FileLock(paths.cache("leases") / f"{gpu}.serving-{slot}.lock"))
        yield


def is_idle(machine: Machine) -> bool:
    try:
        for lock in _locks(machine):
            with lock.acquire(blocking=False):
                pass
    except Timeout:
        return False
    return not _in_use(machine, DEFAULT_SHARE)


def last_wanted_s() -> float:
    """When something last waited for the GPUs. Work that only fills idle time gives way to that."""
    return _wanted_mark().stat().st_mtime if _wanted_mark().exists() else 0


def _wanted_mark() -> Path:
    return paths.cache("leases") / "wanted"


def _locks(machine: Machine) -> list[BaseFileLock]:
    gpus = sorted((machine.visible or "cpu").split(","))
    return [FileLock(paths.cache("leases") / f"{gpu}.lock", thread_local=False) for gpu in gpus]


def _in_use(machine: Machine, free_share: float) -> bool:
    try:
        for gpu in filter(None, machine.visible.split(",")) if free_share else ():
            for mark in paths.cache("leases").glob(f"{gpu}.serving-*.lock"):
                with FileLock(mark, blocking=False):
                    pass
    except Timeout:
        return True
    return any(device.free_gib < free_share * device.memory_gib for device in visible_devices())


def _wait_until_free(machine: Machine, free_share: float) -> None:
    deadline = time.monotonic() + FREEING_S if machine.host.free else math.inf
    if not _in_use(machine, free_share):
        return
    with progress.waiting("Something else is using the GPU; waiting until it is free."):
        while _in_use(machine, free_share):
            if time.monotonic() > deadline:  # What was stopped must not stay stopped for nothing.
                raise InfrastructureError(f"The GPUs of {machine.name} are still in use after its free command.")
            time.sleep(POLL_S)
            check_window(machine)


@contextmanager
def _freed(machine: Machine) -> Iterator[None]:
    host = machine.host
    if not (host.free and host.restore):
        if machine.role == "production":
            fix = "Give the host free and restore commands in the site file."
            raise InfrastructureError(f"The GPUs of {machine.name} are serving, and were left alone.", fix)
        yield
        return
    # The shell waits on a pipe from this process, so it restores after a kill -9 too, once the engine has gone.
    script = f"read done || sleep {guard.GRACE_S + 2:.0f}\n{host.restore}"
    restorer = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True)
    try:
        progress.say(f"Freeing the cards: {host.free}")
        if status := subprocess.run(["sh", "-c", host.free], stdin=subprocess.DEVNULL).returncode:
            raise InfrastructureError(f"The host's free command ended with status {status}: {host.free}")
        yield
    finally:
        restorer.communicate(b"\n")
        if restorer.returncode:
            raise InfrastructureError(
                f"The host's restore command ended with status {restorer.returncode}: {host.restore}",
                "Production may not be serving: look now.",
            )
