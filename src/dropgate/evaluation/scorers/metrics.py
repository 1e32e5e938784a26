"""lm-eval's per-item metric values, as numbers whose weighted mean is its score."""

import math
from numbers import Real

import numpy as np

LIKELIHOOD = "bits_per_byte"
LOWER_IS_BETTER = (LIKELIHOOD, "brier_score", "ter", "wer", "cer", "pct_stereotype", "likelihood_diff")
NOT_A_MEAN = ("perplexity", "word_perplexity", "byte_perplexity")


def is_unparsed(filtered: object) -> bool:
    """lm-eval's filters put this in the place of a reply in which they find nothing."""
    return filtered in (["[invalid]"], [["[invalid]"]])


def value_and_weight(metric: str, raw: object) -> tuple[float, float] | None:
    """None for a metric that exists only over a whole corpus, such as BLEU, and so cannot be paired."""
    if (
        metric == LIKELIHOOD
        and isinstance(raw, list | tuple)
        and [isinstance(part, Real) for part in raw] == [True] * 2
    ):
        logprob, size_bytes = raw
        return (-logprob / size_bytes / math.log(2), size_bytes) if size_bytes else (0.0, 0.0)
    if metric in NOT_A_MEAN:
        return None
    if isinstance(raw, Real | np.bool_):
        return float(raw), 1.0
    if isinstance(raw, list) and raw and all(isinstance(part, bool) for part in raw):
        return sum(raw) / len(raw), len(raw)
    return None
