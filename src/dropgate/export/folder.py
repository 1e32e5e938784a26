"""A run's converted checkpoint as a folder that can be uploaded to the hub."""

import re
import shutil
import tempfile
from pathlib import Path

from dropgate.checkpoint import hub
from dropgate.checkpoint.metadata import Checkpoint, front_matter, resolve
from dropgate.checkpoint.source import parse_model_ref
from dropgate.engine.candidate import Candidate
from dropgate.errors import DropgateError, InfrastructureError, InputError
from dropgate.export.model_card import model_card
from dropgate.outcome.run import Outcome
from dropgate.registry.promotion import weights
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.values import GIB

TERMS = re.compile(r"(licen[cs]e|notice|use_policy)[\w.-]*", re.IGNORECASE)
"""Files that a licence may require to go with every copy."""


def export_run(registry: Registry, run: str, folder: Path, repo: str | None = None) -> Outcome:
    """The folder appears whole, or not at all."""
    outcome, folder = registry.runs.outcome(run := registry.listing.find(run)), folder.resolve()
    if not (candidate := outcome.candidate) or not candidate.conversion:
        raise InputError(f"Run {run} converted nothing.", "Export a run of `triage --quantize` or of a sweep.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is there already, and is not an empty folder.", "Name a new one.")
    if repo and not re.fullmatch(r"[\w.-]+/[\w.-]+", repo):
        raise InputError(f"--repo {repo} is not of the form org/name.")
    checkpoint, source_files = _weights(registry, outcome, candidate), _source_files(candidate)
    readme = source_files.pop("README.md", None)
    files = {name: checkpoint.folder / name for name in checkpoint.files} | source_files
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
            _copy(files, made := Path(scratch, "made"))
            card = model_card(outcome, checkpoint, front_matter(readme) if readme else {}, repo, sorted(source_files))
            (made / "README.md").write_text(card, encoding="utf-8")
            made.rename(folder)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from None
    return outcome


def _weights(registry: Registry, outcome: Outcome, candidate: Candidate) -> Checkpoint:
    if own := weights.own_copy(candidate):
        return own
    for version in weights.publishers(registry, outcome.slot, candidate):
        return weights.fetch(registry, version, candidate)
    message = f"The conversion is not on this host, and was never published; it was made on {outcome.host}."
    raise InputError(message, f"Export it there, or make it again: {outcome.pinned_command}")


def _source_files(candidate: Candidate) -> dict[str, Path]:
    try:
        source = resolve(parse_model_ref(candidate.model_ref))
        names = [name for name in source.files if name == "README.md" or TERMS.fullmatch(name)]
        return {name: hub.download(source, name) if source.commit else Path(source.name, name) for name in names}
    except DropgateError as error:
        progress.say(f"The source's licence cannot be read, so add it yourself before you upload. {error.message}")
        return {}


def _copy(files: dict[str, Path], folder: Path) -> None:
    total = sum(path.stat().st_size for path in files.values())
    if total > shutil.disk_usage(folder.parent).free:
        raise InfrastructureError(f"It needs {total / GIB:.1f} GiB, which that disk does not have free.")
    with progress.bar("copying", total, "bytes") as advance:
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            advance(shutil.copyfile(path, folder / name).stat().st_size)
