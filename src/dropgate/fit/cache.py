"""vLLM's KV cache layout (`v1/core/kv_cache_utils.py`): layers in equal groups, drawing on one pool of blocks."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from dropgate.fit.layers import Attention, LatentAttention, Part, Recurrent
from dropgate.fit.setup import WIDTHS, Setup


@dataclass(frozen=True)
class Page:
    """What one layer keeps in one block."""

    kind: Literal["full", "sliding", "chunked", "state"]
    size_bytes: float
    tokens: int
    window: int = 0


@dataclass(frozen=True)
class Layout:
    """On one GPU."""

    block_bytes: float
    groups: tuple[Page, ...]
    tokens_in_flight: int
    state_pages: int

    def blocks_for(self, length: int) -> int:
        """That one request of this length may hold at once."""
        return sum(self._blocks(page, length) for page in self.groups)

    def _blocks(self, page: Page, length: int) -> int:
        if page.kind == "state":
            return self.state_pages
        if page.kind == "sliding":  # One more, since a window need not start at a block's edge.
            return math.ceil(min(page.window - 1 + self.tokens_in_flight, length) / page.tokens) + 1
        if page.kind == "chunked":
            return math.ceil(min(page.window + self.tokens_in_flight, length) / page.tokens)
        return math.ceil(length / page.tokens)


def layouts(setup: Setup) -> list[Layout]:
    """One for each pipeline stage. Groups are formed over the whole model, and each stage has its layers of them."""
    groups = _groups(setup, _pages(setup))
    cached = "--enable-prefix-caching" in setup.flags or setup.release.caches_hybrid_prefixes
    mamba = setup.architecture.config.family == "nemotron_h"
    third = setup.release.checkpoints_mamba_prefill if mamba else setup.release.checkpoints_delta_prefill
    state_pages = 2 + third if cached and "--no-enable-prefix-caching" not in setup.flags else 1
    found = []
    for stage in setup.stages():
        sizes = [sum(page.size_bytes for layer, page in group if layer in stage) for group in groups]
        kinds = tuple(group[0][1] for group in groups)
        found.append(Layout(max(sizes, default=0), kinds, _tokens_in_flight(setup), state_pages))
    return found


def _tokens_in_flight(setup: Setup) -> int:
    if not setup.release.counts_queued_batches:
        return setup.batch_tokens
    overlapped = not setup.spec.is_cpu and "--no-async-scheduling" not in setup.flags
    return setup.batch_tokens * (setup.pipeline_parallel + overlapped)


def _pages(setup: Setup) -> list[tuple[int, Page]]:
    model = setup.architecture
    on_cpu = 16 if model.parts(LatentAttention) else 128
    tokens = setup.flags.count("--block-size") or (on_cpu if setup.spec.is_cpu else setup.release.block_tokens)
    parts = [(index, part) for index, layer in enumerate(model.layers) for part in layer]
    state = max((_state_bytes(setup, part) for part in model.parts(Recurrent)), default=0)
    per_token = max((_token_bytes(setup, part) for _, part in parts), default=0)
    if state and per_token:
        # A block of attention grows until a whole state fits in its place.
        tokens *= math.ceil(state / (tokens * per_token))
        state = tokens * per_token
    pages = []
    for index, part in parts:
        if isinstance(part, Recurrent):
            pages.append((index, Page("state", state, tokens)))
        elif size := _token_bytes(setup, part) * tokens:
            window = part.window or 0 if isinstance(part, Attention) else 0
            kind: Literal["sliding", "chunked"] = "chunked" if getattr(part, "chunked", False) else "sliding"
            windowed = window and "--disable-hybrid-kv-cache-manager" not in setup.flags
            pages.append((index, Page(kind, size, tokens, window) if windowed else Page("full", size, tokens)))
    return pages


def _token_bytes(setup: Setup, part: Part) -> float:
    if isinstance(part, LatentAttention):
        index = part.index_size + 4 if part.index_size else 0  # In FP8, with its scale.
        return (part.kv_rank + part.rope_size) * setup.cache_width + index
    if isinstance(part, Attention) and not part.shares_cache:
        return 2 * max(part.kv_heads // setup.tensor_parallel, 1) * part.head_size * setup.cache_width
    return 0


def _state_bytes(setup: Setup, part: Recurrent) -> float:
    config = setup.architecture.config
    declared = config.text.get("mamba_ssm_dtype")
    if config.family == "nemotron_h" and setup.release.nemotron_state_is_float32:
        declared = config.text.get("mamba_ssm_cache_dtype") or "float32"
    dtype = (setup.flags.text("--mamba-ssm-cache-dtype") or "auto").replace("auto", str(declared))
    gpus = setup.tensor_parallel
    convolution = part.conv_width(gpus) * (part.conv_kernel - 1) * setup.width
    return convolution + part.heads / gpus * part.head_size * part.state_size * WIDTHS.get(dtype, setup.width)


def _groups(setup: Setup, pages: list[tuple[int, Page]]) -> list[list[tuple[int, Page]]]:
    if len({(page.kind, page.window) for _, page in pages}) <= 1:
        return [pages] if pages else []
    largest = max(page.size_bytes for _, page in pages)
    kinds = defaultdict(list)
    for layer, page in pages:
        tokens = page.tokens * int(largest // page.size_bytes) if largest % page.size_bytes == 0 else page.tokens
        widened = replace(page, size_bytes=largest, tokens=tokens)
        kinds[widened].append((layer, widened))
    fewest, most = min(map(len, kinds.values())), max(map(len, kinds.values()))
    size = most if most < fewest * setup.release.group_slack else fewest
    return [
        same[start::count]
        for same in kinds.values()
        for count in [math.ceil(len(same) / size)]
        for start in range(count)
    ]
