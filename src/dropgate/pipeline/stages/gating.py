"""The gate that a candidate faces, given what its baselines have answered so far."""

from typing import Literal

from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import Workload
from dropgate.gate.order import answered_start
from dropgate.gate.suite import Gate, Side, StopOn
from dropgate.pipeline.stages.baseline import Baseline, Lineup
from dropgate.runtime.values import Frozen, fingerprint

SMALL_SUITE = 200
"""So few items are with the engine at once, so a pass is not worth stopping for."""


class _Pinned(Frozen):
    """Kept with the candidate's replies, so that a repeat ends where the first run did, and is no second chance."""

    format: Literal[1] = 1
    known: dict[Side, dict[str, int]]
    """How much of each task the baselines had answered when the two first met."""
    whole: bool = False
    """They have been compared on every item, so a verdict on fewer would ignore what is known."""
    looked: bool = False
    """For an early pass. A later run of the whole suite must allow for that."""


def gate_for(
    lineup: Lineup,
    workload: Workload,
    cache: ResponseCache,
    incumbent: Baseline,
    source: Baseline,
    asking: Side | None = None,
) -> Gate:
    job, sides = lineup.context.job, {"incumbent": incumbent, "source": source}
    starts: dict[Side, dict[str, list[float]]] = {
        side: {r.name: answered_start(r, theirs[r.name], workload.seed) for r in workload.rules if r.name in theirs}
        for side in ("incumbent", "source")
        for theirs in [sides[side].scores]
    }
    stored = cache.recall(name := _pin_name(workload, incumbent, source), _Pinned)
    pinned = stored or _Pinned(
        known={side: {task: len(each) for task, each in its.items()} for side, its in starts.items()}
    )
    is_small = sum(rule.items for rule in workload.rules) <= SMALL_SUITE
    stop_on: StopOn = "fail" if is_small or (incumbent.wants_whole and not source.scores) else "either"
    stop_on = "nothing" if job.whole or pinned.whole else stop_on
    if (updated := pinned.model_copy(update={"looked": pinned.looked or stop_on == "either"})) != stored:
        cache.keep_note(name, updated.model_dump_json())
    return Gate(
        workload.rules,
        incumbent.scores,
        source=source.scores,
        standard=job.standard,
        seed=workload.seed,
        stop_on=stop_on,
        has_looked=pinned.looked,
        may_cut=lineup.launch.candidate.sampling.reasons,
        known={
            side: {task: each[: pinned.known[side].get(task, 0)] for task, each in its.items()}
            for side, its in starts.items()
        },
        asking=asking,
    )


def note_whole(workload: Workload, cache: ResponseCache, incumbent: Baseline, source: Baseline) -> None:
    if pinned := cache.recall(name := _pin_name(workload, incumbent, source), _Pinned):
        cache.keep_note(name, pinned.model_copy(update={"whole": True}).model_dump_json())


def _pin_name(workload: Workload, incumbent: Baseline, source: Baseline) -> str:
    firsts = [(task.rule.identity, task.items[0].requests[0].key) for task in workload.tasks.values()]
    return f"gate {fingerprint(firsts, workload.seed, incumbent.key, source.key)}"
