"""Stopping a run from another thread. Unlike a signal to stop, this ends the run and leaves its process to go on."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dropgate.errors import CancelledError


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


def check() -> None:
    if said := reason():
        raise _Interrupt if _state.at_work else CancelledError(said)


@contextmanager
def interruptible() -> Iterator[None]:
    """Only such work is broken off, wherever it waits. Cleaning up and recording never are."""
    check()
    if in_main := threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, lambda *_: check() if _state.at_work else None)
    try:
        try:
            _state.at_work = in_main
            check()
            yield
        finally:
            _state.at_work = False
    except _Interrupt:
        raise CancelledError(reason()) from None
    check()  # A library may have lost the exception.
