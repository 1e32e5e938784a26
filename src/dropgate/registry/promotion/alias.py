"""Moving a slot's alias. Nothing else does, so every rule of promotion is enforced here, under the slot's lock."""

import time
from collections.abc import Callable, Iterator

from dropgate.config.site import Site
from dropgate.engine.candidate import Candidate
from dropgate.errors import InputError
from dropgate.findings import Finding, Part, Staged, Verdict, warn
from dropgate.orchestration.lock import promotion_lock
from dropgate.outcome.parts import Conclusion, Course, Parameters, Promotion
from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import State
from dropgate.registry.promotion import weights
from dropgate.registry.slots.history import Entry, History, Holder
from dropgate.registry.slots.version import Move, Version
from dropgate.registry.store import Registry
from dropgate.runtime import cancellation


def promote(
    registry: Registry,
    outcome: Outcome,
    *,
    accept: str = "",
    by: str | None = None,
    asked_s: float | None = None,
    stands: Callable[[], bool] = lambda: True,
) -> Staged[None]:
    """Only a delivered pass, on criteria that still hold, over the incumbent that it was judged against.

    `by` is the person who approves. If that was before the run, when it was asked for, it covers nothing since."""
    candidate, slot = outcome.candidate, outcome.slot
    accepted = outcome.verdict is Verdict.INCONCLUSIVE and bool(accept.strip())
    good = (outcome.verdict is Verdict.PASS or accepted) and outcome.evaluated and not outcome.barred
    if not good or outcome.run_id is None or candidate is None:
        raise ValueError("only a recorded pass that the gate has finished with can be promoted")
    refuse_sandbox(registry.site)

    def refusal(history: History, candidate: Candidate) -> Staged[None] | None:
        outdated = asked_s is not None and (
            outcome.last_move_s != history.last_move_s or history.rolled_back_since(asked_s)
        )
        approved = (by is not None or accepted) and not outdated
        return (
            _called_off(registry, outcome)
            or _other_incumbent(history, outcome, candidate, accepted=accepted)
            or (None if stands() else _other_criteria())
            or (None if approved else _needs_a_person(registry, history, outcome, candidate))
        )

    if refused := refusal(registry.history.of(slot), candidate):
        return refused
    weights_run = weights.publish(registry, outcome, candidate)  # It may take long, so it is done outside the lock.
    weights.check_obtainable(registry, candidate, weights_run, candidate.model)
    with promotion_lock(slot):
        if refused := refusal(history := registry.history.of(slot), candidate):
            return refused
        if weights_run != outcome.run_id:  # They were another version's, which `gc` may have freed since.
            weights_run = weights.publish(registry, outcome, candidate)
        cancellation.check_signal()
        version = registry.models.register(outcome, candidate, weights_run)
        why = f"was inconclusive, and was accepted: {accept}" if accepted else "passed"
        cancellation.check_signal()
        _move(registry, slot, history, version, f"Run {outcome.run_id} {why}", by or registry.site.this_user())
    registry.states.refresh(slot)
    step = f"It is now in production: models:/{slot}@production is version {version.version}."
    step += "".join(f" {finding.message}" for finding in history.pulls_of(candidate))
    moved = Promotion(promoted=True, version=version.version, accepted=accept * accepted)
    parts = (moved, Conclusion(next_step=step), Course(stage="promote"))
    return Staged(None, f"version {version.version} of {slot}", parts=parts)


def roll_back(registry: Registry, slot: str, reason: str, to: int | None = None) -> tuple[Move, Version]:
    """To the version that the incumbent replaced, so a second rollback goes further back."""
    refuse_sandbox(registry.site)
    with promotion_lock(slot, urgent=True):
        history = registry.history.of(slot)
        served = {each.version: each for each in registry.models.versions(slot) if each.moves}
        if lost := history.lost():
            number = lost.version
            previous = next(
                (e.move.replaced for e in reversed(history.entries) if e.holder == lost and not e.move.rollback), None
            )
        else:
            incumbent = registry.models.held(slot)
            number, previous = incumbent.version, incumbent.previous
            served.pop(number, None)
        if (version := served.get(to or previous or 0)) is None:
            wanted = f"no version {to}" if to else f"no version before {number}"
            fix = f"Pass --to with one of: {', '.join(map(str, sorted(served)))}." if served else ""
            raise InputError(f"Slot {slot} has {wanted} to go back to.", fix)
        if version.weights_freed:
            message = f"`dropgate gc` has freed the weights of version {version.version}."
            raise InputError(message, f"Triage {version.model} again, or pass --to with a later version.")
        what = f"version {version.version} ({version.model})"
        weights.check_obtainable(registry, registry.models.candidate(version), version.weights_run, what)
        why = f"Rolled back: {reason}" if reason else "Rolled back"
        move = _move(registry, slot, history, version, why, registry.site.this_user(), rollback=True)
    registry.states.refresh(slot)
    return move, version


def refuse_sandbox(site: Site) -> None:
    if where := site.not_trusted:
        fix = "" if site.in_sandbox else "Use a listed host, add this one to hosts, or set DROPGATE_HOST."
        raise InputError(f"This is {where}. It cannot change production.", fix)


def _other_incumbent(
    history: History, outcome: Outcome, candidate: Candidate, *, accepted: bool
) -> Staged[None] | None:
    if (incumbent := history.incumbent) is None:
        # Only a person who has been shown the loss, or who adopts a model, fills the place of a lost incumbent.
        knowing = (accepted or outcome.parameters.get("adopt")) and outcome.last_move_s == history.last_move_s
        same = outcome.incumbent_version is None and (knowing or not history.lost(candidate.id))
    elif incumbent.candidate_id == candidate.id:
        step = f"Nothing to do: it is version {incumbent.version} of {outcome.slot}, which is in production."
        held = Promotion(version=incumbent.version, overtaken=False)
        return Staged(None, "already in production", parts=(held, Conclusion(next_step=step)))
    else:
        same = incumbent.version == outcome.incumbent_version and outcome.incumbent_id in (None, incumbent.candidate_id)
    if same:
        return None
    step = "It is judged again, against the new incumbent."
    moved = warn("incumbent-changed", f"The incumbent of {outcome.slot} changed during this run.", step)
    parts: tuple[Part, ...] = (Promotion(overtaken=True), Conclusion(next_step=step))
    # A run in flight must not undo what a person has just done.
    if history.removed or history.rolled_back_since(outcome.last_move_s):
        parts += (Parameters(parameters=outcome.parameters | {"wait": True, "approved": None}),)
    return Staged(None, "not promoted", (moved,), parts)


def _other_criteria() -> Staged[None]:
    step = "The slot's settings or suite changed during the run, so it is judged again."
    return Staged(None, "not promoted", parts=(Promotion(overtaken=True), Conclusion(next_step=step)))


def _called_off(registry: Registry, outcome: Outcome) -> Staged[None] | None:
    """By itself, or with the sweep that it is part of."""
    decision, parent = registry.listing.get(str(outcome.run_id)).decision, outcome.tags.get("mlflow.parentRunId")
    if parent and registry.runs.has(parent) and (sweep := registry.listing.get(parent)).state == State.RUNNING:
        decision = decision or sweep.decision
    if decision is None:
        return None
    return Staged(None, decision.kind, parts=(Conclusion(next_step=f"Not promoted. {decision}"),))


def _rejections(registry: Registry, history: History, slot: str, candidate: Candidate) -> Iterator[Finding]:
    """One stands until a person has put that candidate in production."""
    since_s = max((e.move.at_s for e in history.entries if e.holder.candidate_id == candidate.id), default=0)
    same = f"params.candidate_id = '{candidate.id}'", f"tags.slot = '{slot}'"
    for run in registry.listing.search(*same, "tags.decision LIKE '%'"):
        if run.decision and run.decision.kind == "rejected" and run.decision.at_s > since_s:
            yield warn("rejected-before", f"{run.decision}".rstrip(".") + ".", "Only a person can promote it.")


def _needs_a_person(
    registry: Registry, history: History, outcome: Outcome, candidate: Candidate
) -> Staged[None] | None:
    turned_down = (*history.pulls_of(candidate), *_rejections(registry, history, outcome.slot, candidate))
    for finding in (*turned_down, *outcome.reservations):
        step = f"{finding.message} It waits for approval: dropgate promote {outcome.run_id}"
        unseen = () if any(each.code == finding.code for each in outcome.findings) else (finding,)
        return Staged(None, f"it waits for approval ({finding.code})", unseen, (Conclusion(next_step=step),))
    return None


def _move(
    registry: Registry, slot: str, history: History, version: Version, why: str, by: str, *, rollback: bool = False
) -> Move:
    incumbent = history.incumbent
    at_s = max(time.time(), history.last_move_s + 0.001)  # Hosts' clocks differ, and the order must hold.
    replaced = incumbent.version if incumbent else None
    move = Move(version=version.version, replaced=replaced, by=by, at_s=at_s, why=why[:2000], rollback=rollback)
    pulled = Holder.of(incumbent) if rollback and incumbent else None
    registry.history.move_alias(
        slot, Entry(move=move, holder=Holder.of(version), rolled_back=pulled, removed=history.removed)
    )
    return move
