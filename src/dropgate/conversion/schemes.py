"""The schemes whose output dropgate can plan and verify, by llm-compressor's names for them."""

import math
from collections.abc import Mapping
from typing import Any

from dropgate.checkpoint.headers import Tensor

GROUP, BLOCK = 16, 128
FP4 = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": GROUP}
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
ARGUMENTS: dict[str, dict[str, dict[str, Any]]] = {
    "NVFP4": {"weights": FP4, "input_activations": FP4 | {"dynamic": "local"}},
    "NVFP4A16": {"weights": FP4},
    "FP8_DYNAMIC": {
        "weights": FP8 | {"strategy": "channel"},
        "input_activations": FP8 | {"strategy": "token", "dynamic": True},
    },
    "FP8_BLOCK": {
        "weights": FP8 | {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
        "input_activations": FP8 | {"strategy": "group", "group_size": BLOCK, "dynamic": True},
    },
}
SCHEMES = {name: "nvfp4" if name.startswith("NVFP4") else "fp8" for name in ARGUMENTS}
FORMATS = {"nvfp4": "nvfp4-pack-quantized", "fp8": "float-quantized"}


def name_of(group: Mapping[str, Any]) -> str:
    """Of a scheme that is written out."""

    def agrees(written: Mapping[str, Any] | None, wanted: Mapping[str, Any] | None) -> bool:
        if not (written and wanted):
            return not (written or wanted)
        return all({"symmetric": True, **written}.get(key) == value for key, value in wanted.items())

    sides = ("weights", "input_activations", "output_activations")
    named = (name for name, known in ARGUMENTS.items() if all(agrees(group.get(s), known.get(s)) for s in sides))
    return next(named, f"of the targets {', '.join(group['targets'])}")


def stored_as(scheme: str | None, weight: Tensor) -> dict[str, Tensor]:
    """The tensors that stand for one matrix."""
    rows, columns = weight.shape
    if scheme is None:
        return {"weight": weight}
    if SCHEMES[scheme] == "fp8":
        scales = (math.ceil(rows / BLOCK), math.ceil(columns / BLOCK)) if scheme == "FP8_BLOCK" else (rows, 1)
        return {"weight": Tensor("F8_E4M3", weight.shape), "weight_scale": Tensor(weight.dtype, scales)}
    globals_ = ["weight_global_scale", *["input_global_scale"] * (scheme == "NVFP4")]
    return {
        "weight_packed": Tensor("U8", (rows, columns // 2)),
        "weight_scale": Tensor("F8_E4M3", (rows, columns // GROUP)),
        **dict.fromkeys(globals_, Tensor("F32", (1,))),
    }
