"""Runs in the engine's environment: boots vLLM on each config with dummy weights, and prints what it allocated.

One import and a fork for each config, since the import is nearly all of a boot.
"""

import json
import os
import sys
import traceback
from pathlib import Path


def measure(folder, options):
    llm = LLM(str(folder), load_format="dummy", skip_tokenizer_init=True, enforce_eager=True, **options)
    model = llm.apply_model(lambda model: model)[0]
    tensors = {tensor.data_ptr(): tensor for tensor in (*model.parameters(), *model.buffers())}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


if __name__ == "__main__":
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm import LLM
    from vllm.model_executor.layers import utils
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    # The CPU's packed matrices leave the model's parameters, where they could not be weighed.
    dispatch = utils.dispatch_cpu_unquantized_gemm
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: dispatch(layer, False)
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        if os.fork() == 0:
            with (folder / "log").open("w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            try:
                print("weight bytes:", measure(folder, json.loads(sys.argv[2])), flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
