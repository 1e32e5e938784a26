"""How stages tell of their progress without knowing who listens: a terminal, or a worker's log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, Protocol

Advance = Callable[[int], None]
Unit = Literal["bytes", "items", "percent"]
log = logging.getLogger("dropgate")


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
        log.info("%s: %s %s", label, f"{total:,}", unit)
        yield lambda _: None

    def stage_began(self, name: str) -> None:
        log.debug("%s began", name)

    def stage_ended(self, name: str, summary: str, seconds: float, ok: bool) -> None:
        log.info("%s: %s (%.1f s)", name, summary, seconds)


listener: Listener = LogListener()


def say(text: str) -> None:
    listener.say(text)


def bar(label: str, total: int, unit: Unit) -> AbstractContextManager[Advance]:
    return listener.bar(label, total, unit)
