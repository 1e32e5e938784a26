"""A memory plan, drawn as a bar for each GPU."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from dropgate.cli.terminal import plain

if TYPE_CHECKING:
    from dropgate.fit.advice import Change
    from dropgate.fit.plan import GpuMemory, Plan

BAR_CELLS = 60
PARTS = (("weights", "█", "blue"), ("vLLM's own", "▓", "magenta"), ("KV cache", "▒", "green"), ("not used", "·", "dim"))
HEADLINES = {
    "fits": ("FITS", "green"),
    "marginal": ("MARGINAL", "yellow"),
    "does-not-fit": ("DOES NOT FIT", "red"),
    "impossible": ("IMPOSSIBLE", "red"),
}


def plan_view(plan: "Plan", changes: Sequence["Change"]) -> Iterator[RenderableType]:
    from dropgate.fit.advice import shortfall

    each = plan.cards // len(plan.stages)
    yield plain(f"{plan.precision} weights on {plan.where}, {plan.total_gib:.1f} GiB a GPU\n")
    for index, stage in enumerate(plan.stages):
        for number in range(index * each, min((index + 1) * each, index * each + 8)):
            yield plain(f"GPU {number:<2} ") + _bar(stage)
        yield plain(" " * 8) + _legend(stage)
    word, colour = HEADLINES[plan.answer]
    if plan.answer == "impossible":
        detail = next(finding.message for finding in plan.findings if finding.ends_run)
    elif plan.fits:
        detail = f"{plan.max_concurrency:,.2f} requests of {plan.max_model_len:,} tokens at once."
    else:
        detail = shortfall(plan)
    yield plain(f"\n{word}", f"bold {colour}") + plain("  ") + plain(detail)
    if plan.answer == "marginal":
        yield plain(f"That is {plan.spare_gib:+.1f} GiB to spare; the plan may be off by {plan.error_gib:.1f} GiB.")
    if plan.largest_max_model_len and plan.answer != "impossible":
        yield plain(
            f"Room for {plan.kv_tokens:,} tokens; the longest context that fits is {plan.largest_max_model_len:,}."
        )
    if plan.attention_backend:
        yield plain(f"\nAttention: {plan.attention_backend}. Kernels: {'; '.join(plan.kernels)}.")
    if plan.exact:
        yield plain(
            "The weights and the cache's layout are vLLM's figures. Its own memory is still an estimate.", "dim"
        )
    if changes:
        yield plain("\nFits with any one of:")
        yield from (plain(f"  {change.flags}  ({change.max_concurrency:,.1f} at once)") for change in changes)


def _sizes(memory: "GpuMemory") -> list[float]:
    used = [memory.weights_gib, memory.activation_gib + memory.runtime_gib + memory.graphs_gib]
    used.append(max(memory.available_kv_gib, 0))
    return [*used, max(memory.total_gib - sum(used), 0)]


def _bar(memory: "GpuMemory") -> Text:
    bar, filled = Text(), 0.0
    for size, (_, mark, colour) in zip(_sizes(memory), PARTS, strict=True):
        filled += size
        bar.append(mark * (min(round(BAR_CELLS * filled / memory.total_gib), BAR_CELLS) - len(bar)), colour)
    over = filled - memory.total_gib
    return bar + Text(f" {over:.1f} GiB over" if over > 0.05 else "", "red")


def _legend(memory: "GpuMemory") -> Text:
    entries = zip(_sizes(memory), PARTS, strict=True)
    return Text("  ").join(
        Text.assemble((mark, colour), f" {name} {size:.1f}") for size, (name, mark, colour) in entries
    )
