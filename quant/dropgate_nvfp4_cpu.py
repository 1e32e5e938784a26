"""A vLLM plugin that serves packed NVFP4 checkpoints on a CPU, with the arithmetic that Blackwell has in hardware.

The weights are unpacked once, at load. Where the checkpoint has scales for activations (W4A4), every input is rounded
to NVFP4 too. It covers linear layers; vLLM takes another path for fused experts.
"""

from typing import Any

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.nvfp4.emulation import EmulationNvFp4LinearKernel
from vllm.platforms import PlatformEnum, current_platform

GROUP = 16
LARGEST_FP4, LARGEST_FP8 = 6.0, 448.0
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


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


def register() -> None:
    if current_platform.is_cpu():
        linear.register_linear_kernel(CpuNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
        # For a weights-only checkpoint vLLM ignores the registry and asks for Marlin by name.
        linear.MarlinNvFp4LinearKernel = CpuNvFp4LinearKernel
