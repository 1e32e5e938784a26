"""The families that people convert, and the real converter without its start-up."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from dropgate.checkpoint.metadata import read_folder
from dropgate.config.site import CalibrationChoice
from dropgate.conversion import converter
from dropgate.conversion.calibration import load_calibration
from dropgate.conversion.recipe import load_recipe
from dropgate.runtime import environments
from dropgate.runtime.processes import child_environment
from tests.support.command import ROOT
from tests.support.tiny import Tiny


def converter_python(script):
    return [environments.ensure(converter.CONVERTER, converter.pins()), "-P", ROOT / "tests/support" / script]


def make_families(root):
    made = subprocess.run([*converter_python("make_families.py"), root], env=child_environment(), capture_output=True)
    assert made.returncode == 0, made.stderr[-3000:].decode()
    tiny = Tiny(root / ".tiny")
    marks = dict.fromkeys(("boi_token", "eoi_token", "image_token"), "<|tool_end|>")
    tiny.edit("tokenizer_config.json", extra_special_tokens=marks)
    folders = {path.parent.name: path.parent for path in root.glob("[a-z]*/config.json")}
    for folder in folders.values():
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tiny.folder / name, folder)
    return folders


def order_for(folder, name):
    recipe, source = load_recipe(name), read_folder(folder)
    data = load_calibration(CalibrationChoice(samples=3, max_tokens=200), ())
    return converter.Order(source, str(folder), recipe, recipe.ignoring(source.tensors, 2), data)


def stored_bytes(checkpoint, name):
    tensor, shard = checkpoint.tensors[name], next(shard for shard in checkpoint.shards if name in shard.tensors)
    with (checkpoint.folder / shard.name).open("rb") as file:
        file.seek(tensor.start)
        return file.read(tensor.size_bytes)


@contextmanager
def resident_converter():
    env = child_environment({"PYTHONPATH": str(ROOT / "quant"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def attempt(job, scratch, log, _gpus):
        (scratch / "job.json").write_text(json.dumps(job))
        print(json.dumps([str(scratch / "job.json"), str(log)]), file=process.stdin, flush=True)
        status = next(line for line in process.stdout if line.startswith("status"))
        return "" if status.split() == ["status", "0"] else log.read_text()[-1500:]

    with (
        subprocess.Popen(converter_python("resident_converter.py"), env=env, **pipes) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(converter, "_attempt", attempt)
        yield
