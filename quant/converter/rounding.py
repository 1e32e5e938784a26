"""Rounding to nearest, tensor by tensor, with llm-compressor's observers. It needs no model class."""

from typing import Any

import torch
from llmcompressor.entrypoints.model_free.lifecycle import initialize_quantized_linear
from llmcompressor.modifiers.quantization import calibration
from llmcompressor.observers import FusionHandler
from llmcompressor.observers.imatrix import IMatrixMSEObserver
from safetensors.torch import load_file

from converter.job import DEVICE, Job
from converter.output import write


def convert(job: Job) -> None:
    inputs = load_file(job.inputs_file) if job.conversations else {}

    def layers(names: list[str]) -> dict[str, torch.nn.Module]:
        # A matrix that the calibration never reached has no scale for its inputs, and stays as it is.
        if job.conversations and any(f"{name}.largest" not in inputs for name in names):
            return {}
        return observed({name: job.source.matrix(name) for name in names}, job.schemes[job.groups[names[0]]], inputs)

    write(job, layers)


def observed(
    weights: dict[str, torch.Tensor], scheme: Any, inputs: dict[str, torch.Tensor]
) -> dict[str, torch.nn.Module]:
    """These fused layers, as modules whose scales are set, and whose weights are not yet rounded."""
    layers = {name: initialize_quantized_linear(weight, scheme, DEVICE) for name, weight in weights.items()}
    for name, layer in layers.items():
        for kind in ("weight", "input"):
            calibration.initialize_observer(layer, kind)
        if isinstance(layer.weight_observer, IMatrixMSEObserver):
            layer.weight_observer._imatrix_sum += inputs[f"{name}.squares"].to(DEVICE)
            layer.weight_observer._imatrix_count += 1
        if hasattr(layer, "input_observer"):
            layer.input_observer(inputs[f"{name}.largest"].to(DEVICE).expand(1, 1, layer.in_features))
            calibration.update_qparams(layer, "input")
        calibration.apply_calibration_status(layer)
    if scheme.weights.strategy == "tensor_group":
        FusionHandler.fuse([(layer.weight_observer, layer) for layer in layers.values()])
    calibration.observe(layers.values(), "weight")
    calibration.update_qparams(layers.values(), "weight")
    for layer in layers.values():
        calibration.freeze_module_quantization(layer)
    return layers
