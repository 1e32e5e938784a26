"""The observer `imatrix_exact`: for each block of 16 weights, the FP8 scale that leaves the least error in the output.

llm-compressor's own searches try over a hundred real-valued scales, and round the best to FP8 afterwards, by up to 6%.
This one tries only scales that can be stored, so that the error it weighs is the one that is served.
"""

from typing import Any

import torch
from llmcompressor.observers import Observer
from llmcompressor.observers.imatrix import IMatrixMSEObserver

STEPS = (-2, -1, 1, 2, 3, 4, 5, 6)
"""Along FP8's values from the usual scale, which puts a block's largest weight at 6. They put it from 7 to 3.5."""
LARGEST_CODE = 0x7E


class ExactObserver(IMatrixMSEObserver):  # type: ignore[misc]
    def update_statistics_from_observed(self, observed: torch.Tensor) -> None:
        self.min_vals, self.max_vals = observed.amin((0, -1)), observed.amax((0, -1))
        self._seen = observed, self._prepare_importance(observed)

    def get_qparams(self) -> dict[str, Any]:
        (weights, importance), found = self.__dict__.pop("_seen"), super().get_qparams()
        if found["global_scale"] is not None:
            best = _searched(weights.float() * found["global_scale"], found["scale"], importance)
            found["scale"] = best.to(found["scale"].dtype)
        return dict(found)


def _searched(blocks: torch.Tensor, usual: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
    sizes, codes = blocks.abs(), usual.to(torch.float8_e4m3fn).view(torch.uint8).int()

    def error(scale: torch.Tensor) -> torch.Tensor:
        scaled = sizes / scale.unsqueeze(-1)
        # FP4's values lie 0.5 apart below 2, 1 apart below 4, and then 2 apart up to 6.
        step = torch.where(scaled < 2, 0.5, torch.where(scaled < 4, 1.0, 2.0))
        missed = (scaled / step).round_().mul_(step).clamp_(max=6).sub_(scaled).square_()
        return (missed if importance is None else missed.mul_(importance)).sum((0, -1)) * scale.square()

    best = usual.float()
    least = error(best)
    for away in STEPS:
        scale = (codes + away).clamp(1, LARGEST_CODE).to(torch.uint8).view(torch.float8_e4m3fn).float()
        tried = error(scale)
        best, least = torch.where(tried < least, scale, best), torch.minimum(tried, least)
    return best


def register() -> None:
    Observer.register("imatrix_exact")(ExactObserver)
