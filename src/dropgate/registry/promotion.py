"""Moving a slot's alias."""

import getpass
import time

from dropgate.config.site import load_site
from dropgate.errors import InputError
from dropgate.findings import Staged, Verdict, warn
from dropgate.fleet.turns import turn
from dropgate.registry import weights
from dropgate.registry.outcome import Outcome
from dropgate.registry.store import Registry
from dropgate.registry.version import Move, Version


def promote(registry: Registry, outcome: Outcome, *, accept: str = "", by: str | None = None) -> Staged[None]:
    """Only a delivered pass on every item, and only over the incumbent that it was judged against."""
    candidate, slot = outcome.candidate, outcome.slot
    accepted = outcome.verdict is Verdict.INCONCLUSIVE and bool(accept.strip())
    good = (outcome.verdict is Verdict.PASS or accepted) and outcome.whole and not outcome.barred
    if not good or outcome.run_id is None or candidate is None:
        raise ValueError("only a recorded pass on the whole suite can be promoted")
    if refusal := _refusal(registry.incumbent(slot), outcome, candidate.id):
        return refusal
    weights_run = weights.publish(registry, outcome, candidate)  # It may take long, so it is not done in the turn.
    with turn(slot):
        if refusal := _refusal(registry.incumbent(slot), outcome, candidate.id):
            return refusal
        version = registry.register(outcome, candidate, weights_run)
        why = f"was inconclusive, and was accepted: {accept}" if accepted else "passed"
        registry.point_alias(slot, _move(version.version, outcome.incumbent_version, f"Run {outcome.run_id} {why}", by))
    step = f"It is now in production: models:/{slot}@production is version {version.version}."
    record = {"promoted": True, "version": version.version, "next_step": step, "accepted": accept * accepted}
    return Staged(None, f"version {version.version} of {slot}", record=record | {"stage": "promote"})


def roll_back(registry: Registry, slot: str, reason: str, to: int | None = None) -> tuple[Move, Version]:
    """To the version that the incumbent replaced, so a second rollback goes further back."""
    check_may_move()
    with turn(slot, urgent=True):
        incumbent = registry.held(slot)
        served = {
            each.version: each for each in registry.versions(slot) if each.moves and each.version != incumbent.version
        }
        if (version := served.get(to or incumbent.previous or 0)) is None:
            wanted = f"no version {to}" if to else f"no version before {incumbent.version}"
            fix = f"Pass --to with one of: {', '.join(map(str, sorted(served)))}." if served else ""
            raise InputError(f"Slot {slot} has {wanted} to go back to.", fix)
        move = _move(version.version, incumbent.version, f"Rolled back: {reason}" if reason else "Rolled back", None)
        move = move.model_copy(update={"rollback": True})
        registry.point_alias(slot, move)
    return move, version


def check_may_move() -> None:
    name, host = load_site().this_host()
    if host.role == "sandbox":
        raise InputError(f"{name} is a sandbox, which cannot change production.")


def user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = "an unnamed user"
    return f"{name} on {load_site().this_host()[0]}"


def _refusal(incumbent: Version | None, outcome: Outcome, candidate_id: str) -> Staged[None] | None:
    if incumbent and incumbent.candidate_id == candidate_id:
        step = f"Nothing to do: it is version {incumbent.version} of {outcome.slot}, which is in production."
        record = {"version": incumbent.version, "next_step": step, "overtaken": False}
        return Staged(None, "already in production", record=record)
    if (incumbent.version if incumbent else None) != outcome.incumbent_version:
        step = "It is judged again, against the new incumbent."
        moved = warn("incumbent-changed", f"The incumbent of {outcome.slot} changed during this run.", step)
        record = {"next_step": step, "overtaken": True}
        if incumbent and any(
            move.rollback for move in incumbent.moves[-1:]
        ):  # A run in flight must not undo what a person has just done.
            record["parameters"] = outcome.parameters | {"wait": True, "approved": None}
        return Staged(None, "not promoted", (moved,), record)
    return None


def _move(version: int, replaced: int | None, why: str, by: str | None) -> Move:
    return Move(version=version, replaced=replaced, by=by or user(), at_s=time.time(), why=why[:2000])
