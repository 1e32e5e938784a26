"""The gate that a candidate faces, given what the other sides have answered so far."""

from dropgate.engine.server.process import Launch
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.runner.experience import earlier_for
from dropgate.gate.forecast import can_forecast
from dropgate.gate.suite import Gate
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.baseline import Baseline
from dropgate.pipeline.stages.converting import SourceResults


def gate_for(
    job: Job, launch: Launch, workload: Workload, evidence: ResponseCache, baseline: Baseline, source: SourceResults
) -> Gate:
    sides = {False: baseline.scores, True: source.scores or {}}
    awaited = [*((name, False) for name in baseline.awaited), *((name, True) for name in source.awaited)]
    earlier = {
        (name, is_source): earlier_for(evidence, task, "source" if is_source else "incumbent", scores.get(name))
        for name, task in workload.tasks.items()
        for is_source, scores in sides.items()
        if can_forecast(task.rule) and (name in scores or (name, is_source) in awaited)
    }
    return Gate(
        workload.rules,
        baseline.scores,
        source=source.scores,
        strictness=job.settings.slot.policy.gate,
        seed=workload.seed,
        stop_on="fail" if job.needs_whole_suite else "either",  # A promotion always rests on the whole suite.
        may_cut=launch.candidate.sampling.reasons,
        awaited=awaited,
        earlier=earlier,
    )
