"""Which of the fleet's hosts should do a run."""

import time
from collections.abc import Callable
from dataclasses import replace

from dropgate.config.queues import gpu_queue
from dropgate.config.schemes import NVFP4, SCHEMES
from dropgate.engine.arithmetic import expected_path
from dropgate.engine.server.lease import DEFAULT_SHARE
from dropgate.errors import ElsewhereError, TransientError
from dropgate.findings import Staged, apply_waivers
from dropgate.fit.plan import Plan
from dropgate.hardware.machine import Machine, described_machine
from dropgate.orchestration.deployments import find_deployment
from dropgate.pipeline.criteria import criteria_of
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.fitting import choose
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.registry.store import Registry

HasBaseline = Callable[[Machine], bool]


def route(inspection: Inspection, settings: Settings, registry: Registry | None = None) -> Staged[None]:
    """With no workers to hand it to, a bench goes on, and its fit says where the run belongs."""
    here, best = settings.machine, best_host(inspection, settings, baseline_test(settings, registry))
    if best is here or (here.role != "production" and not find_deployment("triage", settings.site)):
        return Staged(None, here.name)
    raise ElsewhereError(
        f"It is work for {best.name} ({best.cards} x {best.gpu}), not for {here.name}.",
        "Run it there, or pass --here.",
        queue=gpu_queue(settings.site, best.name),
        not_before_s=best.host.window.span(time.time())[0] if best.host.window else 0,
    )


def best_host(inspection: Inspection, settings: Settings, has_baseline: HasBaseline = lambda _: True) -> Machine:
    """Of those that can do it: one that can have a baseline, a bench before production, Blackwell for an NVFP4
    conversion, and this one first."""
    here, production = settings.machine, settings.production
    benches = [name for name, host in settings.site.hosts.items() if host.role == "bench" and name != here.name]
    others = [machine for name in benches if (machine := described_machine(settings.site, name))]
    others += [production] if production.host.window and production is not here else []
    ranked = []
    for machine in (here, *others):
        if rank := _rank(inspection, settings, machine):
            ranked.append(((not has_baseline(machine), *rank), machine))
            if not any(ranked[-1][0]):  # None is better, and asking about the others may cost dry boots.
                break
    return min(ranked, key=lambda each: each[0])[1] if ranked else here


def baseline_test(settings: Settings, registry: Registry | None) -> HasBaseline:
    """Whether the incumbent has answered everything on a machine's GPUs and driver, or fits them, to answer again."""
    if registry is None:
        return lambda _: True
    try:
        if (version := registry.models.incumbent(settings.slot_name)) is None:
            return lambda _: True
        judged = registry.runs.outcome(version.run_id)
    except TransientError:  # The checks that need no baseline can still give a verdict.
        return lambda _: True

    def test(machine: Machine) -> bool:
        same_criteria = judged.terms == criteria_of(settings.site.slots[settings.slot_name], settings.site)
        same_engine = judged.engine == str(settings.engine_on(machine))
        answered = same_criteria and same_engine and (judged.gpu, judged.driver) == (machine.gpu, machine.driver)
        return (answered and judged.whole) or not judged.fit or _holds(machine, judged.fit[0])

    return test


def _holds(machine: Machine, plan: Plan) -> bool:
    """By the plan that the incumbent was judged with, so that none of its files is needed."""
    share = float(machine.flags.text("--gpu-memory-utilization") or DEFAULT_SHARE)
    room_gib = share * machine.spec.memory_gib - plan.activation_gib - plan.runtime_gib - plan.graphs_gib
    return machine.cards * room_gib >= plan.cards * (plan.weights_gib + plan.needed_kv_gib)


def _rank(inspection: Inspection, settings: Settings, machine: Machine) -> tuple[bool, bool] | None:
    """None for a host that cannot hold it, or whose NVFP4 arithmetic would not count."""
    production = settings.production
    if machine is not settings.machine:
        settings = replace(settings, machine=machine, engine=settings.gpu_engine)
    elif machine.spec.is_cpu and not production.spec.is_cpu:
        return None
    staged = choose(inspection, settings)
    if any(finding.ends_run for finding in apply_waivers(staged.findings, settings.slot.waive)):
        return None
    recipe, flags = staged.value.recipe, staged.value.flags
    if any(NVFP4.name in plan.precision for plan in staged.value.plans):
        scheme = SCHEMES[recipe.scheme] if recipe else None
        names = scheme.global_scales if scheme and scheme.calibrates_inputs else inspection.checkpoint.tensors
        path, wanted = (expected_path(each, flags, names) for each in (machine, production))
        if path not in (wanted, *settings.slot.policy.accept_paths):
            return None
    return machine.role == "production", bool(recipe and recipe.format is NVFP4 and not machine.spec.native_fp4)
