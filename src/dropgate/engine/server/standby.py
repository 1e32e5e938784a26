"""An engine before it has a model: its environment, and a process that imports vLLM while the GPU is not yet ours."""

import json
import os
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from dropgate import paths
from dropgate.engine.install.environment import Engine, ensure_environment, server_module
from dropgate.engine.install.toolchain import compiler_settings
from dropgate.engine.server import launcher
from dropgate.engine.server.lease import check_window
from dropgate.hardware.machine import Machine
from dropgate.runtime import guard
from dropgate.runtime.processes import Child, child_environment

IMPORT_LIMIT_S = 600


def environment_on(machine: Machine, engine: Engine, key: str) -> dict[str, str]:
    settings = {"VLLM_API_KEY": key, "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "NO_COLOR": "1"}
    settings |= {"PYTHONUNBUFFERED": "1", "VLLM_LOGGING_LEVEL": "INFO"}
    # HAProxy uses its connections again, and drops idle ones long before this. At vLLM's 5 s the two would race.
    settings["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = "3600"
    defaults = {"VLLM_CACHE_ROOT": str(paths.cache("vllm"))}
    if machine.spec.is_cpu:
        settings["GLOO_SOCKET_IFNAME"] = "lo"
        # By default vLLM keeps a core idle for the front end, and starts one more process.
        defaults |= {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    else:
        # NVML numbers GPUs in PCI order and CUDA by speed; the GPUs that were measured must be the ones used.
        settings |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": machine.visible}
        defaults |= compiler_settings(engine)
    inherited = {name: value for name, value in child_environment().items() if name != "VLLM_CPU_KVCACHE_SPACE"}
    return defaults | inherited | settings


class Standby:
    """For one server. Unless it was begun, and all went well with that, the server starts by its own command."""

    def __init__(self, engine: Engine, machine: Machine, parent: Path) -> None:
        self.engine, self.machine = engine, machine
        self.key = secrets.token_hex(24)
        self.folder = Path(tempfile.mkdtemp(prefix=".engine-", dir=parent))
        self.plugins = self.folder / "plugins"
        """On the import path of an engine for the CPU."""
        self.import_s = 0.0
        self._child: Child | None = None
        self._begun_with: dict[str, str] = {}
        self._begun_s = 0.0

    def begin(self, closes_s: float | None) -> None:
        """`closes_s` ends the host's window. A site's own executable may be any program, so it is left alone."""
        if self._child or self.engine.package == "executable":
            return
        python = ensure_environment(self.engine)
        self._begun_with = self._environment(python) | ({guard.UNTIL: str(closes_s)} if closes_s else {})
        command = [str(python), "-P", launcher.__file__, str(self.folder), server_module(self.engine)]
        self._child = Child(command, env=self._begun_with, log=self.folder / "imports.log")
        self._begun_s = time.time()

    def wait(self) -> bool:
        """Until vLLM is imported. False if it will not be."""
        ready = self.folder / launcher.READY
        while self._child and self._child.status is None:
            if ready.exists():
                self.import_s = ready.stat().st_mtime - self._begun_s
                return True
            if time.time() > self._begun_s + IMPORT_LIMIT_S:
                break
            time.sleep(0.05)
        return False

    def start(self, command: list[str], log: Path) -> Child:
        env = self._environment(Path(command[0]))
        if self._child and env == self._begun_with and self.wait():
            self._child.move_log(log)
            paths.write_atomically(self.folder / launcher.ORDER, json.dumps({"command": command, "log": str(log)}))
        else:
            if self._child:
                self._child.stop()
            self._child = Child(command, env=env, log=log)
        return self._child

    def stop(self) -> None:
        if self._child:
            self._child.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _environment(self, program: Path) -> dict[str, str]:
        env = environment_on(self.machine, self.engine, self.key)
        env["PATH"] = os.pathsep.join([str(program.parent), env.get("PATH", "")])  # vLLM runs ninja, which lies there.
        return env | ({"PYTHONPATH": str(self.plugins)} if self.machine.spec.is_cpu else {})


class NextStandby:
    """Keeps at most one standby, for the next boot."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._standby: Standby | None = None

    def prepare(self, engine: Engine, machine: Machine) -> Standby:
        if self._standby and (self._standby.engine, self._standby.machine) != (engine, machine):
            self.dismiss()
        closes_s = check_window(machine)
        self._standby = self._standby or Standby(engine, machine, self._folder)
        self._standby.begin(closes_s)
        return self._standby

    def hand_over(self) -> None:
        """A server has taken it, and will stop it."""
        self._standby = None

    def dismiss(self) -> None:
        if self._standby:
            self._standby.stop()
        self._standby = None
