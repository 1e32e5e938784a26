"""What vLLM compiles kernels with. Without nvcc it turns FlashInfer and DeepGEMM off, or fails at their first use."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from dropgate import paths
from dropgate.engine.install.environment import Engine, installed_packages, pinned_version
from dropgate.findings import Finding, block, note
from dropgate.hardware.machine import Machine
from dropgate.runtime.processes import child_environment
from dropgate.runtime.values import fingerprint

KERNEL = "#include <cuda_runtime.h>\n__global__ void twice(float* x) { *x *= 2; }\n"


def compiler_settings(engine: Engine) -> dict[str, str]:
    """Variables for an engine's process. The host's own come before them."""
    settings = {"FLASHINFER_WORKSPACE_BASE": str(paths.cache("flashinfer"))}
    if libraries := os.environ.get("LD_LIBRARY_PATH"):  # The linker must find the driver wherever the loader does.
        settings["LIBRARY_PATH"] = libraries
    if not os.environ.get("CUDA_PATH") and (home := _cuda_home(engine)):
        settings["CUDA_HOME"] = str(home)
    return settings


def _cuda_home(engine: Engine) -> Path | None:
    """The engine's wheels hold a toolkit that matches its torch, but not laid out as the compilers look for one."""
    packages = installed_packages(engine)
    if (nvcc := packages and next(packages.glob("nvidia/*/bin/nvcc"), None)) is None:
        return None
    wheels = nvcc.parents[1]
    home = paths.cache("toolkits") / fingerprint(wheels)[:12]
    with FileLock(f"{home}.lock"):
        if not (driver := home / "lib64/stubs/libcuda.so").exists():
            shutil.rmtree(home, ignore_errors=True)
            driver.parent.mkdir(parents=True)
            links = {home / part.name: part for part in wheels.iterdir()}
            for library in (wheels / "lib").iterdir():
                links |= {
                    home / "lib64" / name: library for name in (library.name, re.sub(r"(\.\d+)+$", "", library.name))
                }
            for link, target in links.items():
                link.symlink_to(target)
            driver.write_text("INPUT(-l:libcuda.so.1)\n")  # A linker script: containers have no libcuda.so.
    return home


def check_toolchain(engine: Engine, machine: Machine) -> Iterator[Finding]:
    """For a host with a GPU. Where the engine is installed, a kernel is really compiled and linked."""
    wanted = pinned_version(engine, "cuda-toolkit")
    if wanted and machine.cuda and int(machine.cuda.split(".")[0]) < int(wanted.split(".")[0]):
        message = (
            f"{engine} is built for CUDA {wanted.split('.')[0]}, and driver {machine.driver} goes up to {machine.cuda}."
        )
        yield block("driver-too-old", message, "Upgrade the driver, or give the slot an engine that is built for it.")
    compilers = (os.environ.get("CC", "gcc"), os.environ.get("CXX", "c++"))
    missing = [name for name in compilers if not shutil.which(name)]
    missing += [] if Path(sysconfig.get_path("include"), "Python.h").exists() else ["Python.h"]
    if missing:
        message = f"vLLM compiles kernels when it starts, and this host lacks {' and '.join(missing)}."
        yield block("no-compiler", message, "On Debian or Ubuntu: apt-get install g++ python3-dev")
    elif installed_packages(engine) is None:
        yield note(
            "compiler-untried",
            f"{engine} is not installed yet, so its nvcc was not tried.",
            "Run `dropgate doctor --boot`.",
        )
    elif said := _compile(engine, machine):
        fix = "Set CUDA_HOME to a CUDA toolkit, 12.9 or later, that takes this host's g++."
        yield block("no-compiler", f"{engine} cannot compile a kernel for {machine.gpu}: {said}", fix)


def _compile(engine: Engine, machine: Machine) -> str:
    env = compiler_settings(engine) | child_environment()
    home = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    nvcc = Path(home, "bin/nvcc") if home else Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    if not nvcc.exists():
        return f"there is no {nvcc}."
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.cu").write_text(KERNEL)
        target = f"-arch=sm_{round(10 * machine.spec.compute_capability)}"
        command = [
            str(nvcc),
            target,
            "-shared",
            "-Xcompiler=-fPIC",
            "-cudart=shared",
            f"-L{nvcc.parents[1]}/lib64",
            "kernel.cu",
        ]
        result = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    return (
        " ".join(f"{result.stdout} {result.stderr} (status {result.returncode})".split())[-400:]
        if result.returncode
        else ""
    )
