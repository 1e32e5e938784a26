"""Runs a flow by its entrypoint: against PREFECT_API_URL, or else a Prefect server of this home's own."""

import base64
import functools
import os
import secrets
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from typing import Any

from filelock import FileLock

from dropgate import paths
from dropgate.errors import DropgateError, InfrastructureError, InputError
from dropgate.runtime import cancellation, direct_http
from dropgate.runtime.damage import set_aside
from dropgate.runtime.host_faults import host_fault
from dropgate.runtime.processes import NO_TELEMETRY, RARE_COLLECTION, Child, child_environment, free_port

START_LIMIT_S = 300
OUTAGE_LIMIT_S = 3600
WORKERS_RUN = "PREFECT__FLOW_RUN_ID"
"""Set in the process of a run that a worker started."""


Meanwhile = Callable[[], Mapping[str, Any]]
"""Is called while an embedded server starts, and gives more parameters for a flow that runs in this process."""


def run_flow(name: str, parameters: Mapping[str, Any] = {}, meanwhile: Meanwhile = dict) -> Any:
    os.environ.update(NO_TELEMETRY)
    if os.environ.get("PREFECT_API_URL"):
        check_server()
        return load_flow(name)(**parameters, **meanwhile())
    os.environ["PREFECT_HOME"] = str(paths.home("prefect"))
    with ExitStack() as stack:
        # One start at a time in a home, since a start migrates the database.
        with FileLock(paths.home("prefect") / "start.lock"):
            _set_aside_if_damaged("SELECT count(*) FROM sqlite_master")
            server = stack.enter_context(_EmbeddedServer())
            parameters = {**parameters, **meanwhile()}
            flow = load_flow(name)  # The imports take as long as the server's start, so they overlap.
            server.wait_until_ready()
        stack.enter_context(server.selected())
        try:
            return flow(**parameters)
        except Exception as error:
            if not isinstance(error, DropgateError) and (fault := host_fault(error)):
                raise fault from error  # Now, while the server's files take the room that they took.
            if not isinstance(error, DropgateError) and _set_aside_if_damaged("PRAGMA quick_check"):
                raise InfrastructureError("Prefect's database was damaged.", "Run the same command again.") from error
            raise


def _set_aside_if_damaged(query: str) -> bool:
    """The embedded server's database, which holds only the history of flow runs."""
    path = paths.home("prefect") / "prefect.db"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as database:
            found = database.execute(query).fetchone()[0]
    except sqlite3.OperationalError:  # It is absent or busy.
        return False
    except sqlite3.DatabaseError as error:
        found = str(error)
    if damaged := isinstance(found, str) and found != "ok":
        set_aside(path, found)
    return damaged


@functools.cache
def load_flow(name: str) -> Any:
    """Never while another flow's file is being loaded: Prefect holds a lock then."""
    from prefect.flows import load_flow_from_entrypoint

    return load_flow_from_entrypoint(f"{paths.bundled('flows', f'{name}.py')}:{name}", use_placeholder_flow=False)


def check_server() -> None:
    if not os.environ.get("PREFECT_API_URL"):
        raise InputError("This needs a Prefect server.", "Set PREFECT_API_URL; see docs/how-to/run-a-fleet.md.")
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise InfrastructureError(
                f"Prefect does not answer at PREFECT_API_URL ({type(problem).__name__}).",
                "Start that server, or unset the variable to run embedded.",
            )


def outwait_outage() -> None:
    """A worker's run that cannot tell Prefect of its end would be started again, so it waits."""
    deadline = time.monotonic() + OUTAGE_LIMIT_S
    while WORKERS_RUN in os.environ and time.monotonic() < deadline:
        with suppress(InfrastructureError):
            return check_server()
        cancellation.check_signal()
        time.sleep(2)
    return None


class _EmbeddedServer(Child):
    """The server that Prefect starts for ephemeral use, but with a password and unable to outlive a kill -9."""

    def __init__(self) -> None:
        port = free_port()
        self._origin = f"http://127.0.0.1:{port}"
        self._auth = f"dropgate:{secrets.token_hex(24)}"
        home = paths.home("prefect")
        # Finding that there is nothing to migrate takes a second, so it is done once for each version of Prefect.
        self._migrated = home / f"migrated-{version('prefect')}"
        current = self._migrated.exists() and (home / "prefect.db").exists()
        if not current:
            self._migrated.unlink(missing_ok=True)
        settings = {
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(not current),
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home / 'prefect.db'}",
            "PREFECT_SERVER_API_AUTH_STRING": self._auth,
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_UI_ENABLED": "false",
            "PREFECT__SERVER_EPHEMERAL": "1",
            "PREFECT__SERVER_FINAL": "1",
        }
        uvicorn = "import gc; gc.disable(); import prefect.server.api.server, uvicorn; gc.freeze(); gc.enable(); "
        uvicorn += f"gc.set_threshold({RARE_COLLECTION}); uvicorn.main()"
        command = [sys.executable, "-P", "-c", uvicorn, "--factory", "prefect.server.api.server:create_app"]
        command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error", "--lifespan", "on"]
        super().__init__(command, env=child_environment(settings), log=home / "server.log")

    def wait_until_ready(self) -> None:
        basic = f"Basic {base64.b64encode(self._auth.encode()).decode()}"
        deadline = time.monotonic() + START_LIMIT_S
        while self.status is None and time.monotonic() < deadline:
            with (
                suppress(*direct_http.NO_ANSWER),
                direct_http.get(self._origin, "/api/health", authorization=basic) as reply,
            ):
                if reply.status == 200:
                    self._migrated.touch()
                    return
            time.sleep(0.05)
        said = self.output().strip()[-400:]
        raise host_fault() or InfrastructureError(f"The embedded Prefect server did not start: {said}")

    @contextmanager
    def selected(self) -> Iterator[None]:
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = ",".join(filter(None, (os.environ.get(name), "127.0.0.1")))
        with temporary_settings({PREFECT_API_URL: f"{self._origin}/api", PREFECT_API_AUTH_STRING: self._auth}):
            try:
                yield
            finally:  # Task states and logs travel in the background, and must arrive before the server goes.
                EventsWorker.drain_all(timeout=10)
                APILogWorker.drain_all(timeout=10)
