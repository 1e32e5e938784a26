"""Runs in MLflow: verdicts, sweeps and load tests, with their files."""

import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mlflow.entities import Metric, Param, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from dropgate.config.tracking import ui_address
from dropgate.errors import InputError
from dropgate.evaluation import flips
from dropgate.evaluation.flips import Flip, read_flips
from dropgate.findings import Verdict
from dropgate.outcome.parts import Delivery
from dropgate.outcome.run import FILE_NAME, Outcome
from dropgate.outcome.standing import ENDED, RUNNING, Decision, Standing, State, at_its_end
from dropgate.registry import views
from dropgate.registry.connection import EXPERIMENT, SANDBOX, Connection, reaching, unless
from dropgate.registry.runs import presentation
from dropgate.registry.runs.listing import DECISION_TAG, HEARTBEAT_TAG, Heartbeat, Listing, RunSummary
from dropgate.reports import report
from dropgate.reports.markdown import MOST_CHARACTERS, headed, run_description

SPEED = "dropgate-speed"
WEIGHTS = "weights"
NOTE = "mlflow.note.content"


class Runs:
    def __init__(self, connection: Connection) -> None:
        self._mlflow = connection

    @cached_property
    def _experiment(self) -> str:
        return self._mlflow.experiment_named(SANDBOX if self._mlflow.site.not_trusted else EXPERIMENT)

    def open(self, outcome: Outcome, tags: Mapping[str, str] = {}) -> Outcome:
        run_id = self.begin(outcome.title, {**presentation.opening_tags(outcome), **tags}, outcome.started_s)
        return outcome.having(self.delivery(run_id))

    def begin(self, name: str, tags: Mapping[str, str], started_s: float) -> str:
        state = {**presentation.state_tags(RUNNING), NOTE: headed("", RUNNING)}
        with reaching():
            run = self._mlflow.client.create_run(self._experiment, int(started_s * 1000), {**tags, **state}, name)
        return str(run.info.run_id)

    def delivery(self, run_id: str) -> Delivery:
        return Delivery(run_id=run_id, url=self.url(run_id))

    def reopen(self, run_id: str, tags: Mapping[str, str]) -> None:
        self._set_tags(run_id, {**tags, DECISION_TAG: "", HEARTBEAT_TAG: Heartbeat(at_s=time.time()).model_dump_json()})
        self.mark(run_id, RUNNING)

    def forget(self, run_id: str) -> None:
        """For one that turned out to be no run, such as bad input."""
        with reaching():
            self._mlflow.client.delete_run(run_id)

    def heartbeat(self, run_id: str, heartbeat: Heartbeat) -> None:
        self._set_tags(run_id, {HEARTBEAT_TAG: heartbeat.model_dump_json()})

    def decide(self, run_id: str, decision: Decision) -> None:
        self._set_tags(run_id, {DECISION_TAG: decision.model_dump_json()})

    def mark(self, run_id: str, standing: Standing) -> None:
        """Its tags and the head of its description. `restate` does the report too."""
        with reaching():
            run = self._mlflow.client.get_run(run_id)
            if standing.state is not State.RUNNING and run.info.status == "RUNNING":
                self._mlflow.client.set_terminated(run_id, "KILLED")
        self._set_tags(
            run_id, {NOTE: headed(run.data.tags.get(NOTE, ""), standing), **presentation.state_tags(standing)}
        )

    def restate(self, outcome: Outcome, standing: Standing) -> None:
        run_id = str(outcome.run_id)
        with reaching():
            self._mlflow.client.log_text(run_id, report.render(outcome, self.flips(run_id), standing), report.FILE_NAME)
        self._set_tags(run_id, {NOTE: run_description(outcome, standing), **presentation.state_tags(standing)})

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

    def log(self, outcome: Outcome, artifacts: Path | None, standing: Standing | None = None) -> None:
        """Safe to repeat. The tags go last, so a run that shows a verdict is complete."""
        run_id, now, standing = str(outcome.run_id), int(outcome.started_s * 1000), standing or at_its_end(outcome)
        with reaching():
            self._log_files(run_id, artifacts)
            flipped = read_flips(artifacts / flips.FILE_NAME) if artifacts else self.flips(run_id)
            for name, text in (
                presentation.documents(outcome) | {report.FILE_NAME: report.render(outcome, flipped, standing)}
            ).items():
                self._mlflow.client.log_text(run_id, text, name)
            tags = presentation.tags(outcome, flipped=bool(flipped)) | presentation.state_tags(standing)
            tags[NOTE] = run_description(outcome, standing)
            self._mlflow.client.log_batch(
                run_id,
                metrics=[Metric(name, value, now, 0) for name, value in presentation.metrics(outcome).items()],
                params=[Param(name, value[:6000]) for name, value in presentation.parameters(outcome).items()],
                tags=[RunTag(name, value[:5000]) for name, value in tags.items()],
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
            tags = {**tags, **presentation.state_tags(ENDED), NOTE: headed(tags.get(NOTE, ""), ENDED)}
            run_id = self._mlflow.client.create_run(experiment, tags=tags, run_name=name).info.run_id
            for step, metrics in steps.items():
                self.log_step(run_id, metrics, step)
            self._log_files(run_id, artifacts)
            self._mlflow.client.set_terminated(run_id)
        return run_id, self.url(run_id, experiment)

    def outcome(self, run_id: str) -> Outcome:
        if not re.fullmatch(r"[0-9a-f]{32}", run_id):
            raise InputError(f"{run_id!r} is not a run id.", "`dropgate runs` lists them.")
        with self.artifact(run_id, FILE_NAME) as path:
            if path is None:
                state = Listing(self._mlflow).get(run_id).state
                raise InputError(
                    f"Run {run_id} "
                    + (f"has no verdict; its state is {state}." if state else "is not one of dropgate's.")
                )
            return Outcome.from_json(path.read_text(encoding="utf-8"))

    def flips(self, run_id: str) -> list[Flip]:
        with self.artifact(run_id, flips.FILE_NAME) as path:
            return read_flips(path)

    def artifact(self, run_id: str, name: str) -> AbstractContextManager[Path | None]:
        return self._mlflow.artifact(run_id, name)

    def recent(self, most: int, **tags: str) -> list[RunSummary]:
        """Those with a verdict, newest first."""
        clauses = ["tags.verdict LIKE '%'", *(f"tags.{name} = '{value}'" for name, value in tags.items())]
        return list(islice(Listing(self._mlflow).search(*clauses, page=most), most))

    def parent(self, key: str, name: str) -> tuple[str, str]:
        """The id and the address of the sweep's run with this key, which is made if there is none."""
        with reaching():
            found = self._mlflow.client.search_runs([self._experiment], f"tags.sweep = '{key}'", max_results=1)
            tags = {"sweep": key, "dropgate_format": "1"}
            run = found[0] if found else self._mlflow.client.create_run(self._experiment, tags=tags, run_name=name)
        return run.info.run_id, self.url(run.info.run_id)

    def close_parent(self, run_id: str, description: str, artifacts: Path) -> None:
        with reaching():
            self._mlflow.client.log_artifacts(run_id, str(artifacts))
            self._mlflow.client.set_tag(run_id, NOTE, description[:MOST_CHARACTERS])
            self._mlflow.client.set_terminated(run_id)

    def is_closed(self, run_id: str) -> bool:
        with reaching():
            return bool(self._mlflow.client.get_run(run_id).info.status == "FINISHED")

    def table(self, view: str = views.LEADERBOARD) -> str:
        """Its path in the UI. Asking creates the database, the experiment and the view."""
        with reaching():
            shown = self._mlflow.experiment_named(SANDBOX if self._mlflow.site.in_sandbox else EXPERIMENT)
            tag = views.VIEW_TAG + view
            if tag not in self._mlflow.client.get_experiment(shown).tags and not self._mlflow.site.not_trusted:
                self._mlflow.client.set_experiment_tag(shown, tag, views.leaderboard_tags()[tag])
        return f"/#/experiments/{shown}/runs?workflowType=machine_learning&viewStateShareKey={view}"

    def sizes(self, run_id: str) -> dict[str, int]:
        """Of its files."""
        with reaching():
            return {file.path: file.file_size or 0 for file in self._mlflow.client.list_artifacts(run_id)}

    def log_file(self, run_id: str, path: Path) -> None:
        """A copy, since it may be growing."""
        with reaching(), tempfile.TemporaryDirectory() as scratch:
            self._mlflow.client.log_artifact(run_id, str(shutil.copyfile(path, Path(scratch, path.name))))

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

    def _set_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        with reaching():
            self._mlflow.client.log_batch(run_id, tags=[RunTag(name, value) for name, value in tags.items()])

    def _log_files(self, run_id: str, folder: Path | None) -> None:
        for path in sorted(folder.glob("[!.]*")) if folder else ():
            self._mlflow.client.log_artifact(run_id, str(path))

    def url(self, run_id: str, experiment: str = "") -> str:
        return f"{ui_address()}/#/experiments/{experiment or self._experiment}/runs/{run_id}"
