"""What a run was asked to do, checked before anything is started."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dropgate.checkpoint.companions import companions_named
from dropgate.checkpoint.source import Reference, parse_reference
from dropgate.config.flags import Flags
from dropgate.config.site import site_path
from dropgate.evaluation.suite import Suite, find_suite, load_suite
from dropgate.pipeline.settings import Settings, load_settings
from dropgate.pipeline.terms import terms_of
from dropgate.runtime.values import Frozen

WAITS = "It waits for approval: dropgate promote {run}"
FOR_ONE_RUN = ("screen_only", "budget_hours")
"""Parameters that do not hold when the run is judged again."""


class Approval(Frozen):
    candidate_id: str
    by: str
    knew_of: tuple[str, ...] = ()
    """The codes of the reservations in the run that this person saw."""


@dataclass(frozen=True)
class Job:
    reference: Reference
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
    needs_whole_suite: bool = True
    """False for a run that promotes nothing, which may stop early on a pass too."""
    terms: str = ""
    """From before the suite was read, so that no edit goes unseen."""
    incumbents_room: int | None = None
    """The tokens that the incumbent's context leaves beside its thinking, if it reasons."""

    screens: bool = False
    """It ends once a conversion's drift is known."""

    def exactly(self) -> "Job":
        """With plans from dry boots. Its `fit` then leaves the judgement to the stage `dry_boot`, which must follow."""
        return replace(self, settings=replace(self.settings, exact=True))

    @property
    def in_sweep(self) -> bool:
        return "variant" in self.tags

    @property
    def shares_replies(self) -> bool:
        return self.settings.site.is_fleet and not self.settings.site.not_trusted

    @property
    def may_move(self) -> bool:
        return self.settings.site.is_fleet and not self.here


def plan_job(
    model: str,
    *,
    slot: str | None = None,
    suite: str | None = None,
    promote: bool = True,
    fresh: bool = False,
    vllm_args: Sequence[str] | None = None,
    base: bool = False,
    quantize: str | None = None,
    tags: Mapping[str, str] | None = None,
    wait: bool = False,
    adopt: bool = False,
    here: bool = False,
    approved: Approval | Mapping[str, Any] | None = None,
    screen_only: bool = False,
    budget_hours: float | None = None,
) -> Job:
    parameters = {name: value for name, value in locals().items() if name not in FOR_ONE_RUN}
    reference, arguments = parse_reference(model), list(vllm_args or ())
    settings = load_settings(slot, arguments, base=base, quantize="none" if adopt else quantize)
    terms = terms_of(settings.slot, settings.site)
    if adopt:
        settings = replace(settings, slot=settings.slot.model_copy(update={"fallbacks": ()}))
    if budget_hours is not None:
        hours = min(budget_hours, settings.slot.budget or budget_hours)
        settings = replace(settings, slot=settings.slot.model_copy(update={"budget": hours}))
    own_suite = find_suite(settings.slot.suite, site_path().parent)
    path = find_suite(suite) if suite else own_suite
    barred = bar(settings) or (
        f"Only the slot's own suite ({settings.slot.suite}) promotes." if path != own_suite else ""
    )
    approval = Approval.model_validate(approved) if approved else None
    if barred:
        held_back = f"Not promoted. {barred}"
    elif not promote:
        held_back = "To put it in production: dropgate promote {run}"
    else:
        held_back = WAITS if (wait or settings.slot.policy.approval) and not (adopt or approval) else ""
    words = ["dropgate", "adopt" if adopt else "triage", model, f"--slot={settings.slot_name}"]
    words += [f"--{name}={parameters[name]}" for name in ("suite", "quantize") if parameters[name]]
    words += ["--base"] * base + ["--no-promote"] * (not promote or wait) + [f"--vllm-arg={arg}" for arg in arguments]
    # Another host would not have this one's files.
    own_files = reference.is_folder or (suite or path.stem) != path.stem or names_own_files(Flags.parse(arguments))
    parameters |= {"model": reference.name if reference.is_folder else model, "slot": settings.slot_name}
    parameters |= {"here": here or own_files, "approved": approval and approval.model_dump(mode="json")}
    return Job(
        reference,
        settings,
        path.stem,
        load_suite(path),
        shlex.join(words),
        parameters,
        fresh=fresh,
        barred=barred,
        held_back=held_back,
        approved=approval,
        adopts=adopt,
        here=here or own_files,
        tags=tags or {},
        needs_whole_suite=promote and not barred,
        terms=terms,
        screens=screen_only,
    )


def names_own_files(flags: Flags) -> bool:
    return "--chat-template" in flags or any(parse_reference(name).is_folder for name in companions_named(flags))


def bar(settings: Settings) -> str:
    production, where = settings.production, settings.site.not_trusted
    reasons = [f"It ran on {where}."] if where else []
    if settings.machine.card.is_cpu and not production.card.is_cpu:
        reasons.append(f"It ran on a CPU's engine, which {production.name} does not use.")
    return " ".join(reasons)
