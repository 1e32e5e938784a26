"""The one module that speaks to MLflow."""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

import mlflow
from filelock import FileLock
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from dropgate import paths
from dropgate.config.site import load_site
from dropgate.engine.candidate import Candidate
from dropgate.errors import InputError, TransientError
from dropgate.evaluation import flips
from dropgate.evaluation.flips import Flip, read_flips
from dropgate.findings import Verdict
from dropgate.registry import outcome as outcome_file
from dropgate.registry import presentation, report
from dropgate.registry.location import has_own_server, tracking_uri, ui_address
from dropgate.registry.outcome import Outcome
from dropgate.registry.version import MOVE_TAG, SERVING_TAG, Move, Version
from dropgate.values import Frozen

EXPERIMENT = "dropgate"
SANDBOX = "dropgate-sandbox"
STATE = "dropgate-state"
SPEED = "dropgate-speed"
WEIGHTS = "weights"
ALIAS = "production"


class RunSummary(Frozen):
    run_id: str
    model: str
    name: str
    kind: str
    host: str
    slot: str
    verdict: str
    stage: str
    reason: str
    promoted: bool
    started_s: float


class Registry:
    @cached_property
    def _client(self) -> mlflow.MlflowClient:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        uri = tracking_uri()
        with FileLock(paths.home() / "mlflow.lock"):  # The first to open a new database creates its tables.
            return mlflow.MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)

    @cached_property
    def _in_sandbox(self) -> bool:
        return load_site().this_host()[1].role == "sandbox"

    @cached_property
    def _experiment(self) -> str:
        return self._experiment_named(SANDBOX if self._in_sandbox else EXPERIMENT)

    def _experiment_named(self, name: str) -> str:
        if (found := self._client.get_experiment_by_name(name)) is None:
            # A server chooses where artifacts go. Left alone, a local store would use the working directory.
            location = None if has_own_server() else paths.home("artifacts").as_uri()
            with _unless("RESOURCE_ALREADY_EXISTS"):
                view = presentation.leaderboard_tags() if name in (EXPERIMENT, SANDBOX) else {}
                self._client.create_experiment(
                    name, location, {"mlflow.experimentKind": "custom_model_development", **view}
                )
            found = self._client.get_experiment_by_name(name)
        if found is None or found.lifecycle_stage != "active":
            raise InputError(f"MLflow's experiment {name} is deleted.", "Restore it: mlflow experiments restore")
        return str(found.experiment_id)

    def is_official(self, run_id: str) -> bool:
        """A sandbox can write whatever it likes into its own experiment."""
        with _reaching():
            return bool(self._client.get_run(run_id).info.experiment_id == self._experiment_named(EXPERIMENT))

    def open_run(self, outcome: Outcome) -> Outcome:
        with _reaching():
            run = self._client.create_run(self._experiment, int(outcome.started_s * 1000), run_name=outcome.model)
        run_id = run.info.run_id
        return outcome.updated(run_id=run_id, url=self._url(run_id))

    def log_step(self, run_id: str, metrics: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        with _reaching():
            self._client.log_batch(run_id, [Metric(name, value, now, step) for name, value in metrics.items()])

    def log_speed(
        self, name: str, tags: dict[str, str], steps: Mapping[int, Mapping[str, float]], artifacts: Path
    ) -> tuple[str, str]:
        with _reaching():
            experiment = self._experiment_named(SPEED)
            run_id = self._client.create_run(experiment, tags=tags, run_name=name).info.run_id
            for step, metrics in steps.items():
                self.log_step(run_id, metrics, step)
            self._log_files(run_id, artifacts)
            self._client.set_terminated(run_id)
        return run_id, self._url(run_id, experiment)

    def _log_files(self, run_id: str, folder: Path | None) -> None:
        for path in sorted(folder.glob("[!.]*")) if folder else ():
            self._client.log_artifact(run_id, str(path))

    def has_run(self, run_id: str) -> bool:
        with _reaching(), _unless("RESOURCE_DOES_NOT_EXIST"):
            return bool(self._client.get_run(run_id).info.lifecycle_stage == "active")
        return False

    def log_run(self, outcome: Outcome, artifacts: Path | None) -> None:
        """Safe to repeat. The tags go last, so a run that shows a verdict is complete."""
        run_id, now = str(outcome.run_id), int(outcome.started_s * 1000)
        with _reaching():
            self._log_files(run_id, artifacts)
            flipped = read_flips(artifacts / flips.FILE_NAME) if artifacts else self.flips(run_id)
            for name, text in (
                presentation.documents(outcome) | {report.FILE_NAME: report.render(outcome, flipped)}
            ).items():
                self._client.log_text(run_id, text, name)
            self._client.log_batch(
                run_id,
                metrics=[Metric(name, value, now, 0) for name, value in presentation.metrics(outcome).items()],
                params=[Param(name, value[:6000]) for name, value in presentation.parameters(outcome).items()],
                tags=[
                    RunTag(name, value[:5000])
                    for name, value in presentation.tags(outcome, flipped=bool(flipped)).items()
                ],
            )
            ended = now + int(1000 * sum(stage.seconds for stage in outcome.stages))
            self._client.set_terminated(run_id, "FAILED" if outcome.verdict is Verdict.ERROR else "FINISHED", ended)

    def outcome(self, run_id: str) -> Outcome:
        if not re.fullmatch(r"[0-9a-f]{32}", run_id):
            raise InputError(f"{run_id!r} is not a run id.", "`dropgate status` lists runs.")
        with self.artifact(run_id, outcome_file.FILE_NAME) as path:
            if path is None:
                raise InputError(f"Run {run_id} is not one of dropgate's.")
            return Outcome.from_json(path.read_text(encoding="utf-8"))

    def flips(self, run_id: str) -> list[Flip]:
        with self.artifact(run_id, flips.FILE_NAME) as path:
            return read_flips(path)

    def candidate(self, version: Version) -> Candidate:
        with self.artifact(version.run_id, "candidate/candidate.json") as path:
            if path is None:
                raise TransientError(
                    f"The record of version {version.version} (run {version.run_id}) is not in MLflow's artifacts.",
                    "Hosts that share a database must share its artifacts too, as an MLflow server does.",
                )
            return Candidate.model_validate_json(path.read_bytes())

    @contextmanager
    def artifact(self, run_id: str, name: str) -> Iterator[Path | None]:
        with tempfile.TemporaryDirectory() as scratch:
            with _reaching():
                listed = self._client.list_artifacts(run_id, name.rpartition("/")[0] or None)
                there = any(file.path == name for file in listed)
                path = Path(self._client.download_artifacts(run_id, name, scratch)) if there else None
            yield path

    def recent_runs(self, most: int, **tags: str) -> list[RunSummary]:
        """Newest first."""
        clauses = ["tags.verdict LIKE '%'", *(f"tags.{name} = '{value}'" for name, value in tags.items())]
        with _reaching():
            official = self._client.get_experiment_by_name(EXPERIMENT) if self._in_sandbox else None
            searched = [self._experiment, *([official.experiment_id] if official else [])]
            runs = self._client.search_runs(searched, " AND ".join(clauses), max_results=most)
        return [_summary(run) for run in runs]

    def parent_run(self, key: str, name: str) -> tuple[str, str]:
        """The id and the address of the sweep's run with this key, which is made if there is none."""
        with _reaching():
            found = self._client.search_runs([self._experiment], f"tags.sweep = '{key}'", max_results=1)
            tags = {"sweep": key, "dropgate_format": "1"}
            run = found[0] if found else self._client.create_run(self._experiment, tags=tags, run_name=name)
        return run.info.run_id, self._url(run.info.run_id)

    def close_parent(self, run_id: str, description: str, artifacts: Path) -> None:
        with _reaching():
            self._client.log_artifacts(run_id, str(artifacts))
            self._client.set_tag(run_id, "mlflow.note.content", description[:5000])
            self._client.set_terminated(run_id)

    def is_closed(self, run_id: str) -> bool:
        with _reaching():
            return bool(self._client.get_run(run_id).info.status == "FINISHED")

    def run_table(self) -> str:
        """Its path in the UI. Asking creates the database and the experiment."""
        with _reaching():
            view = f"workflowType=machine_learning&viewStateShareKey={presentation.LEADERBOARD}"
            return f"/#/experiments/{self._experiment}/runs?{view}"

    def _url(self, run_id: str, experiment: str = "") -> str:
        return f"{ui_address()}/#/experiments/{experiment or self._experiment}/runs/{run_id}"

    def versions(self, slot: str) -> list[Version]:
        with _reaching():
            found = self._client.search_model_versions(f"name = '{slot}'")
        return [Version.from_tags(each.version, each.tags) for each in found if "candidate_id" in each.tags]

    def slots(self) -> list[str]:
        with _reaching():
            return [model.name for model in self._client.search_registered_models("tags.dropgate_format = '1'")]

    def incumbent(self, slot: str) -> Version | None:
        with _reaching(), _unless("RESOURCE_DOES_NOT_EXIST"):
            number = self._client.get_registered_model(slot).aliases.get(ALIAS)
            if number is not None:
                found = self._client.get_model_version(slot, str(number))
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

    def scores(self, slot: str) -> dict[int, dict[str, float]]:
        """What each version scored when it was made, by task."""
        return {version.version: version.scores for version in self.versions(slot)}

    def register(self, outcome: Outcome, candidate: Candidate, weights_run: str | None) -> Version:
        """The slot's version of this candidate. One that exists already takes this run as its record."""
        slot, tags = (
            outcome.slot,
            presentation.version_tags(outcome, candidate) | {"weights_run": weights_run or "none"},
        )
        with _reaching():
            with _unless("RESOURCE_ALREADY_EXISTS"):
                self._client.create_registered_model(slot, tags={"dropgate_format": "1"})
            query = f"name = '{slot}' AND tags.candidate_id = '{candidate.id}'"
            if found := next(iter(self._client.search_model_versions(query, max_results=1)), None):
                for name, value in tags.items():
                    self._client.set_model_version_tag(slot, found.version, name, value)
            else:
                source = f"{self._client.get_run(str(outcome.run_id)).info.artifact_uri}/candidate"
                found = self._client.create_model_version(slot, source, outcome.run_id, tags, await_creation_for=0)
            self._client.update_model_version(
                slot, found.version, presentation.version_description(outcome, candidate)[:5000]
            )
        return Version.from_tags(found.version, tags)

    def point_alias(self, slot: str, move: Move) -> None:
        """The record comes first, so that no move lacks one."""
        with _reaching():
            self._client.set_model_version_tag(
                slot, str(move.version), f"{MOVE_TAG}{move.at_s:.6f}", move.model_dump_json()
            )
            self._client.set_registered_model_alias(slot, ALIAS, str(move.version))

    def note_serving(self, slot: str, version: int, host: str, state: str) -> None:
        with _reaching():
            self._client.set_model_version_tag(slot, str(version), f"{SERVING_TAG}{host}", state[:2000])

    def log_weights(self, run_id: str, files: Mapping[str, Path]) -> None:
        with _reaching():
            for name, path in files.items():
                self._client.log_artifact(run_id, str(path), str(Path(WEIGHTS, name).parent))

    def local_weights(self, run_id: str) -> Path | None:
        """Where the artifact store is a folder of this host's, they need no copy."""
        with _reaching():
            address = urlsplit(self._client.get_run(run_id).info.artifact_uri)
        return Path(unquote(address.path), WEIGHTS) if address.scheme in ("", "file") else None

    def download_weights(self, run_id: str, folder: Path) -> Path:
        with _reaching():
            return Path(self._client.download_artifacts(run_id, WEIGHTS, str(folder)))

    def state(self, name: str) -> str | None:
        """A document that hosts share. Each is the artifact of a run of its own, apart from the verdicts."""
        if (run_id := self._state_run(name)) is None:
            return None
        with self.artifact(run_id, "state.json") as path:
            return path.read_text(encoding="utf-8") if path else None

    def keep_state(self, name: str, text: str) -> None:
        with _reaching():
            run_id = (
                self._state_run(name)
                or self._client.create_run(self._experiment_named(STATE), run_name=name).info.run_id
            )
            self._client.log_text(run_id, text, "state.json")
            self._client.set_terminated(run_id)

    def drop_state(self, name: str) -> None:
        with _reaching():
            if run_id := self._state_run(name):
                self._client.log_text(run_id, "", "state.json")
                self._client.delete_run(run_id)

    def _state_run(self, name: str) -> str | None:
        with _reaching():
            found = self._client.search_runs([self._experiment_named(STATE)], f"run_name = '{name}'", max_results=1)
        return found[0].info.run_id if found else None


def _summary(run: Run) -> RunSummary:
    shown = {
        name: run.data.tags.get(name, "") for name in ("model", "kind", "host", "slot", "verdict", "stage", "reason")
    }
    promoted = run.data.tags.get("promoted") == "true"
    return RunSummary(
        run_id=run.info.run_id, name=run.info.run_name, promoted=promoted, started_s=run.info.start_time / 1000, **shown
    )


@contextmanager
def _unless(code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (MlflowException, OSError) as error:
        said = re.sub(r"//[^/@\s]+@", "//", " ".join(str(error).split()))[:300]
        if getattr(error, "error_code", "") == "RESOURCE_DOES_NOT_EXIST":
            raise InputError(f"MLflow: {said}.") from error
        raise TransientError(f"MLflow failed: {said}", "Check MLFLOW_TRACKING_URI and the server.") from error
