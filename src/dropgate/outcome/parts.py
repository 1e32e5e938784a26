"""The parts that an outcome is put together from. Each field stands in exactly one."""

from typing import Any

from pydantic import Field

from dropgate.config.flags import Flags
from dropgate.engine.candidate import Candidate
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.evaluation.runner.pace import Pace
from dropgate.findings import Finding, Part, Verdict
from dropgate.fit.plan import Plan
from dropgate.gate.drift import Divergence, Drift, WeighedDrift
from dropgate.gate.overall import Overall
from dropgate.gate.pooled import Pooled
from dropgate.gate.soak import Soak
from dropgate.gate.task import TaskResult
from dropgate.hardware.health import Health
from dropgate.runtime.values import Frozen


class StageTime(Frozen):
    name: str
    seconds: float
    summary: str


class Savings(Frozen):
    source_gib: float
    converted_gib: float
    kv_room_gained_gib: float | None
    """On production's GPU."""


class Difference(Frozen):
    """None where that side does not have the setting."""

    setting: str
    incumbent: str | None
    candidate: str | None

    def __str__(self) -> str:
        return f"{self.setting}: {self.candidate or 'not set'} (incumbent: {self.incumbent or 'not set'})"


class Conclusion(Part):
    verdict: Verdict = Verdict.ERROR
    reason: str = ""
    next_step: str = ""


class Course(Part):
    stage: str = "resolve"
    findings: tuple[Finding, ...] = ()
    stages: tuple[StageTime, ...] = ()


class Parameters(Part):
    parameters: dict[str, Any] = Field(default_factory=dict)
    """The flow's, with which the run can be started again."""


class Identity(Part):
    commit: str | None = None
    digest: str | None = None
    candidate: Candidate | None = None
    placement: str = ""
    savings: Savings | None = None
    sampling: dict[str, int | float] = Field(default_factory=dict)
    """What its items are asked with, where they set nothing themselves."""
    served_sampling: dict[str, int | float] = Field(default_factory=dict)
    """What production gives a request that sets nothing."""


class Plans(Part):
    fit: tuple[Plan, ...] = ()
    """The bench's plan, then production's if that is another host."""
    serving_flags: Flags = Flags()
    """Production's placement."""


class Incumbent(Part):
    incumbent_version: int | None = None
    incumbent_id: str | None = None
    """Its candidate's. Numbers begin again when a registered model is deleted."""
    last_move_s: float = 0
    """Of the slot's alias, as far as the run saw."""
    differences: tuple[Difference, ...] = ()
    """Of the candidate's settings from the incumbent's."""


class Boot(Part):
    boot: BootFigures | None = None
    kernel_path: str | None = None
    reused: bool = False
    """The verdict rests on cached results alone; the candidate was not booted."""


class CacheKeys(Part):
    evidence: str | None = None
    baseline_evidence: str | None = None
    reference: str | None = None


class Scores(Part):
    tasks: tuple[TaskResult, ...] = ()
    against_source: tuple[TaskResult, ...] = ()
    """After a conversion, the same tasks against its own source."""
    overall: Overall | None = None
    overall_against_source: Overall | None = None
    passed_early: bool = False
    """The gate was satisfied before the end of the suite."""
    pooled: Pooled | None = None
    pace: Pace | None = None


class Drifts(Part):
    drift: Drift | None = None
    drift_parts: tuple[WeighedDrift, ...] = ()
    diverged: tuple[Divergence, ...] = ()
    changed: tuple[str, ...] = ()
    """In a rehearsal, how the stack differs from the old one."""


class Endurance(Part):
    soak: Soak | None = None
    health: Health | None = None
    card_held_s: float | None = None
    """Without any wait for the GPU."""


class Delivery(Part):
    run_id: str | None = None
    url: str | None = None


class Promotion(Part):
    promoted: bool = False
    version: int | None = None
    """The model version that holds this candidate."""
    accepted: str = ""
    """A person's reason for promoting it, though it was inconclusive."""
    overtaken: bool = False
    """Another promotion, or a change to the slot, came first."""
