"""Each slot's moves, kept where deleting a version or the registered model does not reach: as the tags of a run."""

from collections.abc import Iterator
from contextlib import suppress

from mlflow.entities import Run, ViewType

from dropgate.errors import DropgateError, InputError, TransientError
from dropgate.registry.connection import EXPERIMENT, Connection, reaching
from dropgate.registry.shared_state import STATE
from dropgate.registry.slots.history import Entry, History, Holder
from dropgate.registry.slots.models import Models
from dropgate.registry.slots.version import MOVE_TAG, Move, Version


class Ledger:
    def __init__(self, connection: Connection, models: Models) -> None:
        self._mlflow, self._models = connection, models

    def of(self, slot: str) -> History:
        """With the moves from before there was a ledger, which versions and promoted runs remember."""
        versions = self._models.versions(slot)
        gone = list(self._promoted(slot))
        holders = {each.holder.version: each.holder for each in gone} | {v.version: Holder.of(v) for v in versions}
        entries = {
            move.at_s: Entry(
                move=move,
                holder=Holder.of(version),
                rolled_back=holders.get(move.replaced or 0) if move.rollback else None,
            )
            for version in versions
            for move in version.moves
        }
        there = {version.candidate_id for version in versions}
        for entry in self._entries(slot):  # Whether its alias had moved or not, somebody has deleted it.
            entries[entry.move.at_s] = (
                entry if entry.holder.candidate_id in there else entry.model_copy(update={"done": True})
            )
        known = {entry.holder.candidate_id for entry in entries.values()}
        entries |= {each.move.at_s: each for each in gone if each.holder.candidate_id not in known}
        incumbent, ordered = self._models.incumbent(slot), [entries[at_s] for at_s in sorted(entries)]
        if incumbent and ordered and not ordered[-1].done and ordered[-1].holder.candidate_id == incumbent.candidate_id:
            with suppress(DropgateError):  # Its writer was lost just after the move, and a later reader could not tell.
                self._write(slot, ordered[-1].model_copy(update={"done": True}))
        return History(incumbent, tuple(ordered))

    def move_alias(self, slot: str, entry: Entry) -> None:
        """The record comes first, so that no move lacks one."""
        self._write(slot, entry.model_copy(update={"done": False}))
        self._models.point_alias(slot, entry.move)
        with suppress(TransientError):  # The alias has moved, and that is what the caller must hear.
            self._write(slot, entry)

    def _write(self, slot: str, entry: Entry) -> None:
        # A rollback does not wait for a deleted experiment to be restored; its version's tag records it.
        with suppress(*[InputError] * entry.move.rollback), reaching():
            client, experiment = self._mlflow.client, self._mlflow.experiment_named(STATE)
            found = client.search_runs([experiment], f"tags.ledger = '{slot}'", max_results=1)
            run = found[0] if found else client.create_run(experiment, tags={"ledger": slot}, run_name=f"moves-{slot}")
            client.set_tag(run.info.run_id, f"{MOVE_TAG}{entry.move.at_s:.6f}", entry.model_dump_json())
            if not found:
                client.set_terminated(run.info.run_id)

    def _entries(self, slot: str) -> Iterator[Entry]:
        for run in reversed(self._search(STATE, f"tags.ledger = '{slot}'")):
            for name, text in run.data.tags.items():
                if name.startswith(MOVE_TAG):
                    yield Entry.model_validate_json(text)

    def _promoted(self, slot: str) -> Iterator[Entry]:
        for run in reversed(self._search(EXPERIMENT, f"tags.slot = '{slot}' AND tags.promoted = 'true'")):
            version = Version.from_tags(run.data.tags["version"], run.data.params | {"run_id": run.info.run_id})
            at_s = (run.info.end_time or run.info.start_time) / 1000
            move = Move(version=version.version, replaced=None, by="", at_s=at_s, why=f"Run {version.run_id} passed")
            yield Entry(move=move, holder=Holder.of(version))

    def _search(self, experiment: str, query: str) -> list[Run]:
        """Newest first, and deleted runs too."""
        with reaching():
            found = self._mlflow.client.get_experiment_by_name(experiment)
            return list(self._mlflow.client.search_runs([found.experiment_id], query, ViewType.ALL)) if found else []
