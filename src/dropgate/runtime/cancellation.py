"""The two ways to stop a run.

A signal ends the whole process. It is remembered, because the exception that it raises can be lost: in a task of
asyncio's that nobody awaits, a destructor, or a library's retry. A cancellation comes from another thread, and ends
only the run.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dropgate.errors import CancelledError

STOPS = (signal.SIGTERM, signal.SIGINT)


@dataclass
class _Watch:
    pipe: int
    signal: int | None = None


_watches: list[_Watch] = []


@contextmanager
def watching_signals() -> Iterator[None]:
    """Python writes each signal to the wake-up descriptor, whichever handler Prefect or asyncio has installed."""
    if _watches or threading.current_thread() is not threading.main_thread():
        yield
        return
    pipe, writing = os.pipe()
    for end in (pipe, writing):
        os.set_blocking(end, False)
    before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    _watches.append(_Watch(pipe))
    try:
        yield
    finally:
        _watches.clear()
        signal.set_wakeup_fd(before)
        os.close(pipe)
        os.close(writing)


def _leave_to_the_parent() -> None:
    """A fork's signals, such as those that end a pool's workers, are not the run's."""
    if _watches:
        _watches.clear()
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_to_the_parent)


def signalled() -> int | None:
    for watch in _watches:
        with suppress(BlockingIOError):
            watch.signal = watch.signal or next((each for each in os.read(watch.pipe, 65536) if each in STOPS), None)
        return watch.signal
    return None


def check_signal() -> None:
    """Raises what the signal's handler raises, so that Prefect can tell a cancellation from a crash."""
    if number := signalled():
        if callable(handler := signal.getsignal(number)):
            handler(number, None)
        raise KeyboardInterrupt


class _Interrupt(KeyboardInterrupt):
    """No handler of errors catches it, so the work unwinds as it does for Ctrl-C and stores nothing false."""


@dataclass(eq=False)
class Cancellation:
    reason: str = ""

    def cancel(self, reason: str) -> None:
        was, self.reason = self.reason, self.reason or reason
        if not was and _state.at_work:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


@dataclass
class _State:
    at_work: bool = False
    scopes: tuple[Cancellation, ...] = ()


_state = _State()


@contextmanager
def cancellable() -> Iterator[Cancellation]:
    """Scopes nest: a sweep's cancellation is also that of the triage within it."""
    outer, _state.scopes = _state.scopes, (*_state.scopes, scope := Cancellation())
    try:
        yield scope
    finally:
        _state.scopes = outer


def cancel_all(why: str) -> bool:
    """False if nothing can be cancelled."""
    for scope in (scopes := _state.scopes):
        scope.cancel(why)
    return bool(scopes)


def reason() -> str:
    return next(filter(None, (scope.reason for scope in _state.scopes)), "")


def check_cancelled() -> None:
    if said := reason():
        raise _Interrupt if _state.at_work else CancelledError(said)


@contextmanager
def interruptible() -> Iterator[None]:
    """Only such work is broken off, wherever it waits. Cleaning up and recording never are."""
    check_cancelled()
    if in_main := threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, lambda *_: check_cancelled() if _state.at_work else None)
    try:
        try:
            _state.at_work = in_main
            check_cancelled()
            yield
        finally:
            _state.at_work = False
    except _Interrupt:
        raise CancelledError(reason()) from None
    check_cancelled()  # A library may have lost the exception.
