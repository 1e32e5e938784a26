"""Figures that vLLM itself gave in a dry boot. A plan takes them in place of its own."""

import bisect
import math
from dataclasses import dataclass

from dropgate.runtime.values import Frozen


class Measured(Frozen):
    weights_bytes: tuple[int, ...]
    """On one GPU of each pipeline stage, as is `block_bytes`."""
    block_bytes: tuple[int, ...]
    request_blocks: dict[int, int]
    """By a request's length, in order: the length asked for, the longest allowed, and steps of about 9%."""
    block_a_sequence: bool
    """vLLM refuses to start with fewer blocks than `max_num_seqs`."""
    length: int
    sequences: int
    batch_tokens: int

    @property
    def max_length(self) -> int:
        return max(self.request_blocks)


@dataclass(frozen=True)
class MeasuredLayout:
    block_bytes: float
    request_blocks: dict[int, int]

    def blocks_for(self, length: int) -> int:
        lengths = list(self.request_blocks)
        place = min(max(bisect.bisect_left(lengths, length), 1), len(lengths) - 1)
        below, above = lengths[place - 1], lengths[place]
        fewer, more = self.request_blocks[below], self.request_blocks[above]
        return fewer + math.ceil((more - fewer) * (length - below) / (above - below))
