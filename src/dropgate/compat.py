"""Serves the import paths of earlier releases. mypy cannot see them, so dropgate's own code cannot use them."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

MOVED = {
    # A module.
    "checkpoint.config_checks": "checks.config",
    "checkpoint.file_checks": "checks.files",
    "checkpoint.tensor_checks": "checks.tensors",
    "conversion.shelf": "conversion.store",
    "engine.flags": "config.flags",
    "engine.probes": "probes.rounds",
    "engine.prompt_probes": "probes.prompts",
    "engine.reply_probes": "probes.replies",
    "engine.skill_probes": "probes.skills",
    "engine.subject": "probes.subject",
    "evaluation.asking": "evaluation.sender",
    "evaluation.comparison": "operations.compare",
    "evaluation.imprint": "evaluation.reference",
    "evaluation.own_items": "config.rows",
    "fleet.checkup": "operations.doctor",
    "fleet.queues": "config.queues",
    "fleet.turns": "fleet.lock",
    "fleet.watching": "operations.watch",
    "fleet.worker": "operations.worker",
    "hardware.catalogue": "config.catalogue",
    "pipeline.aftermath": "pipeline.card",
    "pipeline.cleaning": "operations.gc",
    "pipeline.orchestrator": "fleet.orchestrator",
    "pipeline.placing": "pipeline.placement",
    "pipeline.serving": "pipeline.chat_options",
    "pipeline.sharing": "pipeline.shared_replies",
    "pipeline.sweep_results": "outcome.sweep",
    "registry.outcome": "outcome.run",
    "speed": "loadtest",
    "speed.driving": "loadtest.benchmark",
    "speed.figures": "loadtest.figures",
    "speed.report": "loadtest.report",
    "template.checks": "checks.template",
    "template.token_checks": "checks.tokens",
    "template.tool_checks": "checks.tools",
    "template.turn_checks": "checks.turns",
    # A name. From here on, a module that has moved stands under its new path.
    "cli.triage:judge": "legacy:judge",
    "conversion.calibration:MAX_FILE_BYTES": "config.conversations:MAX_FILE_BYTES",
    "conversion.calibration:ROLES": "config.conversations:ROLES",
    "config.rows:read_own_items": "legacy:read_own_items",
    "conversion.store:check_engine_reads": "legacy:check_engine_reads",
    "pipeline.converting:KERNEL_FLAGS": "pipeline.original:KERNEL_FLAGS",
    "conversion.verify:GROUP": "conversion.schemes:GROUP",
    "conversion.verify:SPLIT_BY_INPUT": "conversion.obstacles:SPLIT_BY_INPUT",
    "conversion.verify:check_widths": "conversion.obstacles:check_widths",
    "conversion.verify:predicted_bytes": "legacy:predicted_bytes",
    "conversion.verify:FUSED": "checkpoint.quantisation:FUSED",
    "conversion.verify:Facts.global_scales": "legacy:global_scales",
    "engine.log:Fault": "engine.causes:Fault",
    "engine.log:OUT_OF_MEMORY": "engine.causes:OUT_OF_MEMORY",
    "engine.log:RootCause": "engine.diagnosis:RootCause",
    "engine.log:root_cause": "engine.diagnosis:root_cause",
    "engine.replies:THINK_TAGS": "legacy:THINK_TAGS",
    "engine.server:environment": "legacy:environment",
    "errors:UnjudgedError": "outcome.run:UnjudgedError",
    "evaluation.own_task:MATCHES": "evaluation.grading.matches:MATCHES",
    "evaluation.own_task:NUMBER": "evaluation.grading.numbers:NUMBER",
    "evaluation.own_task:task_config": "legacy:task_config",
    "evaluation.reference:FILE_NAME": "evaluation.reference:REFERENCE_FILE",
    "evaluation.reference:Imprint": "evaluation.reference:ReferenceAnswers",
    "evaluation.reference:take_imprint": "evaluation.reference:take_reference",
    "evaluation.sender:Asker": "evaluation.sender:Sender",
    "findings:Staged": "legacy:Staged",
    "fleet.deploying:HEARTBEAT_S": "fleet.liveness:HEARTBEAT_S",
    "fleet.dispatch:MOST_STARTS": "fleet.liveness:MOST_STARTS",
    "fleet.lock:turn": "fleet.lock:promotion_lock",
    "fleet.starting:deployment_of": "legacy:deployment_of",
    "fleet.starting:start": "legacy:start",
    "outcome.run:Savings": "outcome.parts:Savings",
    "outcome.run:StageTime": "outcome.parts:StageTime",
    "pipeline.approval:is_current": "legacy:is_current",
    "pipeline.approval:judge_again": "legacy:judge_again",
    "pipeline.baseline:keep_replies": "legacy:keep_replies",
    "pipeline.chat_options:choose_serving": "pipeline.chat_options:choose_chat_options",
    "pipeline.converting:Reference": "pipeline.converting:SourceResults",
    "pipeline.job:Brief": "pipeline.settings:Settings",
    "pipeline.job:plan_brief": "pipeline.settings:load_settings",
    "pipeline.job:terms_of": "legacy:terms_of",
    "pipeline.placement:production_of": "legacy:production_of",
    "pipeline.trial:imprint_of": "pipeline.trial:reference_of",
    "registry.promotion:check_may_move": "legacy:check_may_move",
    "registry.promotion:user": "legacy:user",
    "registry.store:ALIAS": "registry.models:ALIAS",
    "registry.store:EXPERIMENT": "registry.connection:EXPERIMENT",
    "registry.store:RunSummary": "registry.runs:RunSummary",
    "registry.store:SANDBOX": "registry.connection:SANDBOX",
    "registry.store:SPEED": "registry.runs:SPEED",
    "registry.store:STATE": "registry.shared_state:STATE",
    "registry.store:WEIGHTS": "registry.runs:WEIGHTS",
    # A member of a class: another of the same object's, or what a function makes of the object.
    "outcome.run:Outcome.updated": "legacy:updated",
    "pipeline.job:Job.brief": "settings",
    "pipeline.rehearsal:Before.imprint": "reference",
    "pipeline.run:Run.live": "legacy:live",
    "registry.store:Registry.artifact": "runs.artifact",
    "registry.store:Registry.candidate": "models.candidate",
    "registry.store:Registry.close_parent": "runs.close_parent",
    "registry.store:Registry.download_weights": "runs.download_weights",
    "registry.store:Registry.drop_state": "shared.drop",
    "registry.store:Registry.flips": "runs.flips",
    "registry.store:Registry.has_run": "runs.has",
    "registry.store:Registry.held": "models.held",
    "registry.store:Registry.incumbent": "models.incumbent",
    "registry.store:Registry.is_closed": "runs.is_closed",
    "registry.store:Registry.is_official": "runs.is_official",
    "registry.store:Registry.keep_state": "shared.keep",
    "registry.store:Registry.local_weights": "runs.local_weights",
    "registry.store:Registry.log_run": "runs.log",
    "registry.store:Registry.log_speed": "runs.log_speed",
    "registry.store:Registry.log_step": "runs.log_step",
    "registry.store:Registry.log_weights": "runs.log_weights",
    "registry.store:Registry.note_serving": "models.note_serving",
    "registry.store:Registry.open_run": "runs.open",
    "registry.store:Registry.outcome": "runs.outcome",
    "registry.store:Registry.parent_run": "runs.parent",
    "registry.store:Registry.point_alias": "models.point_alias",
    "registry.store:Registry.recent_runs": "runs.recent",
    "registry.store:Registry.register": "models.register",
    "registry.store:Registry.run_table": "runs.table",
    "registry.store:Registry.scores": "models.scores",
    "registry.store:Registry.slots": "models.slots",
    "registry.store:Registry.state": "shared.read",
    "registry.store:Registry.versions": "models.versions",
    "staged:Staged.record": "legacy:record",
    # A parameter.
    "loadtest.benchmark:check_host(brief)": "settings",
    "loadtest.benchmark:drive(brief)": "settings",
    "loadtest.benchmark:find_target(brief)": "settings",
    "pipeline.card:release_card(brief)": "settings",
    "pipeline.chat_options:choose_chat_options(brief)": "settings",
    "pipeline.fitting:fit(brief)": "settings",
    "pipeline.inspection:inspect(brief)": "settings",
    "pipeline.job:Job(brief)": "settings",
    "pipeline.job:bar(brief)": "settings",
    "pipeline.placement:blame_for_memory(brief)": "settings",
    "pipeline.placement:launch_of(brief)": "settings",
    "pipeline.placement:place(brief)": "settings",
    "pipeline.routing:best_host(brief)": "settings",
    "pipeline.routing:route(brief)": "settings",
    "serving.release:bring_up(brief)": "settings",
    "serving.release:prepare_release(brief)": "settings",
    "serving.service:Service(brief)": "settings",
    "pipeline.rehearsal:Before(imprint)": "reference",
}
"""What a release called it, and where it is now. `legacy.py` has those whose arguments have changed as well."""


def serve_old_paths() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, _: ModuleType | None = None, /) -> ModuleSpec | None:
        if not name.startswith("dropgate."):
            return None
        if name.removeprefix("dropgate.") in MOVED:
            return ModuleSpec(name, _Alias())
        if _entries(name) and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"dropgate.{MOVED[module.__name__.removeprefix('dropgate.')]}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        entries = _entries(module.__name__)

        def old_name(name: str) -> Any:
            if name not in entries:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return _find(entries[name])

        vars(module)["__getattr__"] = old_name
        for old, new in entries.items():
            if "." in old:
                kind, member = old.split(".")
                setattr(getattr(module, kind), member, _member(new))
            elif "(" in old:
                name, parameter = old.removesuffix(")").split("(")
                value = getattr(module, name)
                owner, name = (value, "__init__") if isinstance(value, type) else (module, name)
                setattr(owner, name, _also_taking(getattr(owner, name), parameter, new))


def _entries(module: str) -> dict[str, str]:
    prefix = f"{module.removeprefix('dropgate.')}:"
    return {old.removeprefix(prefix): new for old, new in MOVED.items() if old.startswith(prefix)}


def _find(path: str) -> Any:
    module, name = path.split(":")
    return getattr(import_module(f"dropgate.{module}"), name)


def _member(new: str) -> property:
    return property(lambda self: (_find(new) if ":" in new else attrgetter(new))(self))


def _also_taking(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if old in kwargs:
            kwargs[new] = kwargs.pop(old)
        return function(*args, **kwargs)

    return call
