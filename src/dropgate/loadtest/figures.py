"""A load test's figures, and whether a slot's targets hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, Self

from dropgate.config.site import Targets
from dropgate.runtime.values import Frozen

TIMES = {"ttft": "ttft", "itl": "itl", "latency": "e2el"}
"""Our names, and those of vLLM's benchmark."""


class Level(Frozen):
    concurrency: int
    requests: int
    failed: int
    seconds: float
    ttft_p50_ms: float
    ttft_p99_ms: float
    itl_p50_ms: float
    itl_p99_ms: float
    latency_p50_ms: float
    latency_p99_ms: float
    tokens_per_s: float
    """Output tokens, over all requests."""
    cost_per_million_tokens: float | None

    @classmethod
    def of(cls, result: Mapping[str, float], price_per_hour: float | None) -> Self:
        times = {f"{ours}_p{p}_ms": result[f"p{p}_{theirs}_ms"] for ours, theirs in TIMES.items() for p in (50, 99)}
        speed = result["output_throughput"]
        counts = {
            "concurrency": result["max_concurrency"],
            "requests": result["num_prompts"],
            "failed": result["failed"],
        }
        cost = price_per_hour * 1e6 / 3600 / speed if price_per_hour is not None and speed else None
        figures = {"seconds": result["duration"], "tokens_per_s": speed, "cost_per_million_tokens": cost}
        return cls.model_validate(times | counts | figures)

    def misses(self, targets: Targets) -> Iterator[str]:
        where = f"At {self.concurrency} at once"
        if self.failed:
            yield f"{where}, {self.failed} of {self.requests} requests failed."
        for name, most in targets.model_dump(exclude={"concurrency", "tokens_per_s"}, exclude_none=True).items():
            if getattr(self, name) > most:
                yield f"{where}, {name} is {getattr(self, name):,.0f}; the target is {most:,g}."
        if self.tokens_per_s < (targets.tokens_per_s or 0):
            yield f"{where}, tokens_per_s is {self.tokens_per_s:,.0f}; the target is {targets.tokens_per_s:,g}."


class LoadTest(Frozen):
    format: Literal[1] = 1
    slot: str
    version: int
    model: str
    engine: str
    host: str
    gpu: str
    prompts: str
    levels: tuple[Level, ...]
    targets_hold: bool | None
    """None for a slot with no targets."""
    misses: tuple[str, ...]
    run_id: str | None = None
    url: str | None = None

    @property
    def summary(self) -> str:
        best = max(self.levels, key=lambda level: level.tokens_per_s)
        peak = f"{best.tokens_per_s:,.0f} tokens/s, with {best.concurrency} at once"
        said = f"On {self.host} ({self.gpu}), {self.slot} peaks at {peak}."
        held = {None: "It has no targets.", True: "Its targets hold.", False: "Its targets do not hold."}
        return " ".join([said, held[self.targets_hold], *self.misses])


def judge_targets(levels: Sequence[Level], targets: Targets) -> tuple[bool | None, tuple[str, ...]]:
    """At the targets' own concurrency; with none, at whichever level comes closest."""
    if targets == Targets():
        return None, tuple(miss for level in levels for miss in level.misses(targets))
    judged = [level for level in levels if targets.concurrency in (None, level.concurrency)]
    misses = min((tuple(level.misses(targets)) for level in judged), key=len)
    return not misses, misses
