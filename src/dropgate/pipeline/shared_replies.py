"""Replies that other hosts have gathered: in finished runs, in a run whose host was lost, or while idle."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from dropgate.errors import DropgateError
from dropgate.evaluation import items
from dropgate.evaluation.cache import CRASHES_FILE, Crashes, ResponseCache
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.runner.loop import Tally
from dropgate.pipeline.request import Job
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.values import Frozen

BASELINE_FILE = "baseline_items.jsonl"
BASELINE_CRASHES_FILE = "baseline_deaths.json"
BACKFILL = "backfill-"
RUNS_SEARCHED = 5
EVERY_S = 120.0


class Progress(Frozen):
    format: Literal[1] = 1
    replies: dict[str, Reply]
    deaths: Crashes = Crashes()


def fetch_replies(registry: Registry, tally: Tally, cache: ResponseCache) -> None:
    if registry.site.is_fleet and not tally.gate.settled:
        with _unless_damaged("The replies that an idle bench gathered"):
            if text := registry.shared.read(BACKFILL + cache.key):
                _take(tally, cache, Progress.model_validate_json(text))
    places = (("baseline_evidence", BASELINE_FILE, BASELINE_CRASHES_FILE), ("evidence", items.FILE_NAME, CRASHES_FILE))
    for tag, name, deaths in places:
        for run in [] if tally.gate.settled else registry.runs.recent(RUNS_SEARCHED, **{tag: cache.key}):
            with (
                _unless_damaged(f"The replies of run {run.run_id}"),
                registry.runs.artifact(run.run_id, deaths) as path,
            ):
                died = Crashes.model_validate_json(path.read_bytes()) if path else Crashes()
                _take(tally, cache, Progress(replies=replies_of(registry, run.run_id, name), deaths=died))
            if tally.gate.settled:
                return


def replies_of(registry: Registry, run_id: str, name: str = items.FILE_NAME) -> dict[str, Reply]:
    with _unless_damaged(f"The replies of run {run_id}"), registry.runs.artifact(run_id, name) as path:
        return {key: reply for item in items.read_items(path) for key, reply in item.replies.items()} if path else {}
    return {}


@contextmanager
def sharing(job: Job, registry: Registry, tally: Tally, cache: ResponseCache) -> Iterator[None]:
    """In a fleet, goes on from what another host left in MLflow, and leaves this one's replies there as they come."""
    if not job.shares_replies:
        yield
        return
    name, over = f"progress-{cache.key}", threading.Event()
    with suppress(DropgateError), _unless_damaged("The replies that another host left"):
        if not job.fresh and (text := registry.shared.read(name)):
            _take(tally, cache, Progress.model_validate_json(text))

    def share() -> None:
        while not over.wait(EVERY_S):
            with suppress(DropgateError):
                so_far = Progress(replies=cache.replies(), deaths=cache.crashes())
                registry.shared.keep(name, so_far.model_dump_json(exclude_defaults=True))

    thread = threading.Thread(target=share, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
    thread.join()
    with suppress(DropgateError):
        registry.shared.drop(name)


@contextmanager
def _unless_damaged(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError):
        progress.say(f"{what} are damaged in MLflow, and are not used.")


def _take(tally: Tally, cache: ResponseCache, theirs: Progress) -> None:
    replies = theirs.replies
    if wanted := [request for request in tally.missing() if request.key in replies]:
        cache.keep_crashes(theirs.deaths)
    with cache.writer() as writer:
        writer.keep((request.key, replies[request.key]) for request in wanted)
    tally.add_all((request, replies[request.key]) for request in wanted)
