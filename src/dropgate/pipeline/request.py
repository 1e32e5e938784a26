"""What a run was asked to do, checked before anything is started."""

import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import Field

from dropgate.checkpoint.companions import companions_named
from dropgate.checkpoint.source import ModelRef, parse_model_ref
from dropgate.config.flags import Flags
from dropgate.config.site import Slot, site_path
from dropgate.evaluation.suite import Suite, find_suite, load_suite
from dropgate.gate.standard import Standard
from dropgate.outcome.run import Outcome
from dropgate.pipeline.criteria import criteria_of
from dropgate.pipeline.settings import Settings, load_settings
from dropgate.runtime.values import Frozen

WAITS = "It waits for approval: dropgate promote {run}"


class Approval(Frozen):
    candidate_id: str
    by: str
    knew_of: tuple[str, ...] = ()
    """The codes of the reservations in the run that this person saw."""


class TriageRequest(Frozen):
    """The triage flow's parameters, which `flows/triage.py` explains."""

    model: str
    slot: str | None = None
    suite: str | None = None
    promote: bool = True
    fresh: bool = False
    vllm_args: list[str] | None = None
    base: bool = False
    quantize: str | None = None
    tags: dict[str, str] | None = None
    wait: bool = False
    adopt: bool = False
    here: bool = False
    approved: Approval | None = None
    whole: bool = False
    screen_only: bool = Field(default=False, exclude=True)
    budget_hours: float | None = Field(default=None, exclude=True)
    """These two do not hold when the run is judged again."""

    @property
    def command(self) -> str:
        words = ["dropgate", "adopt" if self.adopt else "triage", self.model, f"--slot={self.slot}"]
        words += [f"--{name}={value}" for name, value in (("suite", self.suite), ("quantize", self.quantize)) if value]
        words += ["--base"] * self.base + ["--whole"] * self.whole + ["--no-promote"] * (not self.promote or self.wait)
        return shlex.join(words + [f"--vllm-arg={argument}" for argument in self.vllm_args or ()])


@dataclass(frozen=True)
class Job:
    model_ref: ModelRef
    settings: Settings
    suite_name: str
    suite: Suite
    command: str
    parameters: Mapping[str, Any]
    """The flow's, with which the run can be started again on any host."""
    kind: Literal["triage", "rehearsal"] = "triage"
    fresh: bool = False
    barred: str = ""
    """Why not even `promote` can take this run."""
    held_back: str = ""
    """What is said of a pass that is not promoted at once."""
    approved: Approval | None = None
    adopts: bool = False
    here: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    may_promote: bool = True
    whole: bool = False
    """Every item is answered, whatever is known before."""
    terms: str = ""
    """From before the suite was read, so that no edit goes unseen."""
    incumbents_room: int | None = None
    """The tokens that the incumbent's context leaves beside its thinking, if it reasons."""

    screens: bool = False
    """It ends once a conversion's drift is known."""

    def exactly(self) -> "Job":
        """With plans from dry boots. Its `fit` then leaves the judgement to the stage `dry_boot`, which must follow."""
        return replace(self, settings=replace(self.settings, exact=True))

    def opening_outcome(self, flow_run_url: str | None = None) -> Outcome:
        settings = self.settings
        return Outcome(
            kind=self.kind,
            barred=self.barred,
            parameters=dict(self.parameters),
            terms=self.terms,
            site_engine=settings.site_engine,
            flow_run_url=flow_run_url,
            model=self.model_ref.name,
            slot=settings.slot_name,
            suite=self.suite_name,
            engine=str(settings.engine),
            host=settings.machine.name,
            gpu=settings.machine.gpu,
            driver=settings.machine.driver,
            command=self.command,
            tags=dict(self.tags),
            started_s=time.time(),
        )

    @property
    def standard(self) -> Standard:
        policy = self.settings.slot.policy
        return Standard(policy.gate, policy.drop_points, same_weights=self.kind == "rehearsal")

    @property
    def in_sweep(self) -> bool:
        return "variant" in self.tags

    @property
    def shares_replies(self) -> bool:
        return self.settings.site.is_fleet and not self.settings.site.not_trusted

    @property
    def may_move(self) -> bool:
        return self.settings.site.is_fleet and not self.here


def plan_job(request: TriageRequest) -> Job:
    model_ref, arguments = parse_model_ref(request.model), request.vllm_args or []
    quantize = "none" if request.adopt else request.quantize
    settings = load_settings(request.slot, arguments, base=request.base, quantize=quantize)
    terms, slot = criteria_of(settings.slot, settings.site), settings.slot
    if request.adopt:
        slot = slot.model_copy(update={"fallbacks": ()})
    if (hours := request.budget_hours) is not None:
        slot = slot.model_copy(update={"budget": min(hours, slot.budget or hours)})
    own_suite = find_suite(slot.suite, site_path().parent)
    path = find_suite(request.suite) if request.suite else own_suite
    barred = bar(settings) or (f"Only the slot's own suite ({slot.suite}) promotes." if path != own_suite else "")
    # Another host would not have this one's files.
    own_files = model_ref.is_folder or request.suite not in (None, path.stem) or names_own_files(Flags.parse(arguments))
    model = model_ref.name if model_ref.is_folder else request.model
    request = request.model_copy(update={"model": model, "slot": settings.slot_name, "here": request.here or own_files})
    return Job(
        model_ref,
        replace(settings, slot=slot),
        path.stem,
        load_suite(path),
        request.command,
        request.model_dump(mode="json"),
        fresh=request.fresh,
        barred=barred,
        held_back=f"Not promoted. {barred}" if barred else _held_back(request, slot),
        approved=request.approved,
        adopts=request.adopt,
        here=request.here,
        tags=request.tags or {},
        may_promote=request.promote and not barred,
        whole=request.whole,
        terms=terms,
        screens=request.screen_only,
    )


def _held_back(request: TriageRequest, slot: Slot) -> str:
    if not request.promote:
        return "To put it in production: dropgate promote {run}"
    return WAITS if (request.wait or slot.policy.approval) and not (request.adopt or request.approved) else ""


def names_own_files(flags: Flags) -> bool:
    return "--chat-template" in flags or any(parse_model_ref(name).is_folder for name in companions_named(flags))


def bar(settings: Settings) -> str:
    production, where = settings.production, settings.site.not_trusted
    reasons = [f"It ran on {where}."] if where else []
    if settings.machine.spec.is_cpu and not production.spec.is_cpu:
        reasons.append(f"It ran on a CPU's engine, which {production.name} does not use.")
    return " ".join(reasons)
