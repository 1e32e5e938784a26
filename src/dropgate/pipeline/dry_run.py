"""What a triage would cost. It reads metadata and earlier runs, and boots, downloads and records nothing."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dropgate.checkpoint.pull import bytes_to_pull
from dropgate.errors import InputError
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.runner.cost import likeness, seconds_for
from dropgate.findings import Finding, apply_waivers, note, warn
from dropgate.gate.power import provable_points
from dropgate.gate.standard import in_points, planned_limits
from dropgate.gate.task import detectable_drop
from dropgate.outcome.run import Outcome
from dropgate.pipeline.outlook import flips_seen, limits_of, recent_triages
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.baseline import on_slots_engine
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.incumbent import as_on_the_bench, look_up_incumbent
from dropgate.pipeline.stages.inspection import inspect, resolve
from dropgate.pipeline.stages.placement import served_gib
from dropgate.pipeline.stages.preparation import size_up
from dropgate.pipeline.stages.routing import baseline_test, best_host
from dropgate.registry.store import Registry
from dropgate.runtime.values import GIB, Frozen

RUNS_SEARCHED = 20
ALSO_ON_THE_GPU = ("boot", "probe", "record")


class TaskCost(Frozen):
    name: str
    items: int
    requests: int
    prompt_tokens: int
    detectable_drop: float | None
    """In points, with typical flips."""


class Cost(Frozen):
    model: str
    suite: str
    gpu: str
    items: int = 0
    download_gib: float = 0
    hours: float | None = None
    """Of the GPU, for the whole suite, with none of the candidate's replies stored."""
    baseline_items: int = 0
    """That the incumbent has not answered. They are in `hours`."""
    tolerance: float | None = None
    provable_tolerance: float | None = None
    """The least that an equally good model would clear about 9 times in 10."""
    flips: float | None = None
    paced_by: str | None = None
    """The earlier run."""
    tasks: tuple[TaskCost, ...] = ()
    findings: tuple[Finding, ...] = ()


def cost_of(job: Job) -> Cost:
    job, registry = on_slots_engine(job), Registry(job.settings.site)
    inspected = inspect(resolve(job.model_ref).value, job.settings)
    inspection, waive = inspected.value, job.settings.slot.waive
    cost = Cost(model=job.model_ref.name, suite=job.suite_name, gpu=job.settings.machine.gpu)
    if any(finding.ends_run for finding in apply_waivers(inspected.findings, waive)):
        return cost.model_copy(update={"findings": apply_waivers(inspected.findings, waive)})
    if job.may_move:
        machine = best_host(inspection, job.settings, baseline_test(job.settings, registry))
        job = replace(job, settings=replace(job.settings, machine=machine, engine=job.settings.engine_on(machine)))
    settings, fitted = job.settings, fit(inspection, job.settings)
    sized = size_up(job, inspection, fitted.value)
    workload, policy = sized.value, settings.slot.policy
    findings = [*apply_waivers((*inspected.findings, *fitted.findings, *sized.findings), waive)]
    flips, summed = flips_seen(recent_triages(registry, settings.slot_name)), in_points(workload.rules)
    findings += limits_of(job.suite_name, workload.rules, job.standard, flips)
    limits = planned_limits(workload.rules, job.standard, flips.share)
    drops = {
        r.name: detectable_drop(r, policy.gate, flips.share, limits.get(r.name, 0))
        for r in workload.rules
        if not r.relative
    }
    total, unanswered = sum(rule.items for rule in workload.rules), _unanswered_by_incumbent(job, workload, registry)
    thinking, gib = (
        inspection.sampling.thinking_tokens,
        served_gib(next(iter(fitted.value.plans), None), inspection.checkpoint),
    )
    paced = [(run.pace, run) for run in _paced_runs(registry, settings.machine.gpu) if run.pace and run.pace.work]
    paced.sort(key=lambda each: likeness(each[0], reasons=thinking > 0, weights_gib=gib), reverse=True)
    hours = None
    if paced:
        suite_s = seconds_for(workload, thinking, gib, [pace for pace, _ in paced])
        boot_s = sum(stage.seconds for stage in paced[0][1].stages if stage.name in ALSO_ON_THE_GPU)
        hours = (suite_s * (1 + unanswered / total) + boot_s * (1 + bool(unanswered))) / 3600
        if hours > (settings.slot.budget or hours):
            message = f"It would take about {hours:.2g} h, and the slot's budget is {settings.slot.budget:.3g} h."
            findings.append(warn("over-budget", message, "It can be resumed. Or look first with --suite quick."))
    if fitted.value.recipe:
        findings.append(note("conversion-not-counted", "The conversion, and its source's answers, take time besides."))
    tasks = [
        TaskCost(
            name=name,
            items=task.rule.items,
            requests=task.size.requests,
            prompt_tokens=task.size.prompt_tokens,
            detectable_drop=round(drops[name], 1) if name in drops else None,
        )
        for name, task in workload.tasks.items()
    ]
    return Cost(
        model=cost.model,
        suite=cost.suite,
        gpu=settings.machine.gpu,
        items=total,
        download_gib=sum(map(bytes_to_pull, (inspection.checkpoint, *inspection.companions.values()))) / GIB,
        hours=hours,
        baseline_items=unanswered,
        tolerance=job.standard.tolerance_points(workload.rules) if summed else None,
        provable_tolerance=provable_points(flips.share, sum(rule.items for rule in summed)) if summed else None,
        flips=flips.share,
        paced_by=paced[0][1].run_id if paced else None,
        tasks=tuple(tasks),
        findings=tuple(findings),
    )


def _paced_runs(registry: Registry, gpu: str) -> Iterator[Outcome]:
    for run in registry.runs.recent(RUNS_SEARCHED, paced=gpu):
        with suppress(InputError):
            yield registry.runs.outcome(run.run_id)


def _unanswered_by_incumbent(job: Job, workload: Workload, registry: Registry) -> int:
    if (version := registry.models.incumbent(job.settings.slot_name)) is None:
        return 0
    held = registry.models.candidate(version).model_copy(update={"engine": job.settings.engine})
    incumbent = as_on_the_bench(held, version, job.settings)
    unjudged = {
        name: replace(task, judge=None, match="exact") if task.judge else task for name, task in workload.tasks.items()
    }
    cache = ResponseCache(cache_key(incumbent, job.settings.machine))
    tally = look_up_incumbent(cache, incumbent, replace(workload, tasks=unjudged), registry)  # No judge is asked.
    return len(tally.gate.order) - len(tally.scores)
