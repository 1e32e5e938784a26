"""`doctor --boot`: a small model through a boot, the probes and a few items on this host, and a report of it."""

import platform
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal, ParamSpec, TypeVar

from dropgate import paths
from dropgate.checkpoint.source import parse_reference
from dropgate.config.flags import Flags
from dropgate.config.site import Allow, Needs, Slot
from dropgate.credentials import redact
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.server.bench import LOG_NAME, Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import DropgateError
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.results import answer
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.suite import load_suite
from dropgate.findings import Finding, Staged, block
from dropgate.fit.plan import Plan
from dropgate.gate.explain import explain
from dropgate.gate.suite import Gate
from dropgate.gate.task import TaskResult
from dropgate.hardware.health import Health
from dropgate.outcome.parts import StageTime
from dropgate.pipeline.request import Job
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.fitting import choose
from dropgate.pipeline.stages.inspection import Inspection, inspect, resolve
from dropgate.pipeline.stages.placement import gaps
from dropgate.pipeline.stages.preparation import prepare, pull, scan
from dropgate.probes.rounds import run_probes
from dropgate.probes.subject import Subject
from dropgate.runtime import progress
from dropgate.runtime.values import KIB, Frozen

P = ParamSpec("P")
T = TypeVar("T")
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


class _Stopped(Exception):
    pass


@dataclass
class _Check:
    bench: Bench
    stages: list[StageTime] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    plan: Plan | None = None
    logged: BootFigures | None = None
    tasks: tuple[TaskResult, ...] = ()

    def run(self, job: Job) -> None:
        source = self._stage("resolve", resolve, job.reference)
        inspection = self._stage("inspect", inspect, source, job.settings)
        fitted = self._stage("fit", choose, inspection, job.settings)
        workload = self._stage("prepare", prepare, job, inspection, fitted)
        self._stage("pull", pull, inspection)
        launch = self._stage("scan", scan, job, inspection, fitted, workload)
        self._stage("boot", self._boot, launch)
        self._stage("probe", self._probe, launch, inspection)
        self._stage("evaluate", self._evaluate, launch, inspection, workload)

    def _stage(self, name: str, stage: Callable[P, Staged[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        progress.listener.stage_began(name)
        began = time.monotonic()
        try:
            staged = stage(*args, **kwargs)
        except DropgateError as error:
            self.findings.append(block("our-fault", error.message, error.fix))
            raise _Stopped from error
        self.findings += staged.findings
        self.stages.append(StageTime(name=name, seconds=round(time.monotonic() - began, 2), summary=staged.summary))
        ended = any(finding.ends_run for finding in staged.findings)
        progress.listener.stage_ended(name, staged.summary, self.stages[-1].seconds, not ended)
        if ended:
            raise _Stopped
        return staged.value

    def _boot(self, launch: Launch) -> Staged[None]:
        self.plan = launch.plan
        if refusal := self.bench.boot(launch):
            return Staged(None, "it did not start", (refusal,))
        self.logged = self.bench.figures
        return Staged(None, str(launch.candidate.engine), tuple(gaps(launch.plan, self.logged)))

    def _probe(self, launch: Launch, inspection: Inspection) -> Staged[None]:
        subject = Subject(launch.candidate, inspection.rendering, Needs(), inspection.native)
        return Staged(
            None, "prompts, replies and streaming", self.bench.use(lambda client: run_probes(client, subject))
        )

    def _evaluate(self, launch: Launch, inspection: Inspection, workload: Workload) -> Staged[None]:
        tally, evidence = Tally(workload, Gate(workload.rules), {}), ResponseCache("doctor")
        answer(self.bench, launch, inspection.rendering, tally, evidence)
        evidence.forget()
        self.tasks = tuple(tally.gate.results())
        return Staged(None, f"{len(tally.scores)} items", tuple(explain(self.tasks, "default")))


def check_boot(settings: Settings, model: str = MODEL) -> BootReport:
    """On the slot's engine, but with none of its flags or needs, which are for other models. Nothing is recorded."""
    slot = Slot(engine=settings.slot.engine, needs=Needs(context=2048))
    site = settings.site.model_copy(update={"hosts": {}, "allow": Allow()})
    settings = replace(settings, site=site, slot=slot, flags=Flags(), quantize="none", recipe=None, exact=True)
    smoke = load_suite(paths.bundled("evals", "suites", "smoke.yaml"))
    few = tuple(task.model_copy(update={"items": ITEMS}) for task in smoke.tasks[-2:])
    job = Job(parse_reference(model), settings, "smoke", smoke.model_copy(update={"tasks": few}), "", {})
    with tempfile.TemporaryDirectory() as scratch:
        with Bench(Path(scratch)) as bench, suppress(_Stopped):
            (check := _Check(bench)).run(job)
        log = Path(scratch, LOG_NAME).read_bytes()[-LOG_BYTES:] if Path(scratch, LOG_NAME).exists() else b""
    machine = settings.machine
    versions = {"dropgate": version("dropgate"), "python": platform.python_version(), "system": platform.platform()}
    return BootReport(
        works=bool(check.tasks) and not any(finding.ends_run for finding in check.findings),
        model=model,
        engine=str(settings.engine),
        versions=versions | {"driver": machine.driver, "cuda": machine.cuda},
        stages=tuple(check.stages),
        findings=tuple(check.findings),
        plan=check.plan,
        logged=check.logged,
        tasks=check.tasks,
        health=bench.health,
        engine_log=redact(log.decode("utf-8", "replace")),
    )
