"""The scan of a checkpoint in the page cache, against hashing the same file and doing nothing else.

Run: python -m benchmarks.scan
"""

import hashlib
import tempfile
import time
from pathlib import Path

import numpy as np

from dropgate.checkpoint.stream import scan_file
from tests.support.tiny import Tiny


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = Tiny(Path(scratch, "model"))
        matrix = np.random.default_rng(0).standard_normal((4096, 4096), np.float32).astype(np.float16)
        model.save({f"layers.{index}.weight": matrix for index in range(64)})
        path, tensors = model.folder / "model.safetensors", model.read().shards[0].tensors

        def hash_only() -> None:
            with path.open("rb") as file:
                hashlib.file_digest(file, "sha256")

        for name, work in (("SHA-256 alone", hash_only), ("scan", lambda: scan_file(path, tensors, lambda _: None))):
            seconds = []
            for _ in range(3):
                began = time.perf_counter()
                work()
                seconds.append(time.perf_counter() - began)
            print(f"{name}: {path.stat().st_size / 1e9 / min(seconds):.2f} GB/s")


if __name__ == "__main__":
    main()
