"""The gate that a candidate faces, given what its baselines have answered so far."""

from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.runner.experience import earlier_for
from dropgate.gate.forecast import can_forecast
from dropgate.gate.suite import Gate
from dropgate.pipeline.stages.baseline import Baseline, Lineup


def gate_for(lineup: Lineup, workload: Workload, cache: ResponseCache, incumbent: Baseline, source: Baseline) -> Gate:
    job, sides = lineup.context.job, {False: incumbent, True: source}
    awaited = [(name, is_source) for is_source, side in sides.items() for name in side.awaited]
    earlier = {
        (name, is_source): earlier_for(cache, task, "source" if is_source else "incumbent", side.scores.get(name))
        for name, task in workload.tasks.items()
        for is_source, side in sides.items()
        if can_forecast(task.rule) and (name in side.scores or name in side.awaited)
    }
    return Gate(
        workload.rules,
        incumbent.scores,
        source=source.scores,
        strictness=job.settings.slot.policy.gate,
        seed=workload.seed,
        stop_on="fail" if job.needs_whole_suite else "either",  # A promotion always rests on the whole suite.
        may_cut=lineup.launch.candidate.sampling.reasons,
        awaited=awaited,
        earlier=earlier,
    )
