"""The scan of a checkpoint in the page cache, against hashing the same files one after another.

Run: python -m benchmarks.scan
"""

import hashlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from dropgate.checkpoint.scan import scan
from tests.support.tiny import Tiny

SHARDS = 8


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (model := Tiny(Path(scratch, "model"))).remove("model.safetensors")
        matrix = np.random.default_rng(0).standard_normal((4096, 4096), np.float32).astype(np.float16)
        files = [model.folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors" for shard in range(SHARDS)]
        for shard, path in enumerate(files):
            save_file({f"layers.{shard}.{index}.weight": matrix for index in range(8)}, path)

        def hash_only() -> None:
            for path in files:
                with path.open("rb") as file:
                    hashlib.file_digest(file, "sha256")

        for name, work in (("SHA-256 alone", hash_only), ("scan", lambda: scan(model.read()))):
            seconds = []
            for _ in range(3):
                os.environ["DROPGATE_CACHE"] = tempfile.mkdtemp(dir=scratch)  # So that nothing is remembered.
                began = time.perf_counter()
                work()
                seconds.append(time.perf_counter() - began)
            print(f"{name}: {sum(path.stat().st_size for path in files) / 1e9 / min(seconds):.2f} GB/s")


if __name__ == "__main__":
    main()
