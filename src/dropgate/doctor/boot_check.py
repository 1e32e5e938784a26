"""`doctor --boot`: a small model through a boot, the probes and a few items on this host, and a report of it."""

import platform
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from dropgate import paths
from dropgate.checkpoint.source import parse_model_ref
from dropgate.config.flags import Flags
from dropgate.config.site import Allow, Needs, Slot
from dropgate.credentials import redact
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.server.bench import LOG_NAME, Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import DropgateError
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.runner.session import answer
from dropgate.evaluation.suite import load_suite
from dropgate.findings import Finding, Staged, block
from dropgate.fit.plan import Plan
from dropgate.gate.explain import explain
from dropgate.gate.suite import Gate
from dropgate.gate.task import TaskResult
from dropgate.hardware.health import Health
from dropgate.outcome.parts import Boot, Course, Plans, Scores, StageTime
from dropgate.pipeline.request import Job
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stage_runner import Ended, StageRunner
from dropgate.pipeline.stages.fitting import choose
from dropgate.pipeline.stages.inspection import Inspection, inspect, resolve
from dropgate.pipeline.stages.placement import gaps
from dropgate.pipeline.stages.preparation import prepare, pull, scan
from dropgate.probes.rounds import run_probes
from dropgate.probes.subject import Subject
from dropgate.runtime.values import KIB, Frozen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS = 24
LOG_BYTES = 200 * KIB


class BootReport(Frozen):
    format: Literal[1] = 1
    works: bool
    model: str
    engine: str
    versions: dict[str, str]
    stages: tuple[StageTime, ...]
    findings: tuple[Finding, ...]
    plan: Plan | None
    logged: BootFigures | None
    tasks: tuple[TaskResult, ...]
    health: Health | None
    engine_log: str


def boot(launch: Launch, bench: Bench) -> Staged[None]:
    planned = Plans(fit=tuple(filter(None, [launch.plan])))
    if refusal := bench.boot(launch):
        return Staged(None, "it did not start", (refusal,), (planned,))
    findings = tuple(gaps(launch.plan, bench.figures))
    return Staged(None, str(launch.candidate.engine), findings, (planned, Boot(boot=bench.figures)))


def probe(launch: Launch, inspection: Inspection, bench: Bench) -> Staged[None]:
    subject = Subject(launch.candidate, inspection.rendering, Needs(), inspection.native)
    return Staged(None, "prompts, replies and streaming", bench.use(lambda client: run_probes(client, subject)))


def evaluate(launch: Launch, inspection: Inspection, workload: Workload, bench: Bench) -> Staged[None]:
    tally, cache = Tally(workload, Gate(workload.rules), {}), ResponseCache("doctor")
    answer(bench, launch, inspection.rendering, tally, cache)
    cache.forget()
    tasks = tuple(tally.gate.results())
    return Staged(None, f"{len(tally.scores)} items", tuple(explain(tasks, "default")), (Scores(tasks=tasks),))


def _run_stages(run: StageRunner, job: Job, bench: Bench) -> None:
    source = run.stage(resolve, job.model_ref)
    inspection = run.stage(inspect, source, job.settings)
    fitted = run.timed("fit", partial(choose, inspection, job.settings))
    run.leave_if_ended()
    workload = run.stage(prepare, job, inspection, fitted)
    run.stage(pull, inspection)
    launch = run.stage(scan, job, inspection, fitted, workload)
    run.stage(boot, launch, bench)
    run.stage(probe, launch, inspection, bench)
    run.stage(evaluate, launch, inspection, workload, bench)


def check_boot(settings: Settings, model: str = MODEL) -> BootReport:
    """On the slot's engine, but with none of its flags or needs, which are for other models. Nothing is recorded."""
    slot = Slot(engine=settings.slot.engine, needs=Needs(context=2048))
    site = settings.site.model_copy(update={"hosts": {}, "allow": Allow()})
    settings = replace(settings, site=site, slot=slot, flags=Flags(), quantize="none", recipe=None, exact=True)
    smoke = load_suite(paths.bundled("evals", "suites", "smoke.yaml"))
    few = tuple(task.model_copy(update={"items": ITEMS}) for task in smoke.tasks[-2:])
    job = Job(parse_model_ref(model), settings, "smoke", smoke.model_copy(update={"tasks": few}), "", {})
    with tempfile.TemporaryDirectory() as scratch:
        with Bench(Path(scratch)) as bench, suppress(Ended):
            try:
                _run_stages(run := StageRunner(job.opening_outcome()), job, bench)
            except DropgateError as error:
                run.learn(Course(findings=(*run.outcome.findings, block("our-fault", error.message, error.fix))))
        log = Path(scratch, LOG_NAME).read_bytes()[-LOG_BYTES:] if Path(scratch, LOG_NAME).exists() else b""
    machine, check = settings.machine, run.outcome
    versions = {"dropgate": version("dropgate"), "python": platform.python_version(), "system": platform.platform()}
    return BootReport(
        works=bool(check.tasks) and not any(finding.ends_run for finding in check.findings),
        model=model,
        engine=str(settings.engine),
        versions=versions | {"driver": machine.driver, "cuda": machine.cuda},
        stages=check.stages,
        findings=check.findings,
        plan=next(iter(check.fit), None),
        logged=check.boot,
        tasks=check.tasks,
        health=bench.lease.health,
        engine_log=redact(log.decode("utf-8", "replace")),
    )
