"""Finished conversions, under the home. One appears whole and verified, or not at all."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from filelock import FileLock

from dropgate import paths
from dropgate.checkpoint.metadata import Checkpoint, read_folder
from dropgate.checkpoint.scan import holding, scan
from dropgate.checks.files import check_files
from dropgate.conversion.converter import CONVERTER, Order, check_room, run_converter
from dropgate.conversion.verify import ConversionOutput, verify
from dropgate.errors import InfrastructureError
from dropgate.findings import Finding
from dropgate.runtime.damage import read_stored
from dropgate.runtime.values import Frozen

MANIFEST = "dropgate.json"


class Manifest(Frozen):
    format: Literal[1] = 1
    digest: str
    source: str
    recipe: str
    converter: str


def folder_of(key: str) -> Path:
    return paths.home("conversions") / key


def obtain(order: Order, log: Path, take_gpus: Callable[[], str]) -> tuple[Checkpoint, str, bool]:
    """The converted checkpoint, its digest, and whether it had to be made. `take_card` gives the GPUs to use."""
    folder = folder_of(order.key)
    if stored := _stored(folder) or _by_the_first_method(order):
        return *stored, False
    devices = take_gpus()  # Before the lock below, as every run does, so that two cannot wait for each other.
    with FileLock(f"{folder}.lock"):
        if stored := _stored(folder):
            return *stored, False
        scratch = folder.with_name(f".{folder.name}.partial")
        for leftover in (scratch, folder):
            shutil.rmtree(leftover, ignore_errors=True)
        check_room(order, folder.parent)
        scratch.mkdir()
        try:
            with holding(order.source, order.source_digest):
                output = run_converter(order, scratch, log, devices)
                digest = _verified_digest(order, read_folder(output))
            manifest = Manifest(
                digest=digest, source=str(order.source.source), recipe=order.recipe.name, converter=CONVERTER
            )
            (output / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
            output.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return read_folder(folder), digest, True


def _stored(folder: Path) -> tuple[Checkpoint, str] | None:
    """None if it is absent, or no longer what was verified."""
    if (manifest := read_stored(folder / MANIFEST, Manifest)) is None:
        return None
    if scan(checkpoint := read_folder(folder)).value != manifest.digest:
        return None
    (folder / MANIFEST).touch()  # `gc` frees what was used longest ago.
    return checkpoint, manifest.digest


def _by_the_first_method(order: Order) -> tuple[Checkpoint, str] | None:
    """Runs and versions rest on its bytes, so it is kept if it is sound. Its values were not looked at then."""
    stored = _stored(folder_of(key)) if (key := order.first_key) else None
    return None if stored is None or _flaws(order, stored[0]) else stored


def _flaws(order: Order, output: Checkpoint) -> list[Finding]:
    layout = order.layout
    findings = check_files(output) or verify(ConversionOutput(order.source, output, layout.recipe, layout.ignore))
    return [finding for finding in findings if finding.ends_run]


def _verified_digest(order: Order, output: Checkpoint) -> str:
    # The source was sound, so a bad output is the converter's fault and says nothing about the model.
    if flaws := _flaws(order, output):
        said = " ".join(f"[{flaw.code}] {flaw.message}" for flaw in flaws)
        raise InfrastructureError(f"The conversion failed its checks, and was discarded. {said}", "Try another recipe.")
    return scan(output).value
