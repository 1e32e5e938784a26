"""MLflow's client, its experiments, and what its failures mean."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import mlflow
from filelock import FileLock
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from dropgate import paths
from dropgate.config.site import Site, load_site
from dropgate.config.tracking import has_own_server, is_embedded, tracking_uri
from dropgate.credentials import redact
from dropgate.errors import InputError, TransientError
from dropgate.registry import views
from dropgate.registry.relocation import relocate
from dropgate.runtime.host_faults import database_advice, host_fault

EXPERIMENT = "dropgate"
SANDBOX = "dropgate-sandbox"


class Connection:
    def __init__(self, site: Site | None) -> None:
        self._site = site

    @cached_property
    def site(self) -> Site:
        return self._site or load_site()

    @cached_property
    def client(self) -> mlflow.MlflowClient:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        uri = tracking_uri()
        with FileLock(paths.home() / "mlflow.lock"):  # The first to open a new database creates its tables.
            if is_embedded():
                relocate(paths.home() / "mlflow.db")
            return mlflow.MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)

    def experiment_named(self, name: str) -> str:
        if (found := self.client.get_experiment_by_name(name)) is None:
            # A server chooses where artifacts go. Left alone, a local store would use the working directory.
            location = None if has_own_server() else paths.home("artifacts").as_uri()
            with unless("RESOURCE_ALREADY_EXISTS"):
                view = views.leaderboard_tags() if name in (EXPERIMENT, SANDBOX) else {}
                self.client.create_experiment(
                    name, location, {"mlflow.experimentKind": "custom_model_development", **view}
                )
            found = self.client.get_experiment_by_name(name)
        if found is None or found.lifecycle_stage != "active":
            raise InputError(f"MLflow's experiment {name} is deleted.", "Restore it: mlflow experiments restore")
        return str(found.experiment_id)

    @contextmanager
    def artifact(self, run_id: str, name: str) -> Iterator[Path | None]:
        with tempfile.TemporaryDirectory() as scratch:
            with reaching():
                listed = self.client.list_artifacts(run_id, name.rpartition("/")[0] or None)
                there = any(file.path == name for file in listed)
                path = Path(self.client.download_artifacts(run_id, name, scratch)) if there else None
            yield path


@contextmanager
def unless(code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
        said = redact(" ".join(str(error).split()))
        if getattr(error, "error_code", "") == "RESOURCE_DOES_NOT_EXIST":
            raise InputError(f"MLflow: {said[:300]}.") from error
        if fault := host_fault():
            raise TransientError(fault.message, fault.fix) from error
        fix = database_advice("mlflow.db", said) if is_embedded() else "Check MLFLOW_TRACKING_URI and the server."
        raise TransientError(f"MLflow failed: {said[:300]}", fix) from error
