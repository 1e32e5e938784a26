"""What vLLM's profiling run finds besides the weights. The constants are fitted to logs; none belongs to a model."""

from typing import NamedTuple

from dropgate.config.schemes import MXFP4
from dropgate.fit.layers import Experts, LatentAttention
from dropgate.fit.setup import Setup
from dropgate.runtime.values import GIB

SAMPLER_BYTES_PER_LOGIT = 12.4
"""Three float32 copies and a mask, on top of the logits themselves."""
SORTING_SAMPLER_BYTES_PER_LOGIT = 35.0
HIDDEN_COPIES = 6
"""Residual, normed input, output and their temporaries, alive while a layer runs."""
LIBRARY_WORKSPACE_GIB = 0.07
RUNTIME_GIB = {"hopper": 0.25, "older": 0.15, "pipeline": 0.07, "cpu": 3.0}
NVLINK_BUFFERS_GIB = {"fused": 1.84, "plain": 1.1}
GRAPH_POOL_GIB, GRAPH_GIB_PER_LAYER = 0.25, 0.0185
"""For the default of capturing batches up to 512 tokens."""


class Overhead(NamedTuple):
    activation_bytes: float
    runtime_bytes: float
    graph_bytes: float


def overhead(setup: Setup, stage: range) -> Overhead:
    last = stage.stop == len(setup.architecture.layers)
    workspace = _expert_workspace(setup)
    kept = workspace if setup.release.keeps_expert_workspace else 0
    # The layers have let go of their memory by the time the sampler runs, so only the larger counts.
    peak = max(_forward(setup) + workspace - kept, _sampler(setup) if last else 0, _encoder(setup, stage))
    return Overhead(
        peak + kept + LIBRARY_WORKSPACE_GIB * GIB, _runtime_gib(setup) * GIB, _graph_gib(setup, stage) * GIB
    )


def _sampler(setup: Setup) -> float:
    if setup.release.profiles_greedily(new_runner=setup.new_runner):
        per_logit = float(setup.width)  # The gathered copy.
    else:
        per_logit = SORTING_SAMPLER_BYTES_PER_LOGIT if setup.release.sorts_logits else SAMPLER_BYTES_PER_LOGIT
    logits = min(setup.sequences, setup.batch_tokens) * setup.architecture.vocabulary
    return logits * (setup.width + per_logit) + setup.batch_tokens * setup.architecture.hidden * setup.width


def _forward(setup: Setup) -> float:
    model, gpus = setup.architecture, setup.tensor_parallel
    widest = max((part.activation_width() for layer in model.layers for part in layer), default=0)
    elements = setup.batch_tokens * (widest / gpus + HIDDEN_COPIES * model.hidden)
    for latent in model.parts(LatentAttention)[:1]:
        # MLA sets aside room to expand a chunk of the context again.
        chunk = min(max(8 * setup.length, 64 * setup.sequences), 65536)
        elements += chunk * latent.heads / gpus * (latent.plain_size + latent.value_size)
    return elements * setup.width


def _expert_workspace(setup: Setup) -> float:
    for experts in setup.architecture.parts(Experts)[:1]:
        if setup.weight_format is MXFP4 and 9 <= setup.spec.compute_capability < 12:
            return 0  # Those kernels route and multiply in one call.
        hidden = experts.latent or setup.architecture.hidden
        width = experts.width / (1 if "--enable-expert-parallel" in setup.flags else setup.tensor_parallel)
        rows = setup.batch_tokens * setup.data_parallel * experts.active
        return rows * (max(width, hidden) + max((1 + experts.gated) * width, hidden)) * setup.width
    return 0


def _encoder(setup: Setup, stage: range) -> float:
    """The vision tower is profiled on as many patches as one batch can bring. Qwen allows very large images."""
    if not setup.sees_images or stage.start > 0:
        return 0
    width, mlp = setup.model.vision_widths
    tokens = max(setup.batch_tokens, 16384 if setup.architecture.config.family.startswith("qwen") else 0)
    return 4 * tokens * (mlp / setup.tensor_parallel + HIDDEN_COPIES * width) * setup.width


def _runtime_gib(setup: Setup) -> float:
    """Memory that torch does not count: kernels and, between linked GPUs, communication buffers."""
    if setup.spec.is_cpu:
        return RUNTIME_GIB["cpu"]
    if setup.pipeline_parallel > 1 and setup.tensor_parallel == 1:
        return RUNTIME_GIB["pipeline"]
    hopper = setup.spec.compute_capability >= 9
    alone = RUNTIME_GIB["hopper" if hopper else "older"]
    if setup.tensor_parallel == 1 or not setup.linked:
        return alone
    return alone + NVLINK_BUFFERS_GIB["fused" if hopper and setup.release.number >= (0, 17) else "plain"]


def _graph_gib(setup: Setup, stage: range) -> float:
    counted = setup.release.counts_graphs(new_runner=setup.new_runner)
    if not counted or "--enforce-eager" in setup.flags or setup.spec.is_cpu:
        return 0
    largest = 1024 if setup.architecture.config.family == "gpt_oss" else min(2 * setup.sequences, 512)
    return (GRAPH_POOL_GIB + GRAPH_GIB_PER_LAYER * len(stage)) * min(largest / 512, 1.6)
