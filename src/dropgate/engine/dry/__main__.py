"""Takes a file of orders for one GPU. An answer has all that vLLM said, up to the step that went wrong."""

import gc
import json
import multiprocessing
import os
import sys
import traceback
from contextlib import ExitStack, redirect_stderr, suppress
from importlib import import_module
from io import StringIO
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import failure, gpu

SHARED_IMPORTS = (
    *(".stage", ".cache", "vllm.entrypoints.cli.serve", "vllm.compilation.backends"),
    *("vllm.v1.worker.gpu.attn_utils", "vllm.model_executor.models.transformers"),
)


def boot(order: dict[str, Any], answer: dict[str, Any]) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    from . import cache
    from .stage import Stage
    from .tensors import NoGpu

    arguments = _parsed(order["arguments"], answer)
    answer["step"] = "config"
    config = _config(arguments)
    model, scheduler = config.model_config, config.scheduler_config
    answer["cards"] = config.parallel_config.world_size_across_dp
    longest = max(model.get_and_verify_max_len(-1), model.max_model_len)
    if not set(model.architectures) & set(model.registry.get_supported_archs()) and model.using_transformers_backend():
        answer["through_transformers"] = next(iter(model.architectures), "its architecture")
    if model.is_multimodal_model and not model.skip_tokenizer_init:
        answer["step"] = "processor"
        import_module("vllm.multimodal").MULTIMODAL_REGISTRY.create_processor(model).info.get_hf_processor()
    with ExitStack() as entered:
        for context in (set_current_vllm_config(config), set_default_torch_dtype(model.dtype), NoGpu()):
            entered.enter_context(context)
        first, count = Stage(config, 0), config.parallel_config.pipeline_parallel_size
        others = [_apart(Stage(config, number)) for number in range(1, count)]

        def on_stages(method: str, *values: Any) -> list[Any]:
            for pipe in others:
                pipe.send((method, values))
            return [getattr(first, method)(*values), *(failure.unwrap(pipe.recv()) for pipe in others)]

        answer["step"] = "model"
        on_stages("build")
        backends, *listed = zip(*on_stages("choices"), strict=True)
        answer["attention_backend"] = next(filter(None, backends), None)
        answer["kernels"], answer["nvfp4_kernels"] = (sorted(set().union(*each)) for each in listed)
        if order["has_weights"]:
            try:
                on_stages("load", Path(model.model))
                answer["loaded"] = True
            except Exception as error:  # The figures do not depend on it.
                answer["failure"] = failure.describe(error, "weights")
        answer["step"] = "cache"
        layout = cache.measure(config, on_stages, count, longest)
        answer["step"] = "kernels"
        if None in (weights := on_stages("repack")):
            raise NotImplementedError("its weights are quantised while they load, which takes a GPU")
    limits = {"sequences": scheduler.max_num_seqs, "batch_tokens": scheduler.max_num_batched_tokens}
    answer["measured"] = {"weights_bytes": weights, "length": model.max_model_len, **limits, **layout}


def _parsed(words: list[str], answer: dict[str, Any]) -> Any:
    """With the server's own parser, so that its flags are known too."""
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, said = make_arg_parser(FlexibleArgumentParser(prog="vllm serve")), StringIO()
    answer["step"] = "flags"
    try:
        with redirect_stderr(said):
            return parser.parse_args(words)
    except SystemExit:
        raise failure.UsageError(said.getvalue()[said.getvalue().rfind("vllm serve: error") :]) from None


def _config(arguments: Any) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _apart(stage: Any) -> Connection:
    """vLLM keeps a process's rank in global state, so each further stage is a fork."""
    ours, theirs = multiprocessing.Pipe()
    if os.fork():
        theirs.close()
        return ours
    try:
        ours.close()
        while True:
            method, values = theirs.recv()
            theirs.send(failure.wrap(getattr(stage, method), values))
    finally:
        os._exit(0)


def fulfil(order: dict[str, Any]) -> None:
    answer: dict[str, Any] = {"step": "start"}
    try:
        boot(order, answer)
    except Exception as error:
        traceback.print_exc()
        answer.setdefault("failure", failure.describe(error, answer["step"]))
    del answer["step"]
    Path(order["answer"]).write_text(json.dumps(answer))


def main(job: dict[str, Any]) -> None:
    """The imports take most of the time, so they are shared. vLLM's state is global, so each order is a fork."""
    gc.disable()
    if job["gpu"]:
        gpu.install(**job["gpu"])
    # vLLM looks at a model's class in a new interpreter, which would not see the GPU.
    vars(import_module("vllm.model_executor.models.registry"))["_run_in_subprocess"] = lambda look: look()
    for name in SHARED_IMPORTS if job["orders"][1:] else ():
        with suppress(ImportError):
            import_module(name, __package__)
    for order in job["orders"]:
        if os.fork() == 0:
            try:
                fulfil(order)
            finally:
                os._exit(0)
        os.wait()
    os._exit(0)  # Taking vLLM and torch down in order takes seconds.


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
