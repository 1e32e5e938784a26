"""Slots as MLflow's registered models: their versions, and the alias."""

from dropgate.engine.candidate import Candidate
from dropgate.errors import InputError, TransientError
from dropgate.gate.record import Recorded
from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import Standing
from dropgate.registry.connection import Connection, reaching, unless
from dropgate.registry.runs import presentation
from dropgate.registry.slots.version import BEAT_TAG, MOVE_TAG, SERVING_TAG, Beat, Move, Version
from dropgate.reports.markdown import headed

ALIAS = "production"
FREED = "weights_freed"


class Models:
    def __init__(self, connection: Connection) -> None:
        self._mlflow = connection

    def slots(self) -> list[str]:
        with reaching():
            return [model.name for model in self._mlflow.client.search_registered_models("tags.dropgate_format = '1'")]

    def versions(self, slot: str) -> list[Version]:
        with reaching():
            found = self._mlflow.client.search_model_versions(f"name = '{slot}'")
        return [Version.from_tags(each.version, each.tags) for each in found if "candidate_id" in each.tags]

    def incumbent(self, slot: str) -> Version | None:
        with reaching(), unless("RESOURCE_DOES_NOT_EXIST"):
            number = self._mlflow.client.get_registered_model(slot).aliases.get(ALIAS)
            if number is not None:
                found = self._mlflow.client.get_model_version(slot, str(number))
                if "candidate_id" not in found.tags:
                    raise InputError(
                        f"Version {number} of the registered model {slot} was not made by dropgate.",
                        "Give the slot another name, or remove that alias.",
                    )
                return Version.from_tags(found.version, found.tags)
        return None

    def held(self, slot: str) -> Version:
        if (version := self.incumbent(slot)) is None:
            raise InputError(f"Slot {slot} has nothing in production.", "Triage or adopt a model first.")
        return version

    def candidate(self, version: Version) -> Candidate:
        with self._mlflow.artifact(version.run_id, "candidate/candidate.json") as path:
            if path is None:
                raise TransientError(
                    f"The record of version {version.version} (run {version.run_id}) is not in MLflow's artifacts.",
                    "Hosts that share a database must share its artifacts too, as an MLflow server does.",
                )
            return Candidate.model_validate_json(path.read_bytes())

    def scores(self, slot: str) -> dict[int, dict[str, Recorded]]:
        """What each version scored when it was made, by task."""
        return {
            each.version: {task: Recorded(score, each.items_used.get(task)) for task, score in each.scores.items()}
            for each in self.versions(slot)
        }

    def register(self, outcome: Outcome, candidate: Candidate, weights_run: str | None) -> Version:
        """The slot's version of this candidate. One that exists already takes this run as its record."""
        slot, tags = (
            outcome.slot,
            presentation.version_tags(outcome, candidate)
            | {"weights_run": weights_run or "none", FREED: "none", "standing": "none"},
        )
        with reaching():
            with unless("RESOURCE_ALREADY_EXISTS"):
                self._mlflow.client.create_registered_model(slot, tags={"dropgate_format": "1"})
            query = f"name = '{slot}' AND tags.candidate_id = '{candidate.id}'"
            if found := next(iter(self._mlflow.client.search_model_versions(query, max_results=1)), None):
                for name, value in tags.items():
                    self._mlflow.client.set_model_version_tag(slot, found.version, name, value)
            else:
                source = f"{self._mlflow.client.get_run(str(outcome.run_id)).info.artifact_uri}/candidate"
                found = self._mlflow.client.create_model_version(
                    slot, source, outcome.run_id, tags, await_creation_for=0
                )
            self._mlflow.client.update_model_version(
                slot, found.version, presentation.version_description(outcome, candidate)[:5000]
            )
        return Version.from_tags(found.version, tags)

    def point_alias(self, slot: str, move: Move) -> None:
        """The record comes first, so that no move lacks one."""
        with reaching():
            self._mlflow.client.set_model_version_tag(
                slot, str(move.version), f"{MOVE_TAG}{move.at_s:.6f}", move.model_dump_json()
            )
            self._mlflow.client.set_registered_model_alias(slot, ALIAS, str(move.version))

    def mark(self, slot: str, version: int, standing: Standing) -> None:
        with reaching():
            client, number = self._mlflow.client, str(version)
            text = client.get_model_version(slot, number).description or ""
            client.update_model_version(slot, number, headed(text, standing))
            for name, value in presentation.state_tags(standing).items():
                if value:
                    client.set_model_version_tag(slot, number, name, value)

    def describe(self, slot: str, page: str) -> None:
        with reaching():
            if self._mlflow.client.get_registered_model(slot).description != page:
                self._mlflow.client.update_registered_model(slot, page)

    def note_freed(self, slot: str, version: int) -> None:
        with reaching():
            self._mlflow.client.set_model_version_tag(slot, str(version), FREED, "true")

    def note_serving(self, slot: str, version: int, host: str, state: str) -> None:
        with reaching():
            self._mlflow.client.set_model_version_tag(slot, str(version), f"{SERVING_TAG}{host}", state[:2000])

    def note_beat(self, slot: str, version: int, host: str, beat: Beat) -> None:
        with reaching():
            self._mlflow.client.set_model_version_tag(slot, str(version), f"{BEAT_TAG}{host}", beat.model_dump_json())
