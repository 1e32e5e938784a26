"""Moving a slot's alias."""

import getpass

from filelock import FileLock

from dropgate import paths
from dropgate.findings import Staged, Verdict, warn
from dropgate.registry.outcome import Outcome
from dropgate.registry.store import Registry


def promote(registry: Registry, outcome: Outcome) -> Staged[None]:
    """Only a delivered pass on every item, and only over the incumbent that it was judged against."""
    candidate, slot = outcome.candidate, outcome.slot
    whole = bool(outcome.tasks) and all(task.items_used == task.items for task in outcome.tasks)
    if outcome.verdict is not Verdict.PASS or outcome.run_id is None or candidate is None or not whole:
        raise ValueError("only a recorded pass on the whole suite can be promoted")
    # An alias has no compare-and-swap.
    with FileLock(paths.home() / "promotion.lock"):
        incumbent = registry.incumbent(slot)
        if incumbent and incumbent.candidate_id == candidate.id:
            step = f"Nothing to do: it is version {incumbent.version} of {slot}, which is in production."
            return Staged(None, "already in production", record={"version": incumbent.version, "next_step": step})
        if (incumbent.version if incumbent else None) != outcome.incumbent_version:
            step = "Run the same command again: it reuses the evidence and judges it against the new incumbent."
            moved = warn("incumbent-changed", f"The incumbent of {slot} changed during this run.", step)
            return Staged(None, "not promoted", (moved,), {"next_step": step})
        version = registry.register(outcome, candidate)
        registry.point_alias(slot, version, f"by {_user()} on {outcome.host}: run {outcome.run_id} passed")
    step = f"It is now in production: models:/{slot}@production is version {version.version}."
    record = {"promoted": True, "version": version.version, "next_step": step}
    return Staged(None, f"version {version.version} of {slot}", record=record)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "an unnamed user"
