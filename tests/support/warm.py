"""Runs each command in a fork of one process that has done the imports, and that has one Prefect server for them all.

A command still has a process, variables, streams and an exit code of its own, and takes the server for its home's
embedded one. So it behaves as it does with no PREFECT_API_URL, but leaves no prefect.db in its home.
"""

import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

READ_AT_START = ("PYTHON", "LD_")
"""Variables that a fork would get too late."""
LATE_IMPORTS = [
    "dropgate.cli",
    "dropgate.status.activity",
    "datasets",
    "lm_eval.evaluator",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
]


class Warm:
    """The tests' side. The process starts with the first command, and ends when this one does, however that ends."""

    def __init__(self, folder, empty_database):
        self._folder, self._empty_database, self._env = folder, empty_database, dict(os.environ)
        self._process, self._starting = None, threading.Lock()

    def can_take(self, env):
        return all(env.get(name) == self._env.get(name) for name in env | self._env if name.startswith(READ_AT_START))

    def run(self, script, arguments, env, cwd, timeout_s):
        with self._starting:
            self._process = self._process or self._start()
        with tempfile.TemporaryDirectory(dir=self._folder) as streams, socket.socket(socket.AF_UNIX) as line:
            out, err = Path(streams, "out"), Path(streams, "err")
            order = {"argv": [script, *arguments], "env": env, "cwd": cwd or Path.cwd(), "streams": [out, err]}
            line.settimeout(timeout_s)
            line.connect(self._address)
            line.sendall(json.dumps(order, default=str).encode() + b"\n")
            code = int(line.recv(16))
            return subprocess.CompletedProcess(order["argv"], code, out.read_text(), err.read_text())

    def close(self):
        if self._process:
            self._process.communicate()
            shutil.rmtree(Path(self._address).parent)

    def _start(self):
        self._address = f"{tempfile.mkdtemp()}/socket"  # pytest's folders have names too long for a socket.
        with (log := self._folder / "log").open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, self._address, self._empty_database],
                env=self._env | {"DROPGATE_HOME": str(self._folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        process.wait()  # It goes on in a fork.
        assert process.stdout.readline() == b"ready\n", log.read_text()
        return process


def copying_empty_database(empty):
    """In place of `relocate`, which is called just before a home's mlflow.db is opened. Its tables take seconds to
    create, so a new one is a copy of `empty`."""
    import mlflow
    from filelock import FileLock

    from dropgate.registry.relocation import relocate

    def prepare(database):
        if not database.exists():
            with FileLock(f"{empty}.lock"):
                if not empty.exists():
                    uri = f"sqlite:///{(made := empty.with_suffix(f'.{os.getpid()}'))}"
                    mlflow.MlflowClient(uri, uri).search_registered_models()
                    shutil.copyfile(made, empty)
            shutil.copyfile(empty, database)
        relocate(database)

    return prepare


def warm_up(empty_database):
    from dropgate import paths
    from dropgate.orchestration import orchestrator

    server = orchestrator._EmbeddedServer()

    class Borrowed(type(server)):
        def __init__(self):
            self._origin, self._auth = server._origin, server._auth

        def wait_until_ready(self):
            pass

        def stop(self):
            pass

    orchestrator._EmbeddedServer = Borrowed
    os.environ["PREFECT_HOME"] = str(paths.home("prefect"))
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    for flow in paths.bundled("flows").glob("[a-z]*.py"):
        orchestrator.load_flow(flow.stem)

    from dropgate.evaluation.dataset.harness import import_harness
    from dropgate.registry import connection

    import_harness()
    connection.relocate = copying_empty_database(empty_database)
    server.wait_until_ready()
    assert threading.active_count() == 1, "a fork would lose the other threads"
    return server


def next_order(listener):
    """Returns only in a fork. Its parent waits to tell the exit code, and kills it if nobody listens any more."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
            os._exit(0)
        line = listener.accept()[0]
        if os.fork() == 0:
            break
        line.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.close()
    with line, line.makefile() as sent:
        order = json.loads(sent.readline())
        if (command := os.fork()) == 0:
            return order
        try:
            while not (ended := os.waitpid(command, os.WNOHANG))[0]:
                if select.select([line], [], [], 0.02)[0]:
                    os.kill(command, signal.SIGKILL)
            line.sendall(str(os.waitstatus_to_exitcode(ended[1])).encode())
        finally:
            os._exit(0)


def become(argv, env, cwd, streams):
    """What the libraries took from the variables when they were imported is taken again."""
    import huggingface_hub.constants
    import prefect.context

    for descriptor, path in enumerate((os.devnull, *streams)):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), descriptor)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, tempfile.tempdir = argv, None
    time.tzset()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    importlib.reload(huggingface_hub.constants)
    if "PREFECT_API_URL" in env:
        prefect.context.refresh_global_settings_context()
    runpy.run_path(argv[0], run_name="__main__")


def main(address, empty_database):
    if os.fork():  # Some tests count their descendants, and this is not to be among them.
        os._exit(0)
    gc.disable()
    server = warm_up(Path(empty_database))
    gc.freeze()
    gc.enable()
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    order = next_order(listener)
    server._process.stdin.close()  # The server lives for as long as anyone holds this.
    become(**order)


if __name__ == "__main__":
    main(*sys.argv[1:])
