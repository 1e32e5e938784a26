"""Replies of an unfinished evaluation, kept in MLflow so that another host can go on if this one is lost."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from dropgate.errors import DropgateError
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.store import Evidence
from dropgate.registry.store import Registry
from dropgate.values import Frozen

EVERY_S = 120.0


class Progress(Frozen):
    format: Literal[1] = 1
    replies: dict[str, Reply]


def take_over(registry: Registry, evidence: Evidence) -> None:
    if text := registry.state(f"progress-{evidence.key}"):
        own = evidence.replies()
        with evidence.writer() as writer:
            writer.keep(pair for pair in Progress.model_validate_json(text).replies.items() if pair[0] not in own)


@contextmanager
def sharing(registry: Registry, evidence: Evidence) -> Iterator[None]:
    name, over = f"progress-{evidence.key}", threading.Event()

    def share() -> None:
        while not over.wait(EVERY_S):
            with suppress(DropgateError):
                registry.keep_state(name, Progress(replies=evidence.replies()).model_dump_json(exclude_defaults=True))

    thread = threading.Thread(target=share, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
    thread.join()
    with suppress(DropgateError):
        registry.drop_state(name)
