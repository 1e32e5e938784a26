"""Where things live."""

import os
import tempfile
from pathlib import Path

import platformdirs

from dropgate.errors import InputError


def home(*parts: str) -> Path:
    """A folder for what must not be lost."""
    return _folder("DROPGATE_HOME", platformdirs.user_data_path("dropgate"), parts)


def cache(*parts: str) -> Path:
    """A folder for what can be built again."""
    return _folder("DROPGATE_CACHE", platformdirs.user_cache_path("dropgate"), parts)


def bundled(*parts: str) -> Path:
    """A path under `flows/`, `evals/`, `quant/` or `configs/`, in a checkout or an installed wheel."""
    package = Path(__file__).resolve().parent
    root = package / "bundled" if (package / "bundled").is_dir() else package.parents[1]
    return root.joinpath(*parts)


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old content or the new, whenever the writer is killed."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".tmp-")
    temporary = Path(name)
    try:
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.chmod(0o644)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _folder(variable: str, default: Path, parts: tuple[str, ...]) -> Path:
    folder = Path(os.environ.get(variable) or default).expanduser().absolute().joinpath(*parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise InputError(f"Cannot use {folder}: {error.strerror}.", f"Set {variable} to a writable folder.") from None
    return folder
