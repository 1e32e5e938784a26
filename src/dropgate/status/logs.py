"""A run's own log and its engines': from this home's outbox while it runs here, and otherwise from MLflow."""

import time
from collections.abc import Iterator
from contextlib import suppress

from dropgate import paths
from dropgate.outcome.standing import State
from dropgate.registry.live import RUN_LOG, this_home
from dropgate.registry.runs.listing import RunSummary
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.status.activity import bring_up_to_date, is_silent
from dropgate.status.deciding import run_or_order

POLL_S = 1.0


def begun(registry: Registry, name: str, *, wait: bool) -> RunSummary | None:
    """None for one that is still queued."""
    bring_up_to_date(registry)
    if isinstance(found := run_or_order(registry, name), str):
        progress.say(f"Flow run {found} has not begun; `dropgate status` says why.")
    while isinstance(found, str) and wait:
        time.sleep(3 * POLL_S)
        found = run_or_order(registry, found)
    return None if isinstance(found, str) else found


def read_logs(registry: Registry, run: RunSummary, *, follow: bool) -> Iterator[tuple[str, str]]:
    """Each file's name with what is new in it, in whole lines. The run's own comes last, where the eye is."""
    shown: dict[str, int] = {}
    while True:
        over = not follow or run.state != State.RUNNING or is_silent(run)
        for name, data in sorted(_grown(registry, run, shown), key=lambda each: each[0] == RUN_LOG):
            if data := data if over else data[: data.rfind(b"\n") + 1]:
                shown[name] = shown.get(name, 0) + len(data)
                yield name, data.decode("utf-8", "replace")
        if over:
            break
        time.sleep(POLL_S)
        run = registry.listing.get(run.run_id)
    if RUN_LOG not in shown and run.verdict:  # It is from before runs had logs.
        stages = registry.runs.outcome(run.run_id).stages
        yield (
            RUN_LOG,
            "".join(f"{stage.name}: {stage.summary} ({progress.duration(stage.seconds)})\n" for stage in stages),
        )


def _grown(registry: Registry, run: RunSummary, shown: dict[str, int]) -> Iterator[tuple[str, bytes]]:
    if (
        run.heartbeat
        and run.heartbeat.home == this_home()
        and (folder := paths.home("outbox") / run.heartbeat.envelope).is_dir()
    ):
        for path in sorted(folder.glob("*.log")):
            with suppress(FileNotFoundError), path.open("rb") as file:  # The run has just ended.
                file.seek(shown.get(path.name, 0))
                yield path.name, file.read()
        return
    for name, size_bytes in registry.runs.sizes(run.run_id).items():
        if name.endswith(".log") and size_bytes > shown.get(name, 0):
            with registry.runs.artifact(run.run_id, name) as copy:
                yield name, copy.read_bytes()[shown.get(name, 0) :] if copy else b""
