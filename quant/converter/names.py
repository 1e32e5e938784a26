"""Which of the loaded model's layers is which of the checkpoint's.

transformers renames, splits and transposes as it loads, so layers are told by their values. That also shows that
dropgate reads each matrix the way round that the model uses it.
"""

import math
from collections import defaultdict
from difflib import SequenceMatcher

import torch

from converter.job import Job

MOST_UNKNOWN = 0.01
"""The share of the weights to quantise that may be no linear layer of the model."""


def layers_of(job: Job) -> dict[str, torch.nn.Linear]:
    """By the checkpoint's names. A matrix that is no linear layer of the model is left out."""
    alike = defaultdict(list)
    for name, module in job.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            alike[_mark(module.weight)].append((name, module))
    layers = {}
    for wanted in job.source.matrices:
        if found := alike[_mark(job.source.matrix(wanted).to(job.model.dtype))]:
            if len(found) > 1:  # Experts may be copies of one another.
                found.sort(key=lambda pair: -SequenceMatcher(None, pair[0], wanted).ratio())
            layers[wanted] = found[0][1]
    sizes = {name: math.prod(job.source.matrices[name]["shape"]) for name in job.groups}
    if sum(sizes[name] for name in sizes.keys() - layers.keys()) > MOST_UNKNOWN * sum(sizes.values()):
        unknown = min(sizes.keys() - layers.keys())
        raise ValueError(f"transformers does not load {unknown} and others as they are stored")
    return layers


def _mark(weight: torch.Tensor) -> tuple[float, ...]:
    rows, columns = weight.shape
    return (rows, columns, *weight[:: -(-rows // 7), :: -(-columns // 7)].flatten().tolist())
