"""What a soak's rounds add up to."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from dropgate.findings import Finding, block, hold, warn
from dropgate.runtime.values import Frozen

MOST_ERRORS_SHARE = 0.001
MOST_GROWTH_SHARE = 0.1
MOST_GPU_GROWTH_GIB = 2
REFUSED = "refused"
SETTLED_S = 3600
"""Caches still fill in a shorter soak, so growth there is only a warning."""


class Round(Frozen):
    elapsed_s: float = 0
    requests: dict[str, int]
    errors: int
    first_error: str = ""
    death: str = ""
    """Why the engine died in this round, if it did."""
    crashed: bool = False
    """It died of an error of its own, and was not killed."""
    memory_gib: float = 0
    """Of the engine's processes."""
    card_gib: float = 0
    kl: float | None = None


class Soak(Frozen):
    seconds: float
    requests: dict[str, int]
    errors: int
    restarts: int
    drift_checks: int
    worst_kl: float | None
    memory_growth_percent: float
    card_growth_gib: float

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Soak":
        checks = [each.kl for each in rounds if each.kl is not None]
        last_boot = max((index + 1 for index, each in enumerate(rounds) if each.death), default=0)
        memory, gpus = (
            _early_and_late([getattr(each, name) for each in rounds[last_boot:]]) for name in ("memory_gib", "card_gib")
        )
        return cls(
            seconds=rounds[-1].elapsed_s,
            requests=sum((Counter(each.requests) for each in rounds), Counter()),
            errors=sum(each.errors for each in rounds if not each.death),
            restarts=sum(bool(each.death) for each in rounds),
            drift_checks=len(checks),
            worst_kl=max(checks, default=None),
            memory_growth_percent=100 * (memory[1] / memory[0] - 1) if memory[0] else 0,
            card_growth_gib=gpus[1] - gpus[0],
        )


def _early_and_late(values: Sequence[float]) -> tuple[float, float]:
    """The medians of the second quarter and of the last; the first is warm-up."""
    if not (quarter := len(values) // 4):
        return 0, 0
    return statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])


def judge_soak(rounds: Sequence[Round]) -> Iterator[Finding]:
    soak, log = Soak.of(rounds), "See engine.log and soak.jsonl in the run."
    if crashes := sorted((each for each in rounds if each.death), key=lambda each: not each.crashed):
        worst = crashes[0]
        message = f"The engine died {len(crashes)} time(s) in the soak; after {worst.elapsed_s:.0f} s: {worst.death}"
        yield block("engine-died", message, log) if worst.crashed else hold("engine-died", message, log)
    if soak.errors:
        total, first = (
            sum(soak.requests.values()) - soak.requests.get(REFUSED, 0),
            next(r.first_error for r in rounds if r.errors and not r.death),
        )
        message = f"{soak.errors:,} of {total:,} requests failed in the soak. The first: {first}"
        yield (
            block("soak-errors", message, log)
            if soak.errors > MOST_ERRORS_SHARE * total
            else warn("soak-errors", message, log)
        )
    if refused := soak.requests.get(REFUSED):
        yield warn(
            "soak-errors", f"vLLM refused {refused:,} of the soak's prompts as bad requests.", "Check load.prompts."
        )
    if soak.memory_growth_percent > 100 * MOST_GROWTH_SHARE or soak.card_growth_gib > MOST_GPU_GROWTH_GIB:
        grown = f"{soak.memory_growth_percent:+.0f}% on the host and {soak.card_growth_gib:+.1f} GiB on the GPUs"
        message = f"After it had warmed up, the engine's memory grew: {grown}."
        yield hold("memory-growth", message, log) if soak.seconds >= SETTLED_S else warn("memory-growth", message, log)
