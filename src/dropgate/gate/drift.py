"""How far two models' next-token distributions lie apart on the same text. It sees what scores are too coarse to."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from dropgate.values import Frozen

Part = Literal["prefill", "decode", "full-context"]
TOP = 20
"""The most log-probabilities that vLLM gives for a position."""


class Trace(Frozen):
    """One model on a fixed text."""

    tokens: tuple[int, ...]
    logprobs: tuple[dict[int, float], ...]
    """For each token: the likeliest few in its place, and itself."""


class Drift(Frozen):
    top1_agreement: float
    kl: float
    """Nats a token. Tokens that either side leaves out are lumped together, so the true figure is no smaller."""
    likelihood_lost: float
    tokens: int


def joined(traces: Iterable[Trace]) -> Trace:
    parts = list(traces)
    tokens = tuple(token for part in parts for token in part.tokens)
    return Trace(tokens=tokens, logprobs=tuple(place for part in parts for place in part.logprobs))


def measure_drift(reference: Trace, other: Trace) -> Drift:
    if reference.tokens != other.tokens:
        raise ValueError("drift needs the same tokens on both sides")
    places: Sequence[tuple[int, dict[int, float], dict[int, float]]]
    places = list(zip(reference.tokens, reference.logprobs, other.logprobs, strict=True))
    return Drift(
        top1_agreement=statistics.fmean(_likeliest(ours) == _likeliest(theirs) for _, ours, theirs in places),
        kl=statistics.fmean(_divergence(ours, theirs) for _, ours, theirs in places),
        likelihood_lost=statistics.fmean(_of(ours, token) - _of(theirs, token) for token, ours, theirs in places),
        tokens=len(places),
    )


def _of(logprobs: Mapping[int, float], token: int) -> float:
    """A token that is not listed is no likelier than the last that is."""
    return logprobs.get(token, min(logprobs.values()))


def _likeliest(logprobs: Mapping[int, float]) -> int:
    return max(sorted(logprobs), key=logprobs.__getitem__)


def _divergence(reference: Mapping[int, float], other: Mapping[int, float]) -> float:
    shared = reference.keys() & other.keys()
    rest, other_rest = (max(1 - sum(math.exp(side[token]) for token in shared), 1e-7) for side in (reference, other))
    listed = sum(math.exp(reference[token]) * (reference[token] - other[token]) for token in shared)
    return max(listed + rest * math.log(rest / other_rest), 0.0)
