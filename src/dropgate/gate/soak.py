"""What a soak's rounds add up to."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from dropgate.findings import Finding, block, hold, warn
from dropgate.values import Frozen

MOST_ERRORS_SHARE = 0.001
MOST_GROWTH_SHARE = 0.1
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
    """The engine's processes and the cards, together."""
    kl: float | None = None


class Soak(Frozen):
    seconds: float
    requests: dict[str, int]
    errors: int
    restarts: int
    drift_checks: int
    worst_kl: float | None
    memory_growth_percent: float | None

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Soak":
        checks = [each.kl for each in rounds if each.kl is not None]
        last_boot = max((index + 1 for index, each in enumerate(rounds) if each.death), default=0)
        memory = [each.memory_gib for each in rounds[last_boot:]]
        quarter = len(memory) // 4  # The first is warm-up.
        growth = (
            statistics.median(memory[-quarter:]) / statistics.median(memory[quarter : 2 * quarter]) if quarter else None
        )
        return cls(
            seconds=rounds[-1].elapsed_s,
            requests=sum((Counter(each.requests) for each in rounds), Counter()),
            errors=sum(each.errors for each in rounds if not each.death),
            restarts=sum(bool(each.death) for each in rounds),
            drift_checks=len(checks),
            worst_kl=max(checks, default=None),
            memory_growth_percent=growth and 100 * (growth - 1),
        )


def judge_soak(rounds: Sequence[Round]) -> Iterator[Finding]:
    soak, log = Soak.of(rounds), "See engine.log and soak.jsonl in the run."
    if deaths := sorted((each for each in rounds if each.death), key=lambda each: not each.crashed):
        message = (
            f"The engine died {len(deaths)} time(s) in the soak; after {deaths[0].elapsed_s:.0f} s: {deaths[0].death}"
        )
        yield block("engine-died", message, log) if deaths[0].crashed else hold("engine-died", message, log)
    if soak.errors:
        total, first = sum(soak.requests.values()), next(r.first_error for r in rounds if r.errors and not r.death)
        message = f"{soak.errors:,} of {total:,} requests failed in the soak. The first: {first}"
        yield (
            block("soak-errors", message, log)
            if soak.errors > MOST_ERRORS_SHARE * total
            else warn("soak-errors", message, log)
        )
    if (soak.memory_growth_percent or 0) > 100 * MOST_GROWTH_SHARE:
        message = f"The engine's memory grew by {soak.memory_growth_percent:.0f}% after it had warmed up."
        yield hold("memory-growth", message, log) if soak.seconds >= SETTLED_S else warn("memory-growth", message, log)
