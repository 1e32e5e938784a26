"""The table of quantisation: the number formats, and the schemes that dropgate can convert to and verify."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

GROUP, MX_GROUP, BLOCK = 16, 32, 128
"""How many weights share a scale: in NVFP4, in the MX formats, and along each side of an FP8 block."""


@dataclass(frozen=True)
class Format:
    name: str
    least_capability: float
    """The compute capability from which vLLM runs it: as weights only, through Marlin, where the arithmetic lacks."""
    native_capability: float = 0
    """From which a GPU has its arithmetic, for the formats where dropgate tells the two apart."""
    bits: float | None = None
    """Of a weight with its share of the scales, where the format alone settles that."""
    compressed_as: str = ""
    """compressed-tensors' name, for the formats that dropgate converts to."""


FP8 = Format("fp8", 7.5, native_capability=8.9, bits=8.0, compressed_as="float-quantized")
NVFP4 = Format("nvfp4", 7.5, native_capability=10, bits=4 + 8 / GROUP, compressed_as="nvfp4-pack-quantized")
MXFP4 = Format("mxfp4", 8.0, bits=4 + 8 / MX_GROUP)
MXFP8 = Format("mxfp8", 8.0)
INT = Format("int", 7.5)
FORMATS = {each.name: each for each in (FP8, NVFP4, MXFP4, MXFP8, INT)}
MODELOPT_FORMATS = {"FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
"""By ModelOpt's `quant_algo`."""


@dataclass(frozen=True)
class Scheme:
    format: Format
    arguments: Mapping[str, Mapping[str, Any]]
    """As a group of compressed-tensors' config has them."""
    width_step: int = 1
    """A matrix's input width must be a multiple of this."""
    global_scales: tuple[str, ...] = ()
    """The tensors of one number that stand beside each matrix."""

    @property
    def calibrates_inputs(self) -> bool:
        return "input_global_scale" in self.global_scales


_FP4 = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": GROUP}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
SCHEMES = {
    "NVFP4": Scheme(
        NVFP4,
        {"weights": _FP4, "input_activations": _FP4 | {"dynamic": "local"}},
        width_step=GROUP,
        global_scales=("weight_global_scale", "input_global_scale"),
    ),
    "NVFP4A16": Scheme(NVFP4, {"weights": _FP4}, width_step=GROUP, global_scales=("weight_global_scale",)),
    "FP8_DYNAMIC": Scheme(
        FP8,
        {
            "weights": _FP8 | {"strategy": "channel"},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        },
    ),
    "FP8_BLOCK": Scheme(
        FP8,
        {
            "weights": _FP8 | {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
            "input_activations": _FP8 | {"strategy": "group", "group_size": BLOCK, "dynamic": True},
        },
        width_step=BLOCK,
    ),
}
"""By llm-compressor's names, which are in stored keys. The narrowest comes first."""
FALLBACK_SCHEME = "FP8_DYNAMIC"
"""For the layers that a mixed recipe keeps out of NVFP4."""
TARGET_FORMATS = tuple(dict.fromkeys(scheme.format.name for scheme in SCHEMES.values()))


def scheme_name(group: Mapping[str, Any]) -> str:
    """Of a scheme that is written out."""

    def agrees(written: Mapping[str, Any] | None, wanted: Mapping[str, Any] | None) -> bool:
        if not (written and wanted):
            return not (written or wanted)
        return all({"symmetric": True, **written}.get(key) == value for key, value in wanted.items())

    sides = ("weights", "input_activations", "output_activations")
    named = (n for n, known in SCHEMES.items() if all(agrees(group.get(s), known.arguments.get(s)) for s in sides))
    return next(named, f"of the targets {', '.join(group['targets'])}")
