"""The time of `nvfp4` beside llm-compressor's own example on the same data, and whether they give the same weights.

Run: python -m benchmarks.conversion_time
"""

import json
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from dropgate import paths
from dropgate.checkpoint.metadata import Checkpoint, read_folder
from dropgate.config.conversations import read_conversations
from dropgate.conversion import store
from dropgate.conversion.calibration import Calibration
from dropgate.conversion.converter import CONVERTER, Order, pins
from dropgate.conversion.recipe import load_recipe
from dropgate.evaluation.drift.trace import passages, screen_passages
from dropgate.runtime import environments
from tests.support.converting import stored_bytes
from tests.support.real import SMALL, copy_of


def stock(*words: object) -> None:
    python, script = environments.ensure(CONVERTER, pins()), Path(__file__).with_name("stock_conversion.py")
    subprocess.run([python, "-P", script, *map(str, words)], check=True, capture_output=True)


def compare(ours: Checkpoint, theirs: Checkpoint) -> str:
    inputs = {name for name in ours.tensors if name.endswith("input_global_scale")}
    same = all(stored_bytes(ours, name) == stored_bytes(theirs, name) for name in ours.tensors.keys() - inputs)
    one, other = (np.frombuffer(b"".join(stored_bytes(c, name) for name in inputs), "<f4") for c in (ours, theirs))
    return f"{'the same' if same else 'OTHERS'} | {np.abs(one / other - 1).max():.1%}"


def main() -> None:
    texts = [[{"role": "user", "content": text}] for text in (*passages(), *screen_passages())]
    data, recipe = Calibration("", [*read_conversations(None), *texts], 2048), load_recipe("nvfp4")
    engines = paths.cache("engines")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ.update(DROPGATE_HOME=folder, DROPGATE_CACHE=folder)
        (scratch / "engines").symlink_to(engines)
        stock("make", copy_of(SMALL, scratch / "dense"), scratch / "experts")
        print("| Model | Example | dropgate | Times faster | A second variant | Weights | Input scales differ by |")
        for name in ("dense", "experts"):
            source = read_folder(scratch / name)
            order = Order(source, name, recipe, recipe.ignoring(source.tensors, 30), data)
            (scratch / "job.json").write_text(json.dumps(order.job))
            clock = [time.monotonic()]
            stock("convert", source.folder, scratch / f"{name}-stock", scratch / "job.json")
            clock.append(time.monotonic())
            for each in (replace(order, ignore=[*order.ignore, "nothing"]), order):
                ours = store.obtain(each, scratch / "log", lambda: os.environ.get("CUDA_VISIBLE_DEVICES", "0"))[0]
                clock.append(time.monotonic())
            theirs, first, second = np.diff(clock)
            figures = f"{theirs:.0f} s | {first:.0f} s | {theirs / first:.1f} | {second:.0f} s"
            print(f"| {name} | {figures} | {compare(ours, read_folder(scratch / f'{name}-stock'))} |", flush=True)


if __name__ == "__main__":
    main()
