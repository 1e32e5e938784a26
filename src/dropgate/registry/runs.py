"""Runs in MLflow: verdicts, sweeps and load tests, with their files."""

import re
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from dropgate.errors import InputError
from dropgate.evaluation import flips
from dropgate.evaluation.flips import Flip, read_flips
from dropgate.findings import Verdict
from dropgate.outcome.parts import Delivery
from dropgate.outcome.run import FILE_NAME, Outcome
from dropgate.registry import presentation, report
from dropgate.registry.connection import EXPERIMENT, SANDBOX, Connection, reaching, unless
from dropgate.registry.location import ui_address
from dropgate.values import Frozen

SPEED = "dropgate-speed"
WEIGHTS = "weights"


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


class Runs:
    def __init__(self, connection: Connection) -> None:
        self._mlflow = connection

    @cached_property
    def _experiment(self) -> str:
        return self._mlflow.experiment_named(SANDBOX if self._mlflow.site.not_trusted else EXPERIMENT)

    def open(self, outcome: Outcome) -> Outcome:
        with reaching():
            run = self._mlflow.client.create_run(
                self._experiment, int(outcome.started_s * 1000), run_name=outcome.model
            )
        run_id = run.info.run_id
        return outcome.having(Delivery(run_id=run_id, url=self._url(run_id)))

    def has(self, run_id: str) -> bool:
        with reaching(), unless("RESOURCE_DOES_NOT_EXIST"):
            return bool(self._mlflow.client.get_run(run_id).info.lifecycle_stage == "active")
        return False

    def is_official(self, run_id: str) -> bool:
        """A sandbox can write whatever it likes into its own experiment."""
        with reaching():
            return bool(
                self._mlflow.client.get_run(run_id).info.experiment_id == self._mlflow.experiment_named(EXPERIMENT)
            )

    def log_step(self, run_id: str, metrics: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        with reaching():
            self._mlflow.client.log_batch(run_id, [Metric(name, value, now, step) for name, value in metrics.items()])

    def log(self, outcome: Outcome, artifacts: Path | None) -> None:
        """Safe to repeat. The tags go last, so a run that shows a verdict is complete."""
        run_id, now = str(outcome.run_id), int(outcome.started_s * 1000)
        with reaching():
            self._log_files(run_id, artifacts)
            flipped = read_flips(artifacts / flips.FILE_NAME) if artifacts else self.flips(run_id)
            for name, text in (
                presentation.documents(outcome) | {report.FILE_NAME: report.render(outcome, flipped)}
            ).items():
                self._mlflow.client.log_text(run_id, text, name)
            self._mlflow.client.log_batch(
                run_id,
                metrics=[Metric(name, value, now, 0) for name, value in presentation.metrics(outcome).items()],
                params=[Param(name, value[:6000]) for name, value in presentation.parameters(outcome).items()],
                tags=[
                    RunTag(name, value[:5000])
                    for name, value in presentation.tags(outcome, flipped=bool(flipped)).items()
                ],
            )
            ended = now + int(1000 * sum(stage.seconds for stage in outcome.stages))
            self._mlflow.client.set_terminated(
                run_id, "FAILED" if outcome.verdict is Verdict.ERROR else "FINISHED", ended
            )

    def log_speed(
        self, name: str, tags: dict[str, str], steps: Mapping[int, Mapping[str, float]], artifacts: Path
    ) -> tuple[str, str]:
        with reaching():
            experiment = self._mlflow.experiment_named(SPEED)
            run_id = self._mlflow.client.create_run(experiment, tags=tags, run_name=name).info.run_id
            for step, metrics in steps.items():
                self.log_step(run_id, metrics, step)
            self._log_files(run_id, artifacts)
            self._mlflow.client.set_terminated(run_id)
        return run_id, self._url(run_id, experiment)

    def outcome(self, run_id: str) -> Outcome:
        if not re.fullmatch(r"[0-9a-f]{32}", run_id):
            raise InputError(f"{run_id!r} is not a run id.", "`dropgate status` lists runs.")
        with self.artifact(run_id, FILE_NAME) as path:
            if path is None:
                raise InputError(f"Run {run_id} is not one of dropgate's.")
            return Outcome.from_json(path.read_text(encoding="utf-8"))

    def flips(self, run_id: str) -> list[Flip]:
        with self.artifact(run_id, flips.FILE_NAME) as path:
            return read_flips(path)

    def artifact(self, run_id: str, name: str) -> AbstractContextManager[Path | None]:
        return self._mlflow.artifact(run_id, name)

    def recent(self, most: int, **tags: str) -> list[RunSummary]:
        """Newest first."""
        clauses = ["tags.verdict LIKE '%'", *(f"tags.{name} = '{value}'" for name, value in tags.items())]
        with reaching():
            official = self._mlflow.client.get_experiment_by_name(EXPERIMENT) if self._mlflow.site.not_trusted else None
            searched = [self._experiment, *([official.experiment_id] if official else [])]
            runs = self._mlflow.client.search_runs(searched, " AND ".join(clauses), max_results=most)
        return [_summary(run) for run in runs]

    def parent(self, key: str, name: str) -> tuple[str, str]:
        """The id and the address of the sweep's run with this key, which is made if there is none."""
        with reaching():
            found = self._mlflow.client.search_runs([self._experiment], f"tags.sweep = '{key}'", max_results=1)
            tags = {"sweep": key, "dropgate_format": "1"}
            run = found[0] if found else self._mlflow.client.create_run(self._experiment, tags=tags, run_name=name)
        return run.info.run_id, self._url(run.info.run_id)

    def close_parent(self, run_id: str, description: str, artifacts: Path) -> None:
        with reaching():
            self._mlflow.client.log_artifacts(run_id, str(artifacts))
            self._mlflow.client.set_tag(run_id, "mlflow.note.content", description[:5000])
            self._mlflow.client.set_terminated(run_id)

    def is_closed(self, run_id: str) -> bool:
        with reaching():
            return bool(self._mlflow.client.get_run(run_id).info.status == "FINISHED")

    def table(self) -> str:
        """Its path in the UI. Asking creates the database and the experiment."""
        with reaching():
            view = f"workflowType=machine_learning&viewStateShareKey={presentation.LEADERBOARD}"
            shown = self._mlflow.experiment_named(SANDBOX if self._mlflow.site.in_sandbox else EXPERIMENT)
            return f"/#/experiments/{shown}/runs?{view}"

    def log_weights(self, run_id: str, files: Mapping[str, Path]) -> None:
        with reaching():
            for name, path in files.items():
                self._mlflow.client.log_artifact(run_id, str(path), str(Path(WEIGHTS, name).parent))

    def weights_bytes(self, run_id: str, folder: str = WEIGHTS) -> int:
        with reaching():
            files = self._mlflow.client.list_artifacts(run_id, folder)
        return sum(self.weights_bytes(run_id, file.path) if file.is_dir else file.file_size or 0 for file in files)

    def delete_weights(self, run_id: str) -> None:
        with reaching():
            address = self._mlflow.client.get_run(run_id).info.artifact_uri
            repository: Any = get_artifact_repository(address, self._mlflow.client.tracking_uri)
            repository.delete_artifacts(WEIGHTS)

    def local_weights(self, run_id: str) -> Path | None:
        """Where the artifact store is a folder of this host's, they need no copy."""
        with reaching():
            address = urlsplit(self._mlflow.client.get_run(run_id).info.artifact_uri)
        return Path(unquote(address.path), WEIGHTS) if address.scheme in ("", "file") else None

    def download_weights(self, run_id: str, folder: Path) -> Path:
        with reaching():
            return Path(self._mlflow.client.download_artifacts(run_id, WEIGHTS, str(folder)))

    def _log_files(self, run_id: str, folder: Path | None) -> None:
        for path in sorted(folder.glob("[!.]*")) if folder else ():
            self._mlflow.client.log_artifact(run_id, str(path))

    def _url(self, run_id: str, experiment: str = "") -> str:
        return f"{ui_address()}/#/experiments/{experiment or self._experiment}/runs/{run_id}"


def _summary(run: Run) -> RunSummary:
    shown = {
        name: run.data.tags.get(name, "") for name in ("model", "kind", "host", "slot", "verdict", "stage", "reason")
    }
    promoted = run.data.tags.get("promoted") == "true"
    return RunSummary(
        run_id=run.info.run_id, name=run.info.run_name, promoted=promoted, started_s=run.info.start_time / 1000, **shown
    )
