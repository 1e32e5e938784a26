"""Runs in the engine's environment: the CPU kernel's arithmetic against compressed-tensors' own, as JSON."""

import json

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize, quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam
from dropgate_nvfp4_cpu import CpuNvFp4LinearKernel


def theirs(x, arguments):
    global_scale = generate_gparam(x.min(), x.max())
    scale, zero = compute_dynamic_scales_and_zp(x, arguments, None, global_scale)
    return scale, zero, global_scale, fake_quantize(x, scale, zero, arguments, global_scale=global_scale)


torch.manual_seed(0)
scheme = preset_name_to_scheme("NVFP4", ["Linear"])
weight, inputs, bias = torch.randn(48, 64), torch.randn(9, 64) * torch.rand(9, 1) * 5, torch.randn(48)
inputs[0, :16] = 0
scale, zero, weight_global, rounded_weight = theirs(weight, scheme.input_activations)
*_, input_global, rounded_inputs = theirs(inputs, scheme.input_activations)

layer = torch.nn.Module()
layer.params_dtype = torch.float32
layer.weight = pack_fp4_to_uint8(quantize(weight, scale, zero, scheme.weights, global_scale=weight_global))
layer.weight_scale, layer.weight_global_scale = scale.to(torch.float8_e4m3fn), 1 / weight_global
kernel = object.__new__(CpuNvFp4LinearKernel)
kernel.process_weights_after_loading(layer)
weights_only = kernel.apply_weights(layer, inputs, bias)
layer.input_global_scale_inv = input_global
both = kernel.apply_weights(layer, inputs, bias)

pairs = {
    "weights only": (weights_only, inputs @ rounded_weight.T + bias),
    "W4A4": (both, rounded_inputs @ rounded_weight.T + bias),
    "one against the other": (both, weights_only),
}
print(json.dumps({name: float((ours - expected).abs().max()) for name, (ours, expected) in pairs.items()}))
