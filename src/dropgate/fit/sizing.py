"""Which GPUs, how many and at which precision hold a load. It says nothing of speed."""

from collections.abc import Mapping
from dataclasses import replace

from dropgate.config.catalogue import GpuSpec
from dropgate.config.schemes import FP8
from dropgate.fit.advice import MORE_GPUS, layout_flags, smaller_precisions, spread
from dropgate.fit.plan import Plan, make_plan
from dropgate.fit.setup import Setup
from dropgate.runtime.values import Frozen


class Option(Frozen):
    gpu: str
    count: int
    precision: str
    flags: str
    memory_gib: float
    max_concurrency: float
    link: str
    native_fp8: bool
    native_fp4: bool
    bandwidth_gb_s: float | None
    """Of one GPU."""
    power_w: float | None
    cost_per_hour: float | None
    estimate: bool


def options(
    setup: Setup, specs: Mapping[str, GpuSpec], prices: Mapping[str, float], concurrency: int, headroom: float
) -> list[Option]:
    """For each GPU and precision, the fewest GPUs that hold the load and its headroom. Least memory first."""
    found = []
    for gpu, spec in specs.items():
        for convert in (None, *smaller_precisions(setup)):
            for count in (1, *MORE_GPUS):
                tried = spread(replace(setup, gpu=gpu, spec=spec, convert=convert), count)
                if tried.sequences < concurrency:
                    tried = tried.with_flags(max_num_seqs=concurrency)
                plan = make_plan(tried)
                if plan.answer == "fits" and plan.max_concurrency >= concurrency * (1 + headroom):
                    found.append(_option(tried, plan, prices.get(gpu)))
                    break
    return sorted(found, key=lambda option: (option.memory_gib, option.count, option.max_concurrency))


def _option(setup: Setup, plan: Plan, price: float | None) -> Option:
    spec, count = setup.spec, setup.cards
    link = "NVLink" if setup.linked and setup.tensor_parallel > 1 else "PCIe only"
    flags = [layout_flags(setup), "--quantization fp8" if plan.precision == FP8.name and not setup.model.stored else ""]
    flags.append(f"--max-num-seqs {setup.sequences}" if "--max-num-seqs" in setup.flags else "")
    return Option(
        gpu=setup.gpu,
        count=count,
        precision=plan.precision,
        flags=" ".join(filter(None, flags)),
        memory_gib=round(count * spec.memory_gib, 1),
        max_concurrency=plan.max_concurrency,
        link="none" if count == 1 else f"{link}, two machines" if count > max(8, spec.nvlink_cards) else link,
        native_fp8=spec.native_fp8,
        native_fp4=spec.native_fp4,
        bandwidth_gb_s=spec.bandwidth_gb_s,
        power_w=spec.power_w and count * spec.power_w,
        cost_per_hour=None if price is None else round(count * price, 2),
        estimate=plan.estimate,
    )
