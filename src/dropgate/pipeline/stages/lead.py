"""When a model that has gone beyond the other side's answers should give up the GPUs."""

import time
from collections.abc import Callable

from dropgate.engine.server.bench import Bench
from dropgate.evaluation.runner.loop import Enough
from dropgate.gate.suite import Gate
from dropgate.pipeline import schedule


def leading(bench: Bench, own: Gate, compared: Gate, has_caught_up: Callable[[], bool]) -> Enough:
    """`own` counts this model's answers, and `compared` knows how near a verdict is."""
    before = own.items_counted
    start: tuple[float, int] | None = None
    level: int | None = None

    def enough() -> bool:
        nonlocal start, level
        counted, now = own.items_counted, time.monotonic()
        if start is None and counted > before:  # It has booted.
            start = now, counted
        if level is None and has_caught_up():
            level = counted
        if start is None or level is None or now == start[0] or counted == start[1] or not compared.stops:
            return False
        return schedule.is_far_enough_ahead(
            ahead=counted - level,
            compared=level,
            wanted=compared.items_wanted,
            left=len(own.order) - counted,
            items_a_boot=bench.boot_s * (counted - start[1]) / (now - start[0]),
        )

    return enough
