"""What vLLM logs as "Model loading took", for one GPU of a pipeline stage."""

import math
from dataclasses import replace

from dropgate.config.schemes import MXFP4, NVFP4
from dropgate.fit.inventory import Lot
from dropgate.fit.layers import Attention, Experts, LatentAttention
from dropgate.fit.setup import Setup
from dropgate.runtime.values import GIB


def weight_bytes(setup: Setup, stage: range) -> float:
    last = stage.stop == len(setup.architecture.layers)
    beside = setup.model.companion_bytes / setup.tensor_parallel if last else 0
    if setup.measured is None:
        return beside + setup.weights_scale * _estimated_bytes(setup, stage)
    return beside + max(setup.measured.weights_bytes[setup.stages().index(stage)] - _offloaded_bytes(setup), 0)


def unmeasured(setup: Setup) -> Setup:
    """Free to take another layout or precision, with the estimate corrected by what was measured."""
    if setup.measured is None:
        return setup
    plain = replace(setup.with_flags(max_model_len=setup.length), measured=None)
    ours, theirs = (sum(weight_bytes(each, stage) for stage in setup.stages()) for each in (plain, setup))
    return replace(plain, weights_scale=theirs / ours)


def _offloaded_bytes(setup: Setup) -> float:
    return float(setup.flags.text("--cpu-offload-gb") or 0) * GIB


def _estimated_bytes(setup: Setup, stage: range) -> float:
    model = setup.architecture
    first, last = stage.start == 0, stage.stop == len(model.layers)
    held = {
        "embedding": first or (last and model.config.tied),
        "head": last,
        "tower": setup.sees_images or not model.config.vision,
    }
    lots = [lot for lot in setup.model.lots if (held.get(lot.role, True) if lot.layer is None else lot.layer in stage)]
    padding = _expert_padding(setup)
    total = sum(_size(setup, lot) * _share(setup, lot) * (padding if lot.role == "experts" else 1) for lot in lots)
    return (
        max(total - _offloaded_bytes(setup), 0)
        + setup.model.rotary_elements * setup.width
        + _absorbed_bytes(setup, stage)
    )


def _size(setup: Setup, lot: Lot) -> float:
    if setup.spec.is_cpu and setup.weight_format is NVFP4:  # The CPU kernel unpacks them.
        unpacked = 2 * setup.width if lot.module.endswith("weight_packed") else 1
        return lot.fixed_bytes * unpacked + lot.elements * setup.width
    # Headers already show a stored quantisation.
    shrinks = lot.linear and not (setup.model.from_headers and setup.model.stored)
    bits = setup.precision.bits(lot.module) if setup.precision and shrinks else None
    return lot.fixed_bytes + lot.elements * (bits / 8 if bits else setup.width)


def _share(setup: Setup, lot: Lot) -> float:
    gpus = setup.tensor_parallel
    if lot.role == "experts":
        return 1 / (gpus * setup.data_parallel)
    if lot.role == "copied" or (lot.role == "tower" and setup.architecture.config.family == "gemma4"):
        return 1
    layer = () if lot.layer is None else setup.architecture.layers[lot.layer]
    attention = next((part for part in layer if isinstance(part, Attention)), None)
    if attention is None or lot.role not in ("kv", "qkv"):
        return 1 / gpus
    kv = max(attention.kv_heads / gpus, 1)  # With more GPUs than KV heads, each still needs a whole one.
    if lot.role == "kv":
        return kv / attention.kv_heads
    return (attention.heads / gpus + 2 * kv) / (attention.heads + 2 * attention.kv_heads)


def _expert_padding(setup: Setup) -> float:
    """MXFP4 kernels round a GPU's expert width up to 128 and the hidden size to 256; Triton's, the width to 64."""
    experts = setup.architecture.parts(Experts)
    if not (experts and setup.weight_format is MXFP4):
        return 1
    width = experts[0].width / (1 if "--enable-expert-parallel" in setup.flags else setup.tensor_parallel)
    hidden = setup.architecture.hidden
    if setup.spec.compute_capability == 9 and setup.release.hopper_mxfp4_is_tritons:
        return math.ceil(width / 64) * 64 / width
    return math.ceil(width / 128) * 128 / width * math.ceil(hidden / 256) * 256 / hidden


def _absorbed_bytes(setup: Setup, stage: range) -> float:
    """MLA decodes with an unquantised copy of its up-projection. Of an unquantised one it takes a view."""
    if setup.precision is None:
        return 0
    parts = (part for index in stage for part in setup.architecture.layers[index] if isinstance(part, LatentAttention))
    elements = sum(part.kv_rank * part.heads * (part.plain_size + part.value_size) for part in parts)
    return elements * setup.width / setup.tensor_parallel
