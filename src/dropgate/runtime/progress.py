"""How stages tell of their progress without knowing who listens: a terminal, a worker's log, or `status`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from dropgate.credentials import redact

Advance = Callable[[int], None]
Unit = Literal["bytes", "items", "percent"]
LOGGED_EVERY_S = 60
log = logging.getLogger("dropgate")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@dataclass
class Step:
    """Work of a known size, and how far it is."""

    label: str
    total: int
    unit: Unit
    done: int = 0
    began_s: float = field(default_factory=time.monotonic)
    _told_s: float = field(default_factory=time.monotonic)

    @property
    def left_s(self) -> float | None:
        if self.done <= self.total / 100:
            return None
        return (time.monotonic() - self.began_s) * max(self.total - self.done, 0) / self.done

    @property
    def count(self) -> str:
        if self.unit == "bytes":
            return f"{self.label} {self.done / 2**30:.1f} of {self.total / 2**30:.1f} GiB"
        return f"{self.label} {self.done:,}" + ("%" if self.unit == "percent" else f" of {self.total:,} {self.unit}")

    def __str__(self) -> str:
        return self.count + ("" if (left_s := self.left_s) is None else f", about {duration(left_s)} left")

    def is_due(self, every_s: float) -> bool:
        """True once in so many seconds."""
        if due := time.monotonic() - self._told_s > every_s:
            self._told_s = time.monotonic()
        return due


class Listener(Protocol):
    def say(self, text: str) -> None: ...
    def bar(self, label: str, total: int, unit: Unit) -> AbstractContextManager[Advance]: ...
    def stage_began(self, name: str) -> None: ...
    def stage_ended(self, name: str, summary: str, seconds: float, ok: bool) -> None: ...


class LogListener:
    def say(self, text: str) -> None:
        log.info(text)

    @contextmanager
    def bar(self, label: str, total: int, unit: Unit) -> Iterator[Advance]:
        log.info("%s", step := Step(label, total, unit))

        def advance(amount: int) -> None:
            step.done += amount
            if step.is_due(LOGGED_EVERY_S):
                log.info("%s", step)

        yield advance

    def stage_began(self, name: str) -> None:
        log.debug("%s began", name)

    def stage_ended(self, name: str, summary: str, seconds: float, ok: bool) -> None:
        log.info("%s: %s (%.1f s)", name, summary, seconds)


@dataclass
class Activity:
    """What this process is doing."""

    stage: str = ""
    step: Step | None = None
    waits_for: str = ""
    journals: list[Callable[[str], None]] = field(default_factory=list)

    def note(self, line: str) -> None:
        for journal in self.journals:
            journal(line)


listener: Listener = LogListener()
now = Activity()


def say(text: str) -> None:
    text = redact(text)
    now.note(text)
    listener.say(text)


def stage_began(name: str) -> None:
    now.stage = name
    listener.stage_began(name)


def stage_ended(name: str, summary: str, seconds: float, ok: bool) -> None:
    now.note(f"{'ok' if ok else 'no'} {name}: {summary} ({duration(seconds)})")
    listener.stage_ended(name, summary, seconds, ok)


@contextmanager
def bar(label: str, total: int, unit: Unit) -> Iterator[Advance]:
    outer, now.step = now.step, (step := Step(label, total, unit))

    def advance(amount: int) -> None:
        step.done += amount
        shown(amount)

    try:
        with listener.bar(label, total, unit) as shown:
            yield advance
    finally:
        now.step = outer


@contextmanager
def waiting(why: str) -> Iterator[None]:
    say(why)
    now.waits_for = why
    try:
        yield
    finally:
        now.waits_for = ""
