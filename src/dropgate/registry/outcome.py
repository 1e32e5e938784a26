"""All that is known about one run: what `--json` prints, and what MLflow keeps as `outcome.json`."""

import json
import shlex
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from dropgate.engine.candidate import Candidate
from dropgate.engine.flags import Flags
from dropgate.engine.log import BootFigures
from dropgate.errors import InputError
from dropgate.findings import Finding, Severity, Verdict, worst_first
from dropgate.fit.plan import Plan
from dropgate.gate.drift import Divergence, Drift, WeighedDrift
from dropgate.gate.soak import Soak
from dropgate.gate.task import TaskResult
from dropgate.hardware.health import Health
from dropgate.values import Frozen

FORMAT = 1
FILE_NAME = "outcome.json"


class StageTime(Frozen):
    name: str
    seconds: float
    summary: str


class Savings(Frozen):
    source_gib: float
    converted_gib: float
    kv_room_gained_gib: float | None
    """On production's card."""


class Outcome(Frozen):
    model_config = ConfigDict(extra="ignore")

    format: Literal[1] = 1
    kind: Literal["triage", "rehearsal"] = "triage"
    verdict: Verdict = Verdict.ERROR
    stage: str = "resolve"
    reason: str = ""
    next_step: str = ""
    findings: tuple[Finding, ...] = ()
    tasks: tuple[TaskResult, ...] = ()
    against_source: tuple[TaskResult, ...] = ()
    """After a conversion, the same tasks against its own source."""
    drift: Drift | None = None
    drift_parts: tuple[WeighedDrift, ...] = ()
    diverged: tuple[Divergence, ...] = ()
    changed: tuple[str, ...] = ()
    """In a rehearsal, how the stack differs from the old one."""
    soak: Soak | None = None
    health: Health | None = None
    savings: Savings | None = None
    kernel_path: str | None = None
    promoted: bool = False
    version: int | None = None
    """The model version that holds this candidate."""
    barred: str = ""
    """Why it can never be promoted."""
    accepted: str = ""
    """A person's reason for promoting it, though it was inconclusive."""
    overtaken: bool = False
    """Another promotion, or a change to the slot, came first."""
    run_id: str | None = None
    flow_run_url: str | None = None
    url: str | None = None

    model: str
    commit: str | None = None
    digest: str | None = None
    slot: str
    suite: str
    engine: str
    host: str
    gpu: str
    driver: str = ""
    command: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    terms: str = ""
    """Identifies the slot's settings and suite when it was judged."""
    site_engine: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    started_s: float
    stages: tuple[StageTime, ...] = ()

    candidate: Candidate | None = None
    placement: str = ""
    serving_flags: Flags = Flags()
    """Production's placement."""
    fit: tuple[Plan, ...] = ()
    """The bench's plan, then production's if that is another host."""
    boot: BootFigures | None = None
    reused: bool = False
    """The verdict rests on stored evidence alone; the candidate was not booted."""
    evidence: str | None = None
    reference: str | None = None
    baseline_evidence: str | None = None
    incumbent_version: int | None = None

    @classmethod
    def from_json(cls, text: str) -> Self:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise InputError(f"The run has format {data['format']}; this dropgate reads {FORMAT}.", "Upgrade dropgate.")
        return cls.model_validate(data)

    @property
    def whole(self) -> bool:
        return bool(self.tasks) and all(task.items_used == task.items for task in self.tasks)

    @property
    def title(self) -> str:
        """What was tried, short enough for a table of runs."""
        name = PurePosixPath(self.model).name + (f"@{self.commit[:7]}" if self.commit else "")
        if self.candidate and self.candidate.conversion:
            name += f" {self.candidate.conversion.recipe}"
        return f"{name} rehearsed on {self.engine}" if self.kind == "rehearsal" else name

    @property
    def pinned_command(self) -> str:
        """For the commit that was judged, wherever its branch has moved since."""
        words = shlex.split(self.command)
        if self.commit and self.kind == "triage":
            words[2:3] = [f"{self.model}@{self.commit}"]
        return shlex.join(words)

    def again(self) -> dict[str, Any]:
        """The flow's parameters for the same commit, on the evidence gathered so far."""
        pinned = {"model": f"{self.model}@{self.commit}"} if self.commit else {}
        return self.parameters | ({"fresh": False} | pinned if self.kind == "triage" else {})

    def updated(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def concluded(self, verdict: Verdict) -> Self:
        """With the verdict, its reason in a sentence, and the next step."""
        deciding = [f for f in worst_first(self.findings) if f.severity in (Severity.BLOCK, Severity.HOLD)]
        if deciding:
            return self.updated(verdict=verdict, reason=deciding[0].message, next_step=deciding[0].fix)
        compared = any(task.baseline_score is not None for task in self.tasks)
        against = f"within its margin of version {self.incumbent_version}" if compared else "at or above its floor"
        against += ", and within its margin of the source" if self.against_source else ""
        against += ", and its drift is within the threshold" if self.drift_parts else ""
        path = f" NVFP4 ran {self.kernel_path}." if self.kernel_path else ""
        return self.updated(
            verdict=verdict, reason=f"Every blocking task of {self.suite} is {against}.{path}", next_step=""
        )
