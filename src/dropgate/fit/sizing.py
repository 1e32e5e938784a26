"""Which cards, how many and at which precision hold a load. It says nothing of speed."""

from collections.abc import Mapping
from dataclasses import replace

from dropgate.config.catalogue import Card
from dropgate.config.schemes import FP8
from dropgate.fit.advice import MORE_CARDS, layout_flags, smaller_precisions, spread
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
    """Of one card."""
    power_w: float | None
    cost_per_hour: float | None
    estimate: bool


def options(
    setup: Setup, cards: Mapping[str, Card], prices: Mapping[str, float], concurrency: int, headroom: float
) -> list[Option]:
    """For each card and precision, the fewest cards that hold the load and its headroom. Least memory first."""
    found = []
    for gpu, card in cards.items():
        for convert in (None, *smaller_precisions(setup)):
            for count in (1, *MORE_CARDS):
                tried = spread(replace(setup, gpu=gpu, card=card, convert=convert), count)
                if tried.sequences < concurrency:
                    tried = tried.with_flags(max_num_seqs=concurrency)
                plan = make_plan(tried)
                if plan.answer == "fits" and plan.max_concurrency >= concurrency * (1 + headroom):
                    found.append(_option(tried, plan, prices.get(gpu)))
                    break
    return sorted(found, key=lambda option: (option.memory_gib, option.count, option.max_concurrency))


def _option(setup: Setup, plan: Plan, price: float | None) -> Option:
    card, count = setup.card, setup.cards
    link = "NVLink" if setup.linked and setup.tensor_parallel > 1 else "PCIe only"
    flags = [layout_flags(setup), "--quantization fp8" if plan.precision == FP8.name and not setup.model.stored else ""]
    flags.append(f"--max-num-seqs {setup.sequences}" if "--max-num-seqs" in setup.flags else "")
    return Option(
        gpu=setup.gpu,
        count=count,
        precision=plan.precision,
        flags=" ".join(filter(None, flags)),
        memory_gib=round(count * card.memory_gib, 1),
        max_concurrency=plan.max_concurrency,
        link="none" if count == 1 else f"{link}, two machines" if count > max(8, card.nvlink_cards) else link,
        native_fp8=card.native_fp8,
        native_fp4=card.native_fp4,
        bandwidth_gb_s=card.bandwidth_gb_s,
        power_w=card.power_w and count * card.power_w,
        cost_per_hour=None if price is None else round(count * price, 2),
        estimate=plan.estimate,
    )
