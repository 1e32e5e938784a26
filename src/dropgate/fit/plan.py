"""The memory plan: the figures that vLLM will log, and whether it will start."""

import bisect
import math
from collections.abc import Sequence
from typing import Literal

from dropgate.findings import Finding, warn
from dropgate.fit.cache import Layout, layouts
from dropgate.fit.measured import MeasuredLayout
from dropgate.fit.obstacles import obstacles, unknowns
from dropgate.fit.overhead import overhead
from dropgate.fit.releases import CALIBRATED
from dropgate.fit.setup import Setup
from dropgate.fit.weights import weight_bytes
from dropgate.runtime.values import GIB, Frozen

Answer = Literal["fits", "marginal", "does-not-fit", "impossible"]
AnyLayout = Layout | MeasuredLayout
BYTES_PER_SCORED_LOGIT = 12
"""A prompt's logits, their float32 log-softmax, and the comparison that ranks them."""


class GpuMemory(Frozen):
    total_gib: float
    weights_gib: float
    activation_gib: float
    runtime_gib: float
    graphs_gib: float
    available_kv_gib: float
    """Below zero when the rest does not fit."""
    needed_kv_gib: float
    """For one request of the full length."""

    @property
    def spare_gib(self) -> float:
        return self.available_kv_gib - self.needed_kv_gib


class Plan(GpuMemory):
    """The memory figures are those of the GPU with least to spare."""

    fits: bool
    """The best guess, also where the answer is marginal."""
    answer: Answer
    error_gib: float
    estimate: bool
    """Something is not modelled, and the figures lean towards not fitting."""
    kv_tokens: int
    max_concurrency: float
    max_model_len: int
    largest_max_model_len: int
    safe_max_model_len: int
    """The largest that fits even if the plan is off by its whole error."""
    sequences: int
    scored_tokens: int
    """The longest run of tokens whose log-probabilities fit in the memory that vLLM leaves unreserved."""
    batch_tokens: int
    gpu: str
    cards: int
    precision: str
    stages: tuple[GpuMemory, ...]
    findings: tuple[Finding, ...]
    host: str = ""
    exact: bool = False
    """vLLM gave the weights and the cache's layout. Its own work beside them is an estimate either way."""
    attention_backend: str | None = None
    kernels: tuple[str, ...] = ()
    most_sequences: int | None = None
    """For a model with recurrent state: the `max_num_seqs` that starts even if the plan is off by its whole error."""

    @property
    def where(self) -> str:
        return f"{self.cards} x {self.gpu}" if self.cards > 1 else self.gpu


def make_plan(setup: Setup) -> Plan:
    findings = tuple(obstacles(setup))
    cache = _layouts(setup)
    stages = [_gpu_memory(setup, stage, layout) for stage, layout in zip(setup.stages(), cache, strict=True)]
    tightest = min(stages, key=lambda stage: stage.spare_gib)
    error_gib = _error_gib(setup, tightest)
    blocks = _blocks(stages, cache, 0)
    concurrency = blocks / max(cache[0].blocks_for(setup.length), 1)
    impossible = any(finding.ends_run for finding in findings)
    fits = tightest.spare_gib >= 0 and not impossible
    answer: Answer = "fits" if fits else "does-not-fit"
    if abs(tightest.spare_gib) < error_gib or (not fits and unknowns(setup) and not _surely_too_large(setup, tightest)):
        answer = "marginal"
    safe_blocks = _blocks(stages, cache, error_gib)
    most_sequences = max(safe_blocks or blocks, 1) if setup.block_a_sequence else None
    if fits and most_sequences and setup.sequences > most_sequences:
        message = f"vLLM needs a block of state for each of {setup.sequences:,} sequences, and gets about {blocks:,}."
        findings += (warn("too-many-sequences", message, f"Pass --max-num-seqs {most_sequences}, as a triage does."),)
    return Plan(
        **tightest.model_dump(),
        fits=fits,
        answer="impossible" if impossible else answer,
        error_gib=round(error_gib, 2),
        estimate=bool(unknowns(setup)),
        kv_tokens=_logged_tokens(setup, cache[0], blocks),
        max_concurrency=round(concurrency, 2),
        max_model_len=setup.length,
        largest_max_model_len=_largest_length(setup, cache[0], blocks),
        safe_max_model_len=_largest_length(setup, cache[0], safe_blocks),
        sequences=setup.sequences,
        scored_tokens=_scored_tokens(setup, tightest),
        batch_tokens=setup.batch_tokens,
        gpu=setup.gpu,
        cards=setup.cards,
        precision=setup.precision.name if setup.precision else f"{8 * setup.width}-bit",
        stages=tuple(stages),
        findings=findings,
        exact=setup.measured is not None and not unknowns(setup),
        most_sequences=most_sequences,
    )


def _layouts(setup: Setup) -> Sequence[AnyLayout]:
    if setup.measured is None:
        return layouts(setup)
    return [MeasuredLayout(size, setup.measured.request_blocks) for size in setup.measured.block_bytes]


def _gpu_memory(setup: Setup, stage: range, layout: AnyLayout) -> GpuMemory:
    weights, extra = weight_bytes(setup, stage), overhead(setup, stage)
    available = setup.spec.memory_gib * GIB * setup.utilization - weights - sum(extra)
    if asked := setup.flags.count("--kv-cache-memory-bytes"):  # It overrides the utilisation.
        available = min(asked, setup.spec.memory_gib * GIB * 0.99 - weights - sum(extra))
    return GpuMemory(
        total_gib=setup.spec.memory_gib,
        weights_gib=weights / GIB,
        activation_gib=extra.activation_bytes / GIB,
        runtime_gib=extra.runtime_bytes / GIB,
        graphs_gib=extra.graph_bytes / GIB,
        available_kv_gib=available / GIB,
        needed_kv_gib=layout.blocks_for(setup.length) * layout.block_bytes / GIB,
    )


def _blocks(stages: list[GpuMemory], cache: Sequence[AnyLayout], less_gib: float) -> int:
    """Every stage gets as many as the one with fewest."""
    each = [
        (s.available_kv_gib - less_gib) * GIB / c.block_bytes
        for s, c in zip(stages, cache, strict=True)
        if c.block_bytes
    ]
    return max(math.floor(min(each, default=0)), 0)


def _logged_tokens(setup: Setup, layout: AnyLayout, blocks: int) -> int:
    if not layout.blocks_for(setup.length):
        return 0
    if setup.release.reports_capacity or isinstance(layout, MeasuredLayout):
        return int(blocks / layout.blocks_for(setup.length) * setup.length)
    return blocks // len(layout.groups) * min(page.tokens for page in layout.groups)


def _largest_length(setup: Setup, layout: AnyLayout, blocks: int) -> int:
    return bisect.bisect_right(range(1, setup.max_length + 1), blocks, key=layout.blocks_for)


def _error_gib(setup: Setup, memory: GpuMemory) -> float:
    """Wide enough to hold the logged cases, and wider for releases and features of which there is no log."""
    seen = CALIBRATED[0] <= setup.release.number <= CALIBRATED[1] and not setup.sees_images
    modelled = memory.activation_gib + memory.runtime_gib + memory.graphs_gib
    error = 0.01 * memory.weights_gib + (0.15 if seen else 0.3) * modelled + 0.2
    if setup.measured and not setup.architecture.modelled:
        error += 1
    if unknowns(setup):
        error += (0.05 if setup.model.from_headers else 0.25) * memory.weights_gib + 2
    slack = memory.total_gib * 0.99 - memory.weights_gib - modelled - memory.available_kv_gib
    return max(error - slack, 0) if "--kv-cache-memory-bytes" in setup.flags else error


def _scored_tokens(setup: Setup, memory: GpuMemory) -> int:
    reserved = memory.weights_gib + memory.activation_gib + memory.runtime_gib + memory.graphs_gib
    unreserved_gib = memory.total_gib - reserved - max(memory.available_kv_gib, 0)
    return max(int(unreserved_gib / 2 * GIB / (setup.architecture.vocabulary * BYTES_PER_SCORED_LOGIT)), 0)


def _surely_too_large(setup: Setup, memory: GpuMemory) -> bool:
    """Weights read from headers are a fact, even where the rest is a guess."""
    may_shrink = setup.precision is None and "--quantization" in setup.flags
    return (setup.model.from_headers or setup.measured is not None) and memory.weights_gib / (
        4 if may_shrink else 1
    ) > memory.total_gib
