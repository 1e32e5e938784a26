"""Imports vLLM, waits for a server's command line, and runs that in this process.

It runs as a script in the engine's environment, where dropgate is not installed. Its arguments are a folder, through
which it speaks with `standby.py`, and the modules to import.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

CORE = "vllm.v1.engine.core"
READY, ORDER = "ready", "order.json"


def preload(*modules: str) -> None:
    """What they make lives to the end. Looking for garbage in it takes a fifth of the time, and more at each of vLLM's
    own collections."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def serve(command: list[str], log: str) -> None:
    with Path(log).open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    importlib.invalidate_caches()  # A plugin may have been put on the path since.
    # Either way this file stays the main module, which is what vLLM's other processes load first.
    if command[1:3] == ["-P", "-m"]:
        sys.argv = command[3:]
        del sys.modules[command[3]]
        runpy.run_module(command[3], run_name="__main__")
    else:
        sys.argv = command
        exec(compile(Path(command[0]).read_bytes(), command[0], "exec"), {"__name__": "__main__"})


def main(folder: Path, modules: list[str]) -> None:
    preload(*modules, CORE)
    if sys.modules["torch"].cuda.is_initialized():
        sys.exit("These imports take memory on the GPU, which is not ours yet.")
    (folder / READY).touch()
    while not (folder / ORDER).exists():
        time.sleep(0.05)
    serve(**json.loads((folder / ORDER).read_bytes()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
elif __name__ == "__mp_main__":
    preload(CORE)
