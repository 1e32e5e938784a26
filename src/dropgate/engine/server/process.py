"""One vLLM server process."""

import json
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from dropgate import paths
from dropgate.checkpoint.companions import Companions, at_folders
from dropgate.checkpoint.config import ModelConfig
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.flags import Flags
from dropgate.config.schemes import NVFP4
from dropgate.engine.candidate import Candidate
from dropgate.engine.client.api import SERVED_NAME, Endpoint, has_crashed, is_healthy
from dropgate.engine.diagnosis.log import BootFigures, boot_figures
from dropgate.engine.diagnosis.root_cause import RootCause, root_cause
from dropgate.engine.install.environment import server_command
from dropgate.engine.server.standby import Standby
from dropgate.fit.plan import Plan
from dropgate.hardware.machine import Machine
from dropgate.runtime.processes import free_port
from dropgate.runtime.values import MIB, fingerprint

SILENCE_LIMIT_S = 1800.0
"""A boot may take long, compiling kernels for one, but not this long without a line in its log."""


@dataclass(frozen=True)
class Launch:
    """All that it takes to boot a candidate on a machine."""

    candidate: Candidate
    checkpoint: Checkpoint
    machine: Machine
    placement: Flags
    plan: Plan | None
    served_name: str = SERVED_NAME
    companions: Companions = field(default_factory=dict)
    dry_loaded: bool = False
    """A dry boot on this GPU has built it, and found a place for every tensor."""

    @property
    def is_nvfp4(self) -> bool:
        return NVFP4.name in (self.plan.precision if self.plan else json.dumps(self.checkpoint.config).lower())


def arguments(launch: Launch, port: int, template_file: Path) -> list[str]:
    own = Flags.of(
        host="127.0.0.1",
        port=port,
        served_model_name=launch.served_name,
        trust_remote_code=launch.candidate.trust_remote_code,
    )
    folders = {each.name: view_of(launch.companions[each.name], each.digest) for each in launch.candidate.companions}
    return at_folders(launch.placement | launch.candidate.flags | own, folders).argv(template_file)


def view_of(checkpoint: Checkpoint, digest: str) -> Path:
    """The same path for the same bytes: vLLM keys its compile cache on the model's path."""
    return checkpoint.linked_into(paths.cache("models") / fingerprint(digest, checkpoint.files)[:32])


class Server:
    def __init__(self, launch: Launch, log: Path, standby: Standby | None = None) -> None:
        self._log, self._well_at = log, 0
        model = view_of(launch.checkpoint, launch.candidate.checkpoint_digest)
        command = server_command(launch.candidate.engine, model)
        self._standby = standby = standby or Standby(launch.candidate.engine, launch.machine, log.parent)
        template_file = standby.folder / "chat_template.jinja"
        template_file.write_text(launch.candidate.flags.text("--chat-template") or "", encoding="utf-8")
        port = free_port()
        self.endpoint = Endpoint(f"http://127.0.0.1:{port}", standby.key, launch.served_name)
        compressed = ModelConfig(launch.checkpoint.config).quantization.get("quant_method") == "compressed-tensors"
        if launch.machine.spec.is_cpu and (launch.is_nvfp4 or compressed):
            install_cpu_kernel(standby.plugins)
        self._child = standby.start([*command, *arguments(launch, port, template_file)], log)

    def wait_until_ready(self) -> BootFigures | RootCause:
        while self._child.status is None:
            if is_healthy(self.endpoint):
                return boot_figures(self._child.output())
            if time.time() - self._log.stat().st_mtime > SILENCE_LIMIT_S:
                return RootCause(fault="unknown", text=f"its log was silent for {SILENCE_LIMIT_S:.0f} s")
            time.sleep(0.1)
        return self.cause_of_crash()

    @property
    def running(self) -> bool:
        return self._child.status is None

    @property
    def alive(self) -> bool:
        return self.running and is_healthy(self.endpoint) is not False

    @property
    def crashed(self) -> bool:
        return not self.running or has_crashed(self.endpoint)

    @property
    def resident_bytes(self) -> int:
        return self._child.resident_bytes

    def cause_of_crash(self) -> RootCause:
        recent = min(self._log.stat().st_size - self._well_at, 4 * MIB)
        return root_cause(self._child.output(last_bytes=max(recent, 1)), self._child.status)

    def note_well(self) -> None:
        """Nothing that it has logged so far is why it dies later."""
        if self.alive:
            self._well_at = self._log.stat().st_size

    def stop(self) -> None:
        self._standby.stop()


def install_cpu_kernel(folder: Path) -> Path:
    """Makes `folder`, on the import path, a package that vLLM finds as a plugin. The engine itself is not changed."""
    name = "dropgate_nvfp4_cpu"
    record = folder / f"{name}-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{name} = {name}:register\n")
    shutil.copy(paths.bundled("quant", f"{name}.py"), folder)
    return folder
