"""Child processes that cannot outlive this one."""

import gc
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from dropgate.credentials import holds_secret

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "VLLM_NO_USAGE_STATS": "1",
}
RARE_COLLECTION = 200_000
"""A garbage collection threshold for processes that spend their start-up importing."""
API_KEY = "DROPGATE_API_KEY"
PASS_ENV = "DROPGATE_PASS_ENV"
"""Names or patterns, parted by commas, of more variables that child processes get."""
SYSTEM = """
    PATH HOME USER LOGNAME LANG LANGUAGE LC_* TZ TMPDIR TEMP TMP XDG_* LD_* MALLOC_* GLIBC_TUNABLES DROPGATE_UNTIL
    PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONPYCACHEPREFIX PYTHONNOUSERSITE PYTHONUTF8 PYTHONIOENCODING
    SSL_CERT_* *_CA_BUNDLE *_PROXY *_proxy
"""
COMPUTING = """
    CUDA* CUBLAS* CUDNN_* NVIDIA_* NVCC_* NVSHMEM_* NCCL_* GLOO_* UCX_* FI_* RAY_* VLLM_* FLASHINFER_* DG_* TRITON_*
    TORCH* PYTORCH_* OMP_* GOMP_* KMP_* MKL_* OPENBLAS_* ONEDNN_* DNNL_* ATEN_* RAYON_* SAFETENSORS_* TOKENIZERS_*
    TRANSFORMERS_* TIKTOKEN_* OUTLINES_* HF_HOME HF_*_CACHE HF_HUB_OFFLINE
    CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH C*_INCLUDE_PATH LIBRARY_PATH CONDA_PREFIX MAX_JOBS
"""
NAMED_AS_SECRET = re.compile(r"(^|_)((KEY|APIKEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|WEBHOOK)($|_)|TOKEN$)")


def collect_rarely() -> None:
    """Prefect, MLflow and a suite's items are millions of objects that live to the end. To go through them again for
    each older generation costs seconds, and a larger share of the time the more there are."""
    gc.set_threshold(RARE_COLLECTION, 100)


@contextmanager
def importing() -> Iterator[None]:
    """What exists at its end is never searched for garbage, so it is for a process's start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def child_environment(extra: Mapping[str, str] | None = None, *, trusted_with: str = "") -> dict[str, str]:
    """A child may run a stranger's code, so it gets only variables that it is known to need, and no secret among those.
    `trusted_with` has patterns of more, which are passed whatever they hold."""

    def among(name: str, patterns: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns.replace(",", " ").split())

    kept = {
        name: value
        for name, value in os.environ.items()
        if among(name, f"{trusted_with} {os.environ.get(PASS_ENV, '')}")
        or (among(name, SYSTEM + COMPUTING) and not (NAMED_AS_SECRET.search(name) or holds_secret(value)))
    }
    return kept | NO_TELEMETRY | dict(extra or {})


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Child:
    """A command under `guard.py`, with its output appended to a log."""

    def __init__(self, command: Sequence[str | Path], *, env: Mapping[str, str], log: Path) -> None:
        guard = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
        with log.open("ab") as output:
            self._log, self._log_start = log, output.tell()
            self._process = subprocess.Popen(
                [*guard, *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        """None while it runs; 128 + N after signal N."""
        return self._process.poll()

    def output(self, last_bytes: int | None = None) -> str:
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - last_bytes if last_bytes else 0))
            return file.read().decode("utf-8", "replace")

    def move_log(self, log: Path) -> None:
        """For a command that will write there from now on. What it has said so far goes first."""
        said = self.output()
        with log.open("ab") as output:
            self._log, self._log_start = log, output.tell()
            output.write(said.encode())

    @property
    def resident_bytes(self) -> int:
        import psutil

        total = 0
        with suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                total += process.memory_info().rss
        return total

    def wait(self, timeout_s: float | None = None) -> int:
        return self._process.wait(timeout_s)

    def stop(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
