"""What a triage was asked to do, checked before anything is started."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dropgate.checkpoint.source import Reference, parse_reference
from dropgate.config.site import Site, Slot, load_site, site_path
from dropgate.conversion.recipe import Recipe, load_recipe
from dropgate.engine.environment import Engine, choose_engine
from dropgate.engine.flags import Flags
from dropgate.errors import InputError
from dropgate.evaluation.suite import Suite, find_suite, load_suite
from dropgate.hardware.machine import Machine, this_machine


@dataclass(frozen=True)
class Brief:
    """The site's side of a triage: all that the checks need to know besides the checkpoint."""

    site: Site
    slot_name: str
    slot: Slot
    machine: Machine
    engine: Engine
    flags: Flags
    base: bool = False
    quantize: str = "none"
    recipe: Recipe | None = None


@dataclass(frozen=True)
class Job:
    reference: Reference
    brief: Brief
    suite_name: str
    suite: Suite
    fresh: bool
    held_back: str
    """Why a pass will not be promoted; empty when it will."""
    command: str
    tags: Mapping[str, str]


def plan_brief(
    slot: str | None = None,
    vllm_args: Sequence[str] = (),
    *,
    base: bool = False,
    quantize: str | None = None,
    slot_optional: bool = False,
) -> Brief:
    site = load_site()
    if slot is None and slot_optional and len(site.slots) > 1:
        site = site.model_copy(update={"slots": {"default": Slot()} | site.slots})
    name = site.slot_name(slot)
    machine = this_machine(site)
    engine = choose_engine(site.slots[name].engine, on_cpu=machine.card.is_cpu)
    flags = site.slots[name].vllm_args | Flags.parse(vllm_args)
    quantize = quantize or site.slots[name].quantize
    recipe = None if quantize == "none" else load_recipe("nvfp4" if quantize == "auto" else quantize)
    if recipe and "--quantization" in flags:
        raise InputError(f"--quantization cannot go with a conversion ({quantize}).", "Keep one of the two.")
    return Brief(site, name, site.slots[name], machine, engine, flags, base, quantize, recipe)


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
) -> Job:
    reference = parse_reference(model)
    brief = plan_brief(slot, vllm_args or (), base=base, quantize=quantize)
    own_suite = find_suite(brief.slot.suite, site_path().parent)
    path = find_suite(suite) if suite else own_suite
    if brief.machine.role == "sandbox":
        held_back = "Not promoted: this host is a sandbox."
    elif path != own_suite:
        held_back = f"Not promoted: only the slot's own suite ({brief.slot.suite}) promotes."
    else:
        held_back = "" if promote else "Run it again without --no-promote to promote it; the evidence is reused."
    words = ["dropgate", "triage", model, f"--slot={brief.slot_name}", *([f"--suite={suite}"] if suite else [])]
    words += [f"--quantize={quantize}"] if quantize else []
    words += ["--base"] * base + ["--no-promote"] * (not promote) + [f"--vllm-arg={arg}" for arg in vllm_args or ()]
    return Job(reference, brief, Path(path).stem, load_suite(path), fresh, held_back, shlex.join(words), tags or {})
