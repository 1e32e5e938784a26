"""A vLLM plugin that serves packed NVFP4 checkpoints on a CPU, with the arithmetic that Blackwell has in hardware.

The weights are unpacked once, at load. Where the checkpoint has scales for activations (W4A4), every input is rounded
to NVFP4 too. Experts, for which vLLM's CPU build has no quantised kernel, are run one by one, in NVFP4 or in FP8
with a scale to each row.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.nvfp4.emulation import EmulationNvFp4LinearKernel
from vllm.platforms import PlatformEnum, current_platform

GROUP = 16
LARGEST_FP4, LARGEST_FP8 = 6.0, 448.0
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
EXPERTS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
log = init_logger("vllm.dropgate")


def unpack(packed: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Two values a byte, the first in the low half; the top bit of each is its sign."""
    table = torch.tensor([*MAGNITUDES, *(-value for value in MAGNITUDES)], dtype=torch.float32)
    values = table[torch.stack((packed & 15, packed >> 4), dim=-1).int()].reshape(len(packed), -1, GROUP)
    return (values * (scales.float() * global_scale).unsqueeze(-1)).flatten(1)


def round_to_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    groups = x.float().unflatten(-1, (-1, GROUP))
    wanted = groups.abs().amax(-1, keepdim=True) / LARGEST_FP4 * global_scale
    scale = wanted.clamp(max=LARGEST_FP8).to(torch.float8_e4m3fn).float() / global_scale
    scaled = (groups / scale.clamp(min=torch.finfo(torch.float32).tiny)).clamp(-LARGEST_FP4, LARGEST_FP4)
    # FP4's values lie 0.5 apart below 2, 1 apart below 4, and then 2 apart. torch rounds ties to even, as it does.
    step = torch.exp2((scaled.abs() >= 2).float() + (scaled.abs() >= 4).float() - 1)
    return (torch.round(scaled / step) * step * scale).flatten(-2).to(x.dtype)


class CpuNvFp4LinearKernel(EmulationNvFp4LinearKernel):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        weight = unpack(layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data)
        layer.weight = torch.nn.Parameter(weight.to(layer.params_dtype), requires_grad=False)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if (global_scale := getattr(layer, "input_global_scale_inv", None)) is not None:
            x = round_to_nvfp4(x, global_scale)
        return torch.nn.functional.linear(x, layer.weight, bias)


def round_to_fp8(x: torch.Tensor) -> torch.Tensor:
    scale = (x.float().abs().amax(-1, keepdim=True) / LARGEST_FP8).clamp(min=torch.finfo(torch.float32).tiny)
    return ((x / scale).clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def load_nvfp4_experts(method: Any, layer: Any) -> None:
    log.info_once("Using 'CPU_EMULATION' NvFp4 MoE backend")
    method.steps = []
    for name in ("w13", "w2"):
        packed, scales, of_weights, of_inputs = (
            getattr(layer, f"{name}_{part}").data
            for part in ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")
        )
        weights = [unpack(packed[n], scales[n], 1 / of_weights[n].flatten()[0]) for n in range(len(packed))]
        # As in FlashInfer's kernels, all of a layer's experts take the scale of the one with the largest inputs.
        rounded = torch.nn.Identity() if method.use_a16 else partial(round_to_nvfp4, global_scale=of_inputs.min())
        method.steps.append((rounded, torch.stack(weights).to(layer.params_dtype)))


def load_fp8_experts(method: Any, layer: Any) -> None:
    if method.weight_quant.strategy != "channel":
        raise NotImplementedError("On a CPU, FP8 experts need a scale to each row.")
    pairs = (layer.w13_weight, layer.w13_weight_scale), (layer.w2_weight, layer.w2_weight_scale)
    method.steps = [(round_to_fp8, (weight.float() * scale).to(layer.orig_dtype)) for weight, scale in pairs]


def run_experts(
    method: Any, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
) -> torch.Tensor:
    (round_first, first), (round_last, last) = method.steps
    name, output = layer.activation.value, torch.zeros_like(x)
    activation = ACTIVATIONS[name.removesuffix("_no_mul")]
    for expert in topk_ids.unique().tolist():
        tokens, choice = torch.where(topk_ids == expert)
        share = topk_weights[tokens, choice, None].to(x.dtype)
        before, after = (share, 1) if layer.apply_router_weight_on_input else (1, share)
        inner = round_first(x[tokens] * before) @ first[expert].T
        gate, up = (inner, 1) if name.endswith("_no_mul") else inner.chunk(2, -1)
        output.index_add_(0, tokens, round_last(activation(gate) * up) @ last[expert].T * after)
    return output


class _NoKernel:
    @staticmethod
    def is_monolithic() -> bool:
        return False


def _take_over(file: str, chooser: str, name: str, load: Any) -> None:
    """vLLM has no registry of these, and its loader goes by the class's name. It still makes and loads the weights."""
    module = import_module(EXPERTS + file)
    setattr(module, chooser, lambda **_: (None, _NoKernel))
    method = getattr(module, name)
    method.process_weights_after_loading, method.apply = load, run_experts
    method.get_fused_moe_quant_config = lambda *_: None


def register() -> None:
    if current_platform.is_cpu():
        linear.register_linear_kernel(CpuNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
        # For a weights-only checkpoint vLLM ignores the registry and asks for Marlin by name.
        linear.MarlinNvFp4LinearKernel = CpuNvFp4LinearKernel
        _take_over("w4a4_nvfp4", "select_nvfp4_moe_backend", "CompressedTensorsW4A4Nvfp4MoEMethod", load_nvfp4_experts)
        _take_over("w8a8_fp8", "select_fp8_moe_backend", "CompressedTensorsW8A8Fp8MoEMethod", load_fp8_experts)
