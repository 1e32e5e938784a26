"""What a conversion should give, worked out before it is made, so that vLLM can be asked about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dropgate.checkpoint.headers import Shard, Tensor
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.quantisation import MODELOPT_FILE
from dropgate.checkpoint.source import INDEX
from dropgate.config.schemes import BLOCK, FALLBACK_SCHEME, FP8, GROUP, SCHEMES
from dropgate.conversion.matrices import STACK, Plain, units
from dropgate.conversion.mixing import Sensitivity, Unit, choose, stand_in, target_of
from dropgate.conversion.recipe import Recipe, is_ignored
from dropgate.fit.inventory import LAYER

REWRITTEN = ("config.json", INDEX, MODELOPT_FILE)


@dataclass(frozen=True)
class Layout:
    source: Checkpoint
    recipe: Recipe
    ignore: Sequence[str]

    @cached_property
    def plain(self) -> Plain:
        """Experts stay stacked where the list leaves their whole layer alone, as it does a draft layer."""
        stacks = (match[1] for name in self.source.tensors if (match := STACK.fullmatch(name)))
        return Plain(self.source, frozenset(s for s in stacks if is_ignored(f"{s.rpartition('.')[0]}.?", self.ignore)))

    @cached_property
    def groups(self) -> dict[str, int]:
        """For each matrix to quantise, which of the recipe's groups it is in."""
        chosen = {m: self.recipe.group_of(m) for m in self.plain.matrices if not is_ignored(m, self.ignore)}
        return {module: number for module, number in chosen.items() if number is not None}

    @property
    def declared_ignore(self) -> list[str]:
        """With what one of several modifiers leaves alone, which vLLM would otherwise take for quantised."""
        left = (m for m in self.plain.matrices if m not in self.groups and not is_ignored(m, self.ignore))
        return [*self.ignore, *(m for m in left if self.recipe.group_of(m, own_ignore=False) is not None)]

    def scheme_of(self, module: str) -> str | None:
        return self.recipe.groups[self.groups[module]].scheme if module in self.groups else None

    def weight_of(self, module: str) -> Tensor:
        matrix = self.plain.matrices[module]
        return Tensor(self.plain.tensors[matrix.tensor].dtype, matrix.shape)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.plain.others | {
            f"{module}.{part}": tensor
            for module in self.plain.matrices
            for part, tensor in stored_as(self.scheme_of(module), self.weight_of(module)).items()
        }

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors.values())

    def mixed(self, measured: Sensitivity | None = None) -> "Layout":
        """With the recipe's budget spent. Before anything is measured, on layers of every kind."""
        if not self.recipe.extra_percent:
            return self
        every = [self._unit(modules) for modules in units(self.groups) if LAYER.search(modules[0])]
        budget_bytes = self.size_bytes * self.recipe.extra_percent / 100
        kept = choose(every, measured or stand_in(every), budget_bytes)
        in_fp8, as_they_are = ([target_of(unit) for unit in each] for each in kept)
        all_of_it = sum(len(unit.modules) for each in kept for unit in each) == len(self.groups)
        recipe = self.recipe.keeping(in_fp8, as_they_are, all_of_it=all_of_it)
        return Layout(self.source, recipe, [*self.ignore, *as_they_are])

    def _unit(self, modules: list[str]) -> Unit:
        def size(scheme: str | None) -> int:
            return sum(t.size_bytes for module in modules for t in stored_as(scheme, self.weight_of(module)).values())

        return Unit(tuple(modules), size(self.recipe.scheme), size(FALLBACK_SCHEME), size(None))


def stored_as(scheme_name: str | None, weight: Tensor) -> dict[str, Tensor]:
    """The tensors that stand for one matrix."""
    rows, columns = weight.shape
    if scheme_name is None:
        return {"weight": weight}
    scheme = SCHEMES[scheme_name]
    if scheme.format is FP8:
        scales = (math.ceil(rows / BLOCK), math.ceil(columns / BLOCK)) if scheme.width_step == BLOCK else (rows, 1)
        return {"weight": Tensor("F8_E4M3", weight.shape), "weight_scale": Tensor(weight.dtype, scales)}
    return {
        "weight_packed": Tensor("U8", (rows, columns // 2)),
        "weight_scale": Tensor("F8_E4M3", (rows, columns // GROUP)),
        **dict.fromkeys(scheme.global_scales, Tensor("F32", (1,))),
    }


def planned(source: Checkpoint, recipe: Recipe, ignore: Sequence[str]) -> Checkpoint:
    layout = Layout(source, recipe, ignore).mixed()
    groups = {
        f"group_{number}": {"targets": list(g.targets), "format": scheme.format.compressed_as, **scheme.arguments}
        for number, g in enumerate(layout.recipe.groups)
        for scheme in [SCHEMES[g.scheme]]
    }
    formats = {group["format"] for group in groups.values()}
    block = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": groups}
    block |= {"format": formats.pop() if len(formats) == 1 else "mixed-precision", "ignore": layout.declared_ignore}
    documents = {name: document for name, document in source.documents.items() if name not in REWRITTEN}
    files = {name: file for name, file in source.source.files.items() if name not in (INDEX, MODELOPT_FILE)}
    return replace(
        source,
        source=source.source.model_copy(update={"files": files}),
        documents=documents | {"config.json": {**layout.plain.config, "quantization_config": block}},
        shards=(Shard("model.safetensors", layout.tensors),) if source.whole else (),
    )
