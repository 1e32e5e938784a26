"""Runs `quant/convert.py` in the converter's environment, and makes a whole checkpoint of what it writes."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import psutil

from dropgate import paths
from dropgate.checkpoint.config import ModelConfig
from dropgate.checkpoint.headers import read_shard
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.source import INDEX
from dropgate.conversion.calibration import Calibration
from dropgate.conversion.layout import REWRITTEN, Layout
from dropgate.conversion.matrices import fused
from dropgate.conversion.mixing import Sensitivity
from dropgate.conversion.recipe import Recipe
from dropgate.engine.diagnosis.root_cause import root_cause
from dropgate.errors import InfrastructureError
from dropgate.runtime import environments, progress
from dropgate.runtime.damage import read_stored
from dropgate.runtime.processes import Child, child_environment
from dropgate.runtime.values import GIB, fingerprint

CONVERTER = "llmcompressor-0.15.0"
REQUIREMENTS = ("llmcompressor==0.15.0", "torch==2.13.0")
LOG_NAME = "converter.log"
RUNTIME_GIB = 4
METHOD = 2
"""Raised when the same order would give other weights, so that what was made before is not taken for them."""
SECOND_TRIES = {"out of memory": {"sequential_targets": ["Linear"]}, "trac": {"pipeline": "basic"}}
"""What to change when `oneshot`'s log has these words: smaller pieces on the GPU, or no tracing of the model."""
PROGRESS = re.compile(r"\[dropgate\] ([a-z ]+) (\d+)/(\d+)|\((\d+)/(\d+)\): (?:Calibrating|Propagating)")


@dataclass(frozen=True)
class Order:
    source: Checkpoint
    source_digest: str
    recipe: Recipe
    ignore: list[str]
    calibration: Calibration | None
    chat: bool = True
    chat_template: str | None = None
    trust_remote_code: bool = False

    @property
    def job(self) -> dict[str, Any]:
        return {"recipe": self.recipe.with_ignore(self.ignore), "ignore": self.ignore, **self._data}

    @property
    def key(self) -> str:
        """The same source, recipe, data and converter are never converted twice."""
        return fingerprint(self.source_digest, self.job, self.recipe.extra_percent, CONVERTER, METHOD)[:24]

    @property
    def first_key(self) -> str | None:
        """What the first method, which had no budget of bytes, filed this order under."""
        job = self.job | {"scheme": self.recipe.scheme}
        return None if self.recipe.extra_percent else fingerprint(self.source_digest, job, CONVERTER)[:24]

    @property
    def inputs_file(self) -> Path:
        """What the source's layers are fed on this data, which serves every recipe."""
        return measurements() / f"{fingerprint(self.source_digest, self._data, CONVERTER, METHOD)[:24]}.safetensors"

    @property
    def sensitivity_file(self) -> Path:
        """Which serves every budget."""
        return measurements() / f"{fingerprint(self.inputs_file.name, self.recipe.scheme, self.ignore)[:24]}.json"

    @property
    def layout(self) -> Layout:
        """Exact once the sensitivities are measured."""
        measured = read_stored(self.sensitivity_file, Sensitivity) if self.recipe.extra_percent else None
        return Layout(self.source, self.recipe, self.ignore).mixed(measured)

    @property
    def _data(self) -> dict[str, Any]:
        data = self.calibration if self.recipe.calibrated else None
        return {
            "conversations": data.conversations if data else [],
            "max_tokens": data and data.max_tokens,
            "chat": data and self.chat,
            "chat_template": data and self.chat_template,
        }


def measurements() -> Path:
    return paths.cache("measurements")


def pins() -> Path:
    return paths.bundled("configs", "requirements", f"{CONVERTER}.txt")


def check_room(order: Order, folder: Path) -> None:
    layout, memory = order.layout, psutil.virtual_memory().available
    sizes = [tensor.size_bytes for tensor in layout.plain.tensors.values()]
    needed_memory, needed_disk = RUNTIME_GIB * GIB + 4 * max(sizes), layout.size_bytes + GIB
    if order.calibration and not order.recipe.only_rounds:  # `oneshot` keeps every sample's state between layers.
        hidden = ModelConfig(order.source.config).text.number("hidden_size", default=0)
        needed_memory += 4 * hidden * order.calibration.max_tokens * len(order.calibration.conversations)
    if not order.recipe.only_rounds or _to_measure(order):
        # What host memory cannot hold of the model goes to disk, and an FP8 source is first written out widened.
        needed_disk += max(sum(sizes) + needed_memory - memory, 0) + sum(sizes) * bool(layout.plain.scales)
    for what, needed, free in (
        ("memory", needed_memory, memory),
        ("disk", needed_disk, shutil.disk_usage(folder).free),
    ):
        if needed > free:
            message = (
                f"The conversion needs {needed / GIB:.1f} GiB of {what}, and this host has {free / GIB:.1f} GiB free."
            )
            raise InfrastructureError(message, "Free some; `dropgate gc` removes old conversions.")


def run_converter(order: Order, scratch: Path, log: Path, devices: str) -> Path:
    """Returns the folder, under `scratch`, that holds the result."""
    output, steps = scratch / "output", _to_measure(order)
    common = order.job | {
        "folder": str(order.source.linked_into(scratch / "source")),
        "scratch": str(scratch),
        "output": str(output),
        "architecture": next(iter(ModelConfig(order.source.config).architectures), ""),
        "trust_remote_code": order.trust_remote_code,
        "inputs_file": str(order.inputs_file),
        "sensitivity_file": str(order.sensitivity_file),
        "only_quantises": order.recipe.only_quantises,
    }

    def run(layout: Layout, steps: list[str]) -> None:
        job = common | {
            "steps": steps,
            "reading": layout.plain.reading,
            "recipe": layout.recipe.with_ignore(list(layout.ignore)),
            "ignore": layout.declared_ignore,
            "fused": fused(layout.groups),
            "groups": layout.groups,
        }
        said = _attempt(job | {"options": {}}, scratch, log, devices)
        changes = next((change for words, change in SECOND_TRIES.items() if words in said.lower()), None)
        if changes and "oneshot" in steps:
            progress.say(f"The converter failed ({said}); trying again with {changes}.")
            shutil.rmtree(output, ignore_errors=True)
            said = _attempt(job | {"options": changes}, scratch, log, devices)
        if said:
            fix = f"See {LOG_NAME}. nvfp4a16 needs no model class."
            raise InfrastructureError(f"llm-compressor failed: {said}", fix)

    if "sensitivity" in steps:
        run(Layout(order.source, order.recipe, order.ignore), steps)
        steps = []
    run(layout := order.layout, [*steps, "round" if order.recipe.only_rounds else "oneshot"])
    _complete(layout, output)
    return output


def _to_measure(order: Order) -> list[str]:
    """The converter's steps that no earlier conversion of this source has taken."""
    recipe, steps = order.recipe, []
    if recipe.calibrated and (recipe.only_rounds or recipe.extra_percent):
        order.inputs_file.touch()  # `gc` frees what was used longest ago.
        with order.inputs_file.open("rb") as file:
            shard = read_shard("", order.inputs_file.stat().st_size, lambda at, size: os.pread(file.fileno(), size, at))
        steps += ["inputs"] * bool(shard.problem)
    if recipe.extra_percent and read_stored(order.sensitivity_file, Sensitivity) is None:
        steps.append("sensitivity")
    return steps


def _attempt(job: Mapping[str, Any], scratch: Path, log: Path, devices: str) -> str:
    """The cause of its failure, or nothing."""
    (scratch / "job.json").write_text(json.dumps(job))
    own = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": devices,
        "PYTHONPATH": str(paths.bundled("quant")),
    }
    env = child_environment(own | {"HF_HUB_OFFLINE": "1"})
    with Child(command_for(scratch / "job.json"), env=env, log=log) as converter:
        for phase, reports in groupby(_progress(converter), key=itemgetter(0)):
            with progress.bar(phase, 100, "percent") as advance:
                shown = 0
                for _, percent in reports:
                    advance(max(percent - shown, 0))
                    shown = max(shown, percent)
    return root_cause(converter.output(), converter.status).text if converter.status else ""


def command_for(job: Path) -> list[str | Path]:
    return [environments.ensure(CONVERTER, pins()), "-P", paths.bundled("quant", "convert.py"), job]


def _progress(converter: Child) -> Iterator[tuple[str, int]]:
    """Its phase and how far that is, every second until it ends."""
    while converter.status is None:
        with suppress(subprocess.TimeoutExpired):
            converter.wait(1)
        for phase, done, total, piece, pieces in PROGRESS.findall(converter.output(last_bytes=2000))[-1:]:
            yield phase or "calibrating", 100 * (int(done) if phase else int(piece) - 1) // max(int(total or pieces), 1)


def _complete(layout: Layout, output: Path) -> None:
    """The converter's own transformers rewrites the config and the tokenizer, and can leave its length cap in them.
    So only the weights and the quantisation block are taken from it."""
    source, quantization = layout.source, json.loads((output / "config.json").read_bytes())["quantization_config"]
    for path in output.rglob("*"):
        if path.is_file() and path.suffix != ".safetensors" and path.name != INDEX:
            path.unlink()
    for name in set(source.source.metadata_files()) - {*REWRITTEN}:
        (output / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.folder / name, output / name)
    config = {**layout.plain.config, "quantization_config": quantization}
    (output / "config.json").write_text(json.dumps(config, indent=2))
    for path in (output, *output.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


if __name__ == "__main__":
    Path(sys.argv[1], f"{CONVERTER}.txt").write_text(environments.compile_pins(REQUIREMENTS))
