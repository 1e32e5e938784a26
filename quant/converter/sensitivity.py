"""How much KL each layer would add if it alone were quantised, for all layers in one pass forward and back.

To second order, an error d in a layer's output costs (g . d)^2 / 2, where g is the gradient of the log-probability of
tokens drawn from the model itself: the Fisher information (Martens, 2020, "New insights and perspectives on the
natural gradient method"). Errors at different places in a text are taken to be independent.
"""

import json
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.offload import disable_onloading, set_onload_device
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.utils import patch_attr
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

from converter.inputs import batches, padded
from converter.job import DEVICE, Job, told
from converter.names import layers_of
from converter.rounding import observed

MOST_TOKENS, SAMPLE_TOKENS, BATCH_TOKENS = 32768, 1024, 8192 if DEVICE.type == "cuda" else 2048
"""A batch's log-probabilities, and their gradients, take 12 bytes for each token and word of the vocabulary."""
WORK = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


class _Tap(torch.autograd.Function):  # type: ignore[misc]
    """Passes a layer's output on, and on the way back tells `note` of its input and its output's gradient."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, given: torch.Tensor, note: Any) -> torch.Tensor:
        context.save_for_backward(given)
        context.note = note
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        context.note(*context.saved_tensors, gradient)
        return gradient, None, None


def measure(job: Job) -> None:
    model, inputs = job.model, load_file(job.inputs_file)
    set_onload_device(model, DEVICE)
    with disable_onloading():  # A weight that wanted a gradient would be kept on the card until the way back.
        model.requires_grad_(False)
    # Plain rounding stands for the recipe's own: it ranks the layers alike, and costs far less.
    rounds_inputs = job.schemes[0].input_activations is not None
    presets = {"nvfp4": "NVFP4" if rounds_inputs else "NVFP4A16", "fp8": "FP8_DYNAMIC"}
    schemes = {kind: preset_name_to_scheme(preset, ["Linear"]) for kind, preset in presets.items()}
    costs: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)

    def note(name: str, layer: Any, given: torch.Tensor, gradient: torch.Tensor) -> None:
        if not given.numel():  # An expert that no token chose.
            return
        weight, rows = layer.weight, given.reshape(1, -1, given.shape[-1])
        slope = gradient.reshape(1, -1, gradient.shape[-1]).to(WORK)
        back = slope @ weight.to(WORK)
        for kind, scheme in schemes.items():
            stand_in = observed({name: weight}, scheme, inputs)[name]
            weight_error = forward_quantize(stand_in, weight, "weight", scheme.weights) - weight
            fed = forward_quantize(stand_in, rows, "input", scheme.input_activations) if rounds_inputs else rows
            change = _dot(back, fed - rows) + _dot(slope @ weight_error.to(WORK), fed)
            costs[name][kind] = costs[name].get(kind, 0) + change.square().sum() / 2

    samples, tokens = [], 0
    for sample in job.samples:
        if tokens < MOST_TOKENS:
            samples.append(sample[:SAMPLE_TOKENS])
            tokens += len(samples[-1])
    with torch.enable_grad(), ExitStack() as undo:
        for name, layer in layers_of(job).items():
            if name in job.groups and f"{name}.largest" in inputs:
                undo.enter_context(layer.register_forward_hook(partial(_tapped, partial(note, name, layer))))
        # A decoder layer is run again on the way back, so that the card never holds more than one.
        for block in (each for each in model.modules() if type(each).__name__ in model._no_split_modules):
            undo.enter_context(patch_attr(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
        undo.enter_context(model.get_input_embeddings().register_forward_hook(lambda *seen: seen[2].requires_grad_()))
        for batch in told("ranking layers", list(batches(samples, BATCH_TOKENS))):
            ids, real = padded(batch)
            logprobs = model(input_ids=ids, use_cache=False).logits[real].log_softmax(-1, dtype=torch.float32)
            logprobs.gather(1, torch.multinomial(logprobs.detach().exp(), 1)).sum().backward()
    found = {name: {kind: float(cost) / tokens for kind, cost in kinds.items()} for name, kinds in costs.items()}
    Path(f"{job.sensitivity_file}.partial").write_text(json.dumps({"format": 1, "kl": found}))
    Path(f"{job.sensitivity_file}.partial").rename(job.sensitivity_file)


def _tapped(note: Any, _: Any, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    return _Tap.apply(output, args[0], note)


def _dot(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vecdot(one.float(), other.float())
