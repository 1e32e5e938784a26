"""Side environments: locked by hash, and built with uv on first use."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from dropgate import paths
from dropgate.credentials import bare_address
from dropgate.errors import InfrastructureError, InputError, TransientError
from dropgate.runtime import progress
from dropgate.runtime.processes import Child, child_environment
from dropgate.runtime.values import fingerprint

INSTALLING = "UV_* NETRC SSL_CLIENT_CERT *_PROXY *_proxy"
"""An index or a proxy may need a password."""
_addresses: dict[str, str] = {}


def remember_address(address: str) -> str:
    """Gives the address as it may be stored. Only uv is told its password or its signed query."""
    if (bare := bare_address(address)) != address:
        _addresses[_variable_for(bare)] = address
    return bare


def requirement_at(bare: str) -> str:
    """uv reads the variable, and writes the pins with its name."""
    name, variable = Path(bare).name.partition("-")[0], _variable_for(bare)
    return f"{name} @ ${{{variable}}}" if variable in _addresses else bare


def _variable_for(bare: str) -> str:
    return f"DROPGATE_WHEEL_{fingerprint(bare)[:12].upper()}"


def built(name: str, pins: Path) -> Path | None:
    """The environment's folder, if it is there and whole."""
    folder = _folder(name, pins)
    return folder if (folder / "ready").exists() and (folder / "bin" / "python").exists() else None


def ensure(name: str, pins: Path, notice: str = "") -> Path:
    """The environment's Python."""
    folder = _folder(name, pins)
    python = folder / "bin" / "python"
    with FileLock(f"{folder}.lock"):
        if not built(name, pins):
            progress.say(f"Installing {name} into {folder}. This happens once, and takes several GB. {notice}".strip())
            shutil.rmtree(folder, ignore_errors=True)
            run_uv("venv", "--python", sys.executable, str(folder))
            install = ("pip", "install", "--no-deps", "--require-hashes", "--compile-bytecode")
            run_uv(*install, "--python", str(python), "-r", str(pins))
            (folder / "ready").touch()
    return python


def compile_pins(requirements: Sequence[str], overrides: Sequence[str] = ()) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        wanted, forced, result = (Path(scratch, name) for name in ("wanted.in", "forced.in", "pins.txt"))
        wanted.write_text("\n".join(requirements))
        forced.write_text("\n".join(overrides))
        options = ["--generate-hashes", "--no-header", "--no-annotate", "--python", sys.executable]
        run_uv("pip", "compile", str(wanted), "--override", str(forced), "-o", str(result), *options)
        return result.read_text()


def run_uv(*arguments: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "uv", "--quiet", *arguments]
        with Child(
            command, env=child_environment(_addresses, trusted_with=INSTALLING), log=Path(scratch, "uv.log")
        ) as uv:
            if uv.wait() == 0:
                return
        said = " ".join(uv.output().split())[-600:]
    if "No solution found" in said:
        raise InputError(f"That version cannot be installed here: {said}", "Name another one.")
    if "No space left" in said:
        raise InfrastructureError(f"The disk is full: {said}", "Free 10 GB, or move DROPGATE_CACHE.")
    raise TransientError(f"Installing an environment failed: {said}", "Check that the package index can be reached.")


def _folder(name: str, pins: Path) -> Path:
    return paths.cache("engines").resolve() / f"{name}-{fingerprint(pins.read_text(), sys.version_info[:2])[:12]}"
