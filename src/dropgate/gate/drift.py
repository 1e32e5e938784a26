"""How far two models' next-token distributions lie apart on the same text. It sees what scores are too coarse to."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from dropgate.findings import Finding, block, hold
from dropgate.runtime.values import Frozen

Part = Literal["prefill", "decode", "full-context"]
TOP = 20
"""The most log-probabilities that vLLM gives for a position."""
ROUNDING_KL = 0.003
"""About three times what bfloat16 costs against float32."""
NOISE_FACTOR = 3
FAR_PAST = 3
TINY = 1e-7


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


class WeighedDrift(Drift):
    part: Part
    noise_kl: float
    threshold_kl: float


class Divergence(Frozen):
    """One prompt, at the place where the two sides differ most."""

    part: Part
    prompt: str
    kl: float
    after: str
    was: str
    now: str


def weigh(
    parts: Mapping[Part, Drift], noise: Mapping[Part, float], allowed_kl: float | None
) -> tuple[WeighedDrift, ...]:
    return tuple(
        WeighedDrift(
            **drift.model_dump(),
            part=part,
            noise_kl=noise.get(part, 0),
            threshold_kl=max(ROUNDING_KL, NOISE_FACTOR * noise.get(part, 0), allowed_kl or 0),
        )
        for part, drift in parts.items()
    )


def judge_drift(parts: Sequence[WeighedDrift], when: str = "") -> Iterator[Finding]:
    """The same weights should give the same distribution, so it makes no difference which way likelihood moves."""
    worst = max(parts, key=lambda part: part.kl / part.threshold_kl)
    message = (
        f"Its distributions have drifted{when}: a KL of {worst.kl:.4f} from the old stack's ({worst.part}), with "
        f"{worst.top1_agreement:.1%} top-1 agreement; noise and rounding explain {worst.threshold_kl:.4f}."
    )
    fix = "Read the prompts that diverged. If the change is lossy on purpose, set the slot's policy.max_drift_kl."
    if worst.kl > FAR_PAST * worst.threshold_kl:
        yield block("drift", message, fix)
    elif worst.kl > worst.threshold_kl:
        yield hold("drift", message, fix)


def worst_place(reference: Trace, other: Trace) -> tuple[int, int, int]:
    """Its index, and each side's likeliest token there. A place where those differ comes first."""
    pairs = list(zip(reference.logprobs, other.logprobs, strict=True))
    place = max(range(len(pairs)), key=lambda n: (len({*map(_likeliest, pairs[n])}), _divergence(*pairs[n])))
    return place, _likeliest(pairs[place][0]), _likeliest(pairs[place][1])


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
    """The least KL that the two lists allow. A token that `other` leaves out is no likelier than the last it ranks."""
    pairs = [(math.exp(reference[token]), math.exp(other[token])) for token in reference.keys() & other.keys()]
    rest, other_rest = (max(1 - sum(pair[side] for pair in pairs), TINY) for side in (0, 1))
    most = math.exp(sorted(other.values(), reverse=True)[:TOP][-1])
    for share in sorted((math.exp(reference[token]) for token in reference.keys() - other.keys()), reverse=True):
        if share / rest * other_rest > most:  # Its proportional part of the rest would be more than it can have.
            pairs.append((share, most))
            rest, other_rest = max(rest - share, TINY), max(other_rest - most, TINY)
    pairs.append((rest, other_rest))
    return max(sum(ours * math.log(ours / max(theirs, 1e-300)) for ours, theirs in pairs if ours), 0.0)
