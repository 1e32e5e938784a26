"""Spending a budget of bytes on the layers that suffer most. Pure."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dropgate.fit.inventory import LAYER
from dropgate.runtime.values import Frozen


class Cost(Frozen):
    """The KL that one matrix adds, in nats a token."""

    nvfp4: float
    fp8: float


class Sensitivity(Frozen):
    format: Literal[1] = 1
    kl: dict[str, Cost]


@dataclass(frozen=True)
class Unit:
    """Layers that must share a scheme, and their size in each."""

    modules: tuple[str, ...]
    nvfp4_bytes: int
    fp8_bytes: int
    plain_bytes: int


def choose(units: Sequence[Unit], measured: Sensitivity, budget_bytes: float) -> tuple[list[Unit], list[Unit]]:
    """Those to keep in FP8, and those to leave as they are: step by step, by the KL that a step saves for each byte."""
    steps = []
    for number, unit in enumerate(units):
        costs = [measured.kl[module] for module in unit.modules if module in measured.kl]
        kl = sum(cost.nvfp4 for cost in costs), sum(cost.fp8 for cost in costs), 0
        sizes = unit.nvfp4_bytes, unit.fp8_bytes, unit.plain_bytes
        for start, end in ((0, 1), (0, 2), (1, 2)):
            added = sizes[end] - sizes[start]
            steps.append(((kl[start] - kl[end]) / max(added, 1), number, start, end, added))
    level = [0] * len(units)
    for saved, number, start, end, added in sorted(steps, key=lambda step: -step[0]):
        if saved > 0 and level[number] == start and added <= budget_bytes:
            level[number], budget_bytes = end, budget_bytes - added
    in_fp8, as_they_are = ([unit for unit, at in zip(units, level, strict=True) if at == n] for n in (1, 2))
    return in_fp8, as_they_are


def stand_in(units: Sequence[Unit]) -> Sensitivity:
    """For a plan: it spends the whole budget, first on one unit of each kind, so that a dry boot meets them all."""
    seen: Counter[str] = Counter()
    kl = {}
    for unit in units:
        seen[kind := re.sub(r"\d+", "", unit.modules[0])] += 1
        kl[unit.modules[0]] = Cost(nvfp4=unit.nvfp4_bytes / seen[kind], fp8=unit.nvfp4_bytes * 1e-9)
    return Sensitivity(kl=kl)


def target_of(unit: Unit) -> str:
    """From the layer's number on, since vLLM and transformers each put their own wrappers before it."""
    first = unit.modules[0]
    numbered = LAYER.search(first)
    assert numbered
    layer = re.escape(numbered[0].lstrip("."))
    if ".experts." in first:
        return rf"re:.*{layer}(.*\.|)experts\..*"
    parent, dot, _ = first[numbered.end() :].rpartition(".")
    leaves = "|".join(sorted(re.escape(module.rpartition(".")[2]) for module in unit.modules))
    return f"re:.*{layer}{re.escape(parent + dot)}({leaves})$"
