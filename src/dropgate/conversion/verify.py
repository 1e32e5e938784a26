"""Is a conversion's output what was asked for? NVFP4 goes wrong quietly."""

import filecmp
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from dropgate.checkpoint.config import ModelConfig
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.scan import scan
from dropgate.checks.quantisation import QuantisedLayers, check_quantisation
from dropgate.config.flags import Flags
from dropgate.conversion.layout import REWRITTEN, Layout
from dropgate.conversion.recipe import Recipe, is_ignored, module_of
from dropgate.conversion.values import strays
from dropgate.findings import Finding, block, some
from dropgate.fit.inventory import DRAFT, LAYER

SIZE_TOLERANCE = 0.02


def to_quantise(source: Checkpoint, ignore: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The linear layers and stacked experts, with their shapes."""
    return {
        module_of(name): tensor.shape
        for name, tensor in source.tensors.items()
        if len(tensor.shape) > 1 and "bias" not in name and not is_ignored(module_of(name), ignore)
        if name.endswith(".weight") or ".experts." in name
    }


@dataclass(frozen=True)
class ConversionOutput:
    source: Checkpoint
    output: Checkpoint
    recipe: Recipe
    ignore: Sequence[str]

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.source, self.recipe, self.ignore)

    @property
    def packed(self) -> list[str]:
        tensors = self.output.tensors.items()
        return [
            name.rpartition(".")[0]
            for name, t in tensors
            if name.endswith("_packed") or (name.endswith(".weight") and t.dtype == "F8_E4M3")
        ]


def packed_or_ignored(facts: ConversionOutput) -> Iterator[Finding]:
    declared = facts.output.config.get("quantization_config", {}).get("ignore") or []
    packed = set(facts.packed)
    # What we leave alone may be absent from the declared list only if it is no linear layer, as embeddings are not.
    not_linear = [pattern for pattern in facts.ignore if re.search(r"embed|conv1d|gate\$|router", pattern)]
    neither = [
        module
        for module in to_quantise(facts.output, [*declared, *not_linear])
        if module not in packed
        and facts.recipe.group_of(module, own_ignore=False) is not None
        and not re.search(r"_(scale|packed)$", module)
        and LAYER.search(module)
        and not DRAFT.search(module)
    ]
    if neither:
        yield block("conversion-incomplete", f"Neither packed nor in the ignore list: {some(neither)}.")
    if touched := sorted(module for module in packed if is_ignored(module, [*facts.ignore, *declared])):
        yield block("conversion-overreach", f"Packed, though they should have been left alone: {some(touched)}.")


def scales_sound(facts: ConversionOutput) -> Iterator[Finding]:
    """By the checks that anyone's checkpoint gets. In our own, what would be a doubt is a flaw."""
    config = ModelConfig(facts.output.config)
    layout = check_quantisation(QuantisedLayers(facts.output, config, Flags(), None, known=True))
    for finding in (*layout, *scan(facts.output).findings):
        if finding.code == "fused-scales-differ":
            yield block("conversion-fused-scales", finding.message)
        elif finding.ends_run and not any(packed_or_ignored(facts)):
            yield block("conversion-scales", finding.message)


def files_kept(facts: ConversionOutput) -> Iterator[Finding]:
    names = {*facts.source.source.metadata_files(), *facts.output.source.metadata_files()} - {*REWRITTEN}
    same, _, _ = filecmp.cmpfiles(facts.source.folder, facts.output.folder, sorted(names), shallow=False)
    if changed := sorted(names - {*same}):
        yield block("conversion-changed-files", f"These differ from the source's: {some(changed)}.")
    if private := [
        name for name in (".", *facts.output.files) if not (facts.output.folder / name).stat().st_mode & stat.S_IROTH
    ]:
        yield block("conversion-unreadable", f"Another user cannot read {some(private)}.")


def size_as_predicted(facts: ConversionOutput) -> Iterator[Finding]:
    expected = facts.layout.size_bytes
    actual = sum(tensor.size_bytes for tensor in facts.output.tensors.values())
    if not -SIZE_TOLERANCE <= actual / expected - 1 <= SIZE_TOLERANCE + facts.recipe.extra_percent / 100:
        yield block("conversion-size", f"The weights have {actual:,} bytes, and should have about {expected:,.0f}.")


def nothing_lost(facts: ConversionOutput) -> Iterator[Finding]:
    """A recipe that changes more than its layers is saved by transformers, under names of its own choosing."""
    plain, made = facts.layout.plain, facts.output.tensors
    lost = [name for name in plain.others if name not in made]
    lost += [module for module in plain.matrices if not made.keys() & {f"{module}.weight", f"{module}.weight_packed"}]
    if not facts.recipe.only_quantises:
        lost = [name for name in lost if (layer := LAYER.search(name)) and not any(layer[0] in each for each in made)]
    if lost:
        yield block("conversion-lost", f"The source has these, and the output does not: {some(lost)}.")


def values_kept(facts: ConversionOutput) -> Iterator[Finding]:
    if facts.recipe.only_quantises and (wrong := list(strays(facts.layout, facts.output))):
        yield block("conversion-values", f"Unpacked, these are not the source's weights: {some(wrong)}.")


CHECKS: tuple[Callable[[ConversionOutput], Iterator[Finding]], ...] = (
    packed_or_ignored,
    scales_sound,
    files_kept,
    size_as_predicted,
)


def verify(facts: ConversionOutput) -> list[Finding]:
    """Values can be compared only where all else is in order."""
    return [finding for check in CHECKS for finding in check(facts)] or [*nothing_lost(facts)] or [*values_kept(facts)]
