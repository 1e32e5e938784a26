"""Runs strangers' templates and tokenizers in a process of their own, with no credentials and under limits."""

import signal
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from dropgate import paths
from dropgate.errors import InfrastructureError
from dropgate.runtime.damage import read_stored
from dropgate.runtime.processes import Child, child_environment
from dropgate.runtime.values import fingerprint
from dropgate.template.rendering import Order, Rendering

WALL_LIMIT_S = 600
QUIET = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}
QUIET |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def render(order: Order, files_digest: str = "") -> Rendering:
    """`files_digest` stands for the folder's content; with it, the answer is remembered."""
    memo = _memo(order, files_digest)
    if files_digest and (remembered := read_stored(memo, Rendering)):
        return remembered
    rendering = _render_apart(order)
    if files_digest and not (rendering.reads_clock or rendering.tokenizer_error or rendering.runaway):
        paths.write_atomically(memo, rendering.model_dump_json())
    return rendering


def forget(order: Order, files_digest: str) -> None:
    _memo(order, files_digest).unlink(missing_ok=True)


def _memo(order: Order, files_digest: str) -> Path:
    code = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = fingerprint(order.model_dump(exclude={"folder"}), files_digest, version("transformers"), code)
    return paths.cache("renderings") / f"{key}.json"


def _render_apart(order: Order) -> Rendering:
    with tempfile.TemporaryDirectory(prefix="dropgate-") as scratch:
        asked, answer = Path(scratch, "order.json"), Path(scratch, "rendering.json")
        asked.write_text(order.model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "dropgate.template.worker", str(asked), str(answer)]
        # PYTHONPATH, so that the worker is this very dropgate, however it was installed.
        env = child_environment(QUIET | {"PYTHONPATH": str(Path(__file__).parents[2])})
        with Child(command, env=env, log=Path(scratch, "log")) as worker:
            try:
                status = worker.wait(WALL_LIMIT_S)
            except subprocess.TimeoutExpired:
                raise InfrastructureError("The template sandbox got no CPU time.", "Check this host's load.") from None
        if status == 128 + signal.SIGXCPU:
            return Rendering(runaway="it did not finish within its CPU time")
        if status != 0:
            raise InfrastructureError(f"The template sandbox failed (status {status}): {worker.output()[-500:]}")
        return Rendering.model_validate_json(answer.read_bytes())
