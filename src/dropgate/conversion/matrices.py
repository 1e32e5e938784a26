"""A source as a conversion reads it: a plain matrix for each linear layer and expert, whether it is stored so, in FP8,
or in a stack of experts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from dropgate.checkpoint.config import ModelConfig
from dropgate.checkpoint.headers import Tensor
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.quantisation import FUSED, Declaration

FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
BLOCKS = ("quantization_config", "compression_config")
STACK = re.compile(r"(.*\.experts)\.gate_up_proj(\.weight)?")
SERVING_SCALE = re.compile(r"[._](input|activation|[qkv]|kv|prob|output)_scale$")
"""An FP8 source's scales for activations and its cache. They mean nothing once its weights are others."""


@dataclass(frozen=True)
class Matrix:
    tensor: str
    shape: tuple[int, int]
    """Outputs by inputs."""
    expert: int | None = None
    transposed: bool = False
    first_row: int = 0


@dataclass(frozen=True)
class Plain:
    checkpoint: Checkpoint
    whole_stacks: frozenset[str] = frozenset()
    """Experts that stay stacked."""

    @cached_property
    def declared(self) -> Declaration:
        return Declaration.of(ModelConfig(self.checkpoint.config), self.checkpoint.documents)

    @cached_property
    def scales(self) -> dict[str, str]:
        """Each FP8 tensor's scale."""
        tensors = self.checkpoint.tensors
        return {
            name: scale
            for name, tensor in tensors.items()
            for scale in ((f"{name}_scale", f"{name}_scale_inv") if tensor.dtype == "F8_E4M3" else ())
            if scale in tensors and tensors[scale].dtype in FLOATS.values()
        }

    @cached_property
    def block(self) -> list[int] | None:
        """The rows and columns that share a scale. None for a scale to each row, or one to all."""
        grouped = (group["weights"].get("block_structure") for group in self.declared.groups)
        return self.declared.settings.get("weight_block_size") or next(filter(None, grouped), None)

    @cached_property
    def dtype(self) -> str:
        """What FP8 is widened to."""
        named = ModelConfig(self.checkpoint.config).dtype
        return named if named in FLOATS else "bfloat16"

    @cached_property
    def config(self) -> dict[str, Any]:
        """With no word of a quantisation."""

        def without(section: Mapping[str, Any]) -> dict[str, Any]:
            return {key: without(v) if isinstance(v, dict) else v for key, v in section.items() if key not in BLOCKS}

        return without(self.checkpoint.config)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """As they are stored, but widened, and without their scales."""
        scales = set(self.scales.values())
        return {
            name: tensor._replace(dtype=FLOATS[self.dtype]) if name in self.scales else tensor
            for name, tensor in self.checkpoint.tensors.items()
            if name not in scales and not (scales and SERVING_SCALE.search(name))
        }

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        found = {}
        for name, tensor in self.tensors.items():
            if name.endswith(".weight") and len(tensor.shape) == 2:
                found[name.removesuffix(".weight")] = Matrix(name, (tensor.shape[0], tensor.shape[1]))
            elif (stack := STACK.fullmatch(name)) and stack[1] not in self.whole_stacks:
                found |= dict(self._experts(stack[1], name))
        return found

    @cached_property
    def others(self) -> dict[str, Tensor]:
        """The tensors that hold no matrix of those."""
        taken = {matrix.tensor for matrix in self.matrices.values()}
        return {name: tensor for name, tensor in self.tensors.items() if name not in taken}

    @property
    def reading(self) -> dict[str, Any]:
        """For `quant/converter/source.py`."""
        return {
            "matrices": {module: asdict(matrix) for module, matrix in self.matrices.items()},
            "dropped": sorted(self.checkpoint.tensors.keys() - self.tensors.keys()),
            **{name: getattr(self, name) for name in ("scales", "block", "dtype", "config")},
        }

    def _experts(self, stack: str, first: str) -> Iterator[tuple[str, Matrix]]:
        """Llama 4 and Qwen3-VL store inputs by outputs, and others outputs by inputs. Either tensor alone may be
        square, but the pair's shapes fit only one reading. Stacks with biases (gpt-oss) interleave gate and up."""
        last = first.replace("gate_up_proj", "down_proj")
        if last not in self.tensors or f"{stack}.gate_up_proj_bias" in self.tensors:
            return
        gate_up, down = self.tensors[first].shape, self.tensors[last].shape
        for transposed in (False, True) if len(down) == 3 else ():
            count, hidden, width = (down[0], down[2], down[1]) if transposed else down
            if gate_up == ((count, hidden, 2 * width) if transposed else (count, 2 * width, hidden)):
                for n in range(count):
                    yield f"{stack}.{n}.gate_proj", Matrix(first, (width, hidden), n, transposed)
                    yield f"{stack}.{n}.up_proj", Matrix(first, (width, hidden), n, transposed, width)
                    yield f"{stack}.{n}.down_proj", Matrix(last, (hidden, width), n, transposed)


def fused(modules: Iterable[str]) -> list[list[str]]:
    """Those that vLLM runs as one matrix, with one global scale."""
    groups = defaultdict(list)
    for module in modules:
        parent, _, leaf = module.rpartition(".")
        groups[parent, next((name for pattern, name in FUSED if re.fullmatch(pattern, leaf)), leaf)].append(module)
    return list(groups.values())


def units(modules: Iterable[str]) -> list[list[str]]:
    """Those that vLLM gives one scheme: fused layers, and all of a layer's experts."""
    groups: dict[str, list[str]] = defaultdict(list)
    for names in fused(modules):
        groups[names[0].partition(".experts.")[0]] += names
    return list(groups.values())
