"""Why a checkpoint cannot be converted rightly, from its headers alone."""

import re
from collections.abc import Iterator, Sequence

from dropgate.checkpoint.config import ModelConfig
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.schemes import NVFP4, SCHEMES
from dropgate.conversion.layout import Layout
from dropgate.conversion.matrices import FLOATS, Plain, units
from dropgate.conversion.recipe import Recipe, is_ignored, module_of
from dropgate.findings import Finding, block, some

SPLIT_BY_INPUT = re.compile(r"(o_proj|down_proj|w2|dense)$")
LOADED_STACKED = ("llama4", "qwen3_vl_moe")
"""transformers reads these families' experts from stacks only."""


def is_convertible(source: Checkpoint, recipe: Recipe) -> bool:
    """It is unquantised, or it is to become NVFP4 and is in FP8 with scales that can be read."""
    plain = Plain(source)
    if not plain.declared.written:
        return True
    matrices = (tensor for tensor in plain.tensors.values() if len(tensor.shape) > 1)
    return recipe.format is NVFP4 and bool(plain.scales) and all(tensor.dtype in FLOATS.values() for tensor in matrices)


def obstacles(source: Checkpoint, recipe: Recipe, ignore: Sequence[str], gpus: int) -> Iterator[Finding]:
    layout = Layout(source, recipe, ignore)
    for reason, fix in (*_unreadable(layout), *_unfit(layout)):
        yield block("cannot-convert", reason, fix)
    yield from check_widths(source, recipe, ignore, gpus)


def check_widths(source: Checkpoint, recipe: Recipe, ignore: Sequence[str], gpus: int) -> Iterator[Finding]:
    layout = Layout(source, recipe, ignore)
    for scheme, step in ((name, each.width_step) for name, each in SCHEMES.items() if each.width_step > 1):
        odd = [
            f"{module} ({matrix.shape[1]}{f' over {gpus} GPUs' if split and gpus > 1 else ''})"
            for module, matrix in layout.plain.matrices.items()
            for split in [SPLIT_BY_INPUT.search(module)]
            if layout.scheme_of(module) == scheme and matrix.shape[1] % (step * (gpus if split else 1))
        ]
        if odd:
            message = f"{scheme} needs input widths that are multiples of {step} on each GPU: {some(odd, 2)}."
            yield block("cannot-convert", message, "Use fp8, fewer GPUs, or a recipe that ignores those layers.")


def _unreadable(layout: Layout) -> Iterator[tuple[str, str]]:
    plain, family = layout.plain, ModelConfig(layout.source.config).family
    stacked = [
        name
        for name, tensor in plain.others.items()
        if len(tensor.shape) > 1 and "bias" not in name and re.search("experts|moe", name)
        if not is_ignored(module_of(name), layout.ignore)
    ]
    if stacked:
        message = f"Its experts are stored in a form that dropgate cannot take apart: {some(stacked, 2)}."
        yield message, "Triage it as it is, or a quantised release by its publisher."
    apart = any(".experts." in module and matrix.expert is None for module, matrix in plain.matrices.items())
    if layout.recipe.calibrated and apart and family.startswith(LOADED_STACKED):
        message = "Its experts are stored one by one, which transformers cannot load for this family to calibrate it."
        yield message, "Use nvfp4a16, or convert the release whose experts are stacked."


def _unfit(layout: Layout) -> Iterator[tuple[str, str]]:
    recipe = layout.recipe
    if layout.source.tensors and not layout.groups:
        yield f"The recipe {recipe.name} targets none of its layers.", "Check the recipe's targets and ignore list."
    if split := [names[0] for names in units(layout.plain.matrices) if len({*map(layout.groups.get, names)}) > 1]:
        message = (
            f"vLLM runs these as one with their neighbours, and the recipe treats the parts unlike: {some(split)}."
        )
        yield message, "Give q, k and v one scheme, and so gate and up, and all of a layer's experts."
