"""The first GPU of one pipeline stage: what vLLM's worker does there, up to the point where it needs memory."""

import traceback
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerBase

from .kernels import attention_backend, is_nvfp4, kernels
from .tensors import META, from_headers, held_bytes, without_values


class Stage:
    def __init__(self, config: Any, number: int) -> None:
        self._config, self._number = config, number
        self._model: Any = None

    def build(self) -> int:
        """The bytes of its weights, as they are loaded."""
        _join(self._config.parallel_config, self._number)
        with META, without_values():
            self._model = initialize_model(self._config)
        current_platform.update_block_size_for_backend(self._config)
        return held_bytes(*self._model.modules())

    def load(self, folder: Path) -> None:
        def tensors(source: Any) -> Iterator[tuple[str, Any]]:
            unused = getattr(source, "is_unused_weight", None)
            if source.model_or_path != self._config.model_config.model:
                raise NotImplementedError("it loads weights from a second source")
            for name, tensor in from_headers(folder):
                values.guessed = False
                if not (unused and unused(name)):
                    yield source.prefix + name, tensor
            values.guessed = False

        loader = get_model_loader(self._config.load_config)
        loader._get_weights_iterator = tensors
        with without_values() as values:
            loader.load_weights(self._model, self._config.model_config)

    def repack(self) -> int | None:
        """The bytes once they are in the kernels' formats. None if a layer is to be quantised and that needs a GPU.

        It is slow, so one layer stands for all that are like it. One that fails keeps its size, which is close."""
        total, alike = held_bytes(*self._model.modules()), defaultdict(list)
        for module in self._model.modules():
            method = getattr(module, "quant_method", None)
            if hasattr(method, "process_weights_after_loading") and not module._modules:
                shapes = tuple((name, each.shape, each.dtype) for name, each in module.named_parameters())
                alike[type(module), type(getattr(module, "scheme", method)), type(method), shapes].append(module)
        for module, *others in alike.values() if current_platform.is_cuda() else ():
            before, quantises = held_bytes(module), getattr(module.quant_method, "uses_meta_device", False)
            try:
                with without_values():
                    module.quant_method.process_weights_after_loading(module)
                total += (held_bytes(module) - before) * (1 + len(others))
            except Exception:
                traceback.print_exc()
                if quantises:
                    return None
        return total

    def choices(self) -> tuple[str, set[str], set[str]]:
        """The attention backend, every kernel, and those that compute NVFP4."""
        chosen = kernels(self._model)
        nvfp4 = {kernel for module, kernel in chosen.items() if is_nvfp4(module)}
        return attention_backend(self._config), set(chosen.values()), nvfp4

    def as_worker(self, method: str, *arguments: Any) -> Any:
        """One of the questions that vLLM's core puts to a worker about the cache."""
        if own := getattr(import_module("vllm.v1.worker.gpu.attn_utils"), method.replace("_specs", "_spec"), None):
            return own(self._config)
        return getattr(WorkerBase, method)(SimpleNamespace(vllm_config=self._config), *arguments)


def _join(layout: Any, stage: int) -> None:
    """A process group whose other members do not exist. It opens no socket."""
    rank, new_group = stage * layout.world_size // layout.pipeline_parallel_size, torch.distributed.new_group
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.world_size_across_dp)
    torch.distributed.new_group = lambda ranks, **_: new_group(ranks, backend="fake")

    def group(ranks: Any, local_rank: int, backend: str, *_: object, group_name: str = "", **__: object) -> Any:
        return parallel_state.GroupCoordinator(ranks, local_rank, backend, False, group_name=group_name)

    parallel_state.init_model_parallel_group, parallel_state._node_count = group, lambda *_: 1
    parallel_state.init_distributed_environment(layout.world_size, rank, local_rank=0, backend="fake")
    parallel_state.ensure_model_parallel_initialized(
        layout.tensor_parallel_size,
        layout.pipeline_parallel_size,
        layout.prefill_context_parallel_size,
        layout.decode_context_parallel_size,
    )
