"""What has been in a slot, and what people have taken out of it. Pure; `ledger.py` stores it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from dropgate.config.window import show_moment
from dropgate.engine.candidate import Candidate
from dropgate.findings import Finding, warn
from dropgate.registry.slots.version import Move, Version
from dropgate.runtime.values import Frozen


class Holder(Frozen):
    """A version, as it is remembered once MLflow has forgotten it."""

    version: int
    model: str
    candidate_id: str
    digests: frozenset[str]

    @classmethod
    def of(cls, version: Version) -> Self:
        return cls(**{name: getattr(version, name) for name in cls.model_fields})


class Entry(Frozen):
    format: Literal[1] = 1
    move: Move
    holder: Holder
    rolled_back: Holder | None = None
    removed: Holder | None = None
    """Somebody had taken it out in MLflow itself, before this move."""
    done: bool = True
    """False from before the alias is moved until after."""


@dataclass(frozen=True)
class Pull:
    holder: Holder
    how: str


@dataclass(frozen=True)
class History:
    incumbent: Version | None
    entries: tuple[Entry, ...]
    """Oldest first."""

    @property
    def last_move_s(self) -> float:
        return self.entries[-1].move.at_s if self.entries else 0

    @property
    def removed(self) -> Holder | None:
        """The version that dropgate last put in production, if the alias has since left it by other means."""
        for entry in reversed(self.entries):
            if self.incumbent and self.incumbent.candidate_id == entry.holder.candidate_id:
                return None
            if entry.done:
                return entry.holder
        return None

    def rolled_back_since(self, at_s: float) -> bool:
        return any(entry.move.rollback and entry.move.at_s > at_s for entry in self.entries)

    def lost(self, candidate_id: str = "") -> Holder | None:
        """The last that may have been the incumbent, if there is none now. This candidate's own promotion, cut
        short, does not count."""
        held = [entry.holder for entry in self.entries if entry.done or entry.holder.candidate_id != candidate_id]
        return self.removed or held[-1] if held and self.incumbent is None else None

    def pull_of(self, candidate: Candidate) -> Pull | None:
        """The latest that stands. It covers the candidate until that is put back, and the same weights under other
        settings, or converted, until some version of them is."""
        restored_ids: set[str] = set()
        restored: set[str] = set()
        for step in self._backwards():
            if isinstance(step, Holder):
                restored_ids.add(step.candidate_id)
                restored |= step.digests
            elif step.holder.candidate_id in {candidate.id} - restored_ids or (
                step.holder.digests & candidate.digests - restored
            ):
                return step
        return None

    def pulls_of(self, candidate: Candidate) -> Iterator[Finding]:
        if pull := self.pull_of(candidate):
            it = "It" if pull.holder.candidate_id == candidate.id else "A model of the same weights"
            message = f"{it} was in production as version {pull.holder.version}, and was {pull.how}"
            yield warn("rolled-back", message, "Only a person can put it back.")

    def _backwards(self) -> Iterator[Holder | Pull]:
        by_hand = "taken out in MLflow, where no reason is kept."
        if self.incumbent:
            yield Holder.of(self.incumbent)
        if self.removed:
            yield Pull(self.removed, by_hand)
        for entry in reversed(self.entries):
            move = entry.move
            if entry.done:
                yield entry.holder
            if entry.rolled_back:
                how = f"taken out by {move.by}, {show_moment(move.at_s)}. {move.why.rstrip('.')}."
                yield Pull(entry.rolled_back, how)
            if entry.removed:
                yield Pull(entry.removed, by_hand)
