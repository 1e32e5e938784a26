"""A real Prefect server, a real MLflow server and real workers, on loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import mlflow

from dropgate.runtime.processes import Child, free_port
from tests.support.command import DROPGATE, run_json, wait_for
from tests.support.hub import Hub
from tests.support.scripted import scripted_slot


def fetched(url, body=None, key=None):
    """None while it does not answer."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    with suppress(OSError), urllib.request.urlopen(request, timeout=30) as response:
        text = response.read().decode()
        return json.loads(text) if text.startswith(("{", "[")) else True
    return None


@contextmanager
def webhook():
    """Its address, and the path and body of each message that it gets."""
    told = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            told.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(204), self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", told
        server.shutdown()


@contextmanager
def postgres():
    """Its address, with the databases prefect and mlflow. None, for SQLite, where Debian's postgresql is absent."""
    programs = next(Path("/usr/lib/postgresql").glob("*/bin"), None)
    if programs is None:
        yield None
        return
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def call(program, *arguments):
            subprocess.run([programs / program, *arguments], user=user, cwd=folder, check=True, capture_output=True)

        call("initdb", "-D", "data", "-U", "dropgate", "-A", "trust", "-E", "UTF8")
        call("pg_ctl", "-D", "data", "-l", "log", "-o", f"-p {port} -k {folder} -h 127.0.0.1", "start")
        try:
            for name in ("prefect", "mlflow"):
                call("createdb", "-h", "127.0.0.1", "-p", str(port), "-U", "dropgate", name)
            yield f"dropgate@127.0.0.1:{port}"
        finally:
            call("pg_ctl", "-D", "data", "-m", "immediate", "stop")


class Fleet(ExitStack):
    def __init__(self, folder, database=None):
        super().__init__()
        self.folder, self.database, self.running = folder, database, {}
        self.ports = {"prefect": free_port(), "mlflow": free_port()}
        self.prefect = f"http://127.0.0.1:{self.ports['prefect']}/api"
        self.mlflow = f"http://127.0.0.1:{self.ports['mlflow']}"

    def start(self):
        self.hub = self.enter_context(Hub())
        self.callback(self.hub.shutdown)
        self.start_prefect(wait=False)
        self.start_mlflow()
        wait_for(lambda: fetched(f"{self.prefect}/health"), 300)

    def start_prefect(self, wait=True):
        stores = {"PREFECT_HOME": self.folder / "prefect", "PREFECT_UI_ENABLED": "false"}
        if self.database:
            stores["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"postgresql+asyncpg://{self.database}/prefect"
        serve = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port"]
        self._spawn("prefect", [*serve, self.ports["prefect"]], stores)
        wait_for(lambda: not wait or fetched(f"{self.prefect}/health"), 300)

    def start_mlflow(self):
        store = (
            f"postgresql+psycopg2://{self.database}/mlflow" if self.database else f"sqlite:///{self.folder}/mlflow.db"
        )
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", self.ports["mlflow"]]
        command += [
            "--workers",
            "1",
            "--backend-store-uri",
            store,
            "--artifacts-destination",
            self.folder / "artifacts",
        ]
        self._spawn("mlflow", command, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
        wait_for(lambda: fetched(f"{self.mlflow}/health"), 300)

    def write_site(self, slot=None, hosts=None, **rest):
        hosts = {"one": {}, "two": {}, "prod": {"role": "production"}, "lent": {"role": "sandbox"}} | (hosts or {})
        site = {"hosts": hosts, "slots": {"chat": scripted_slot(self.folder, **slot or {})}, **rest}
        (self.folder / "site.yaml").write_text(json.dumps(site))

    def on(self, host):
        """Each host has a home and a hub cache of its own."""
        return {
            "DROPGATE_HOST": host,
            "DROPGATE_HOME": self.folder / host,
            "DROPGATE_SITE": self.folder / "site.yaml",
            "PREFECT_HOME": self.folder / host / "prefect",
            "PREFECT_API_URL": self.prefect,
            "PREFECT_WORKER_QUERY_SECONDS": 2,
            "MLFLOW_TRACKING_URI": self.mlflow,
            "HF_ENDPOINT": self.hub.url,
            "HF_HUB_CACHE": self.folder / host / "hub",
        }

    def command(self, *arguments, code=0, host="one"):
        return run_json(*arguments, code=code, env=self.on(host))

    def keep_running(self, host, *arguments, **env):
        return self._spawn(f"{host}-{arguments[0]}", [DROPGATE, *arguments], self.on(host) | env)

    def flow_runs(self, flow):
        query = {"flows": {"name": {"any_": [flow]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return fetched(f"{self.prefect}/flow_runs/filter", query) or []

    @property
    def client(self):
        return mlflow.MlflowClient(self.mlflow, self.mlflow)

    def incumbent(self):
        with suppress(mlflow.MlflowException):
            return self.client.get_model_version_by_alias("chat", "production")
        return None

    def _spawn(self, name, command, env):
        env = os.environ | {variable: str(value) for variable, value in env.items()}
        self.running[name] = self.enter_context(Child(command, env=env, log=self.folder / f"{name}.log"))
        return self.running[name]
