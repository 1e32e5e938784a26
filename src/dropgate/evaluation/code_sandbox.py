"""Runs a program that a model wrote: under bubblewrap, with no network, no home and nothing writable but /tmp."""

import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from dropgate.errors import InfrastructureError
from dropgate.runtime.values import GIB, MIB

CPU_LIMIT_S = 10
WALL_LIMIT_S = 60
MEMORY_BYTES = 2 * GIB
SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix)
# The mark is written only after the program's last line, so one that exits early has not passed.
LAUNCHER = f"""
import os, resource, sys
mark, program = input(), sys.stdin.read()
report = os.dup(1)
os.write(report, b"started ")
for descriptor in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
for kind, limit in dict(CPU={CPU_LIMIT_S}, AS={MEMORY_BYTES}, NPROC=64).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
exec(program, {{"__name__": "solution"}})
os.write(report, mark.encode())
"""


def runs_to_its_end(program: str) -> bool:
    """Raises when the sandbox itself does not work: that must not look like a wrong answer."""
    if (bubblewrap := shutil.which("bwrap")) is None:
        raise InfrastructureError("Generated code runs only under bubblewrap, which is not installed.", "Install it.")
    command = [bubblewrap, "--unshare-all", "--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"]
    command += ["--dev", "/dev", "--size", str(64 * MIB), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    command += [word for folder in SYSTEM_FOLDERS for word in ("--ro-bind-try", folder, folder)]
    command += ["--remount-ro", "/", str(Path(sys.executable).resolve()), "-I", "-c", LAUNCHER]
    mark = secrets.token_hex(16)
    try:
        given = f"{mark}\n{program}".encode(errors="replace")
        result = subprocess.run(command, input=given, capture_output=True, timeout=WALL_LIMIT_S)
    except subprocess.TimeoutExpired:
        return False
    if not result.stdout.startswith(b"started "):
        said = result.stderr.decode(errors="replace").strip()[-300:]
        raise InfrastructureError(f"The code sandbox does not start: {said}", "Allow unprivileged user namespaces.")
    return result.stdout.endswith(mark.encode())
