"""`dropgate check`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dropgate.cli.memory_view import plan_view
from dropgate.cli.options import AsJson, Base, SlotName, Verbose, VllmArgs
from dropgate.cli.terminal import command
from dropgate.cli.views import findings_view, verdict_line
from dropgate.errors import InputError
from dropgate.findings import Finding, Verdict, apply_waivers, note, verdict_of, worst_first

if TYPE_CHECKING:
    from dropgate.fit.plan import Plan
    from dropgate.pipeline.settings import Settings


def check(
    model: Annotated[
        str | None, typer.Argument(help="A hub model or a folder. Leave it out to check only --template.")
    ] = None,
    template: Annotated[
        Path | None, typer.Option(help="A Jinja file. With MODEL, it replaces the model's own.")
    ] = None,
    tools: Annotated[bool, typer.Option("--tools", help="Fail if the template mishandles tool calls.")] = False,
    pull: Annotated[bool, typer.Option("--pull", help="Download a hub model's weights, to scan them too.")] = False,
    slot: SlotName = None,
    vllm_arg: VllmArgs = None,
    base: Base = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    gpu: Annotated[str | None, typer.Option(help="Also dry-boot it in vLLM for this GPU, such as h100-nvl.")] = None,
) -> None:
    """Run every check that needs no GPU, on a checkpoint or on a chat template alone."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.files import read_text
        from dropgate.config.flags import Flags
        from dropgate.pipeline.settings import load_settings

        if model is None and template is None:
            raise InputError("There is nothing to check.", "Name a MODEL, or a file with --template.")
        if gpu and model is None:
            raise InputError("--gpu needs a MODEL.")
        settings = load_settings(slot, vllm_arg or (), base=base, slot_optional=True)
        needs = settings.slot.needs.model_copy(update={"tools": tools or settings.slot.needs.tools})
        own = Flags.of(chat_template=read_text(template) if template else None)
        settings = replace(settings, slot=settings.slot.model_copy(update={"needs": needs}), flags=settings.flags | own)
        if gpu:
            from dropgate.pipeline.planning import on_gpu

            settings = on_gpu(settings, gpu)
        terminal.stage_began("checking")
        found, plan = _checkpoint(model, settings, pull) if model else (_template(settings), None)
        findings = apply_waivers(found, settings.slot.waive)
        verdict = verdict_of(findings)
        reason = (
            f"No blocking problems found. vLLM {'built it with no GPU' if plan and plan.exact else 'was not started'}."
            if verdict is Verdict.PASS
            else worst_first(findings)[0].message
        )
        data = {"verdict": verdict, "findings": [finding.model_dump(mode="json") for finding in findings]}
        planned = {"fit": plan.model_dump(mode="json")} if plan else {}
        shown = plan_view(plan, ()) if plan and plan.exact and plan.answer != "impossible" else ()
        terminal.answer(
            data | planned, *shown, *findings_view(findings), verdict_line(verdict, reason), code=verdict.exit_code
        )


def _template(settings: "Settings") -> list[Finding]:
    from dropgate.checks.template import check_template
    from dropgate.template.facts import RenderedTemplate
    from dropgate.template.rendering import Order
    from dropgate.template.sandbox import render

    return check_template(
        RenderedTemplate(
            render(Order.from_flags(settings.flags, release=settings.engine.release)), settings.slot.needs.tools
        )
    )


def _checkpoint(model: str, settings: "Settings", pull: bool) -> tuple[list[Finding], "Plan | None"]:
    from dropgate.checkpoint.source import parse_model_ref
    from dropgate.pipeline.stages.inspection import inspect, resolve

    def ended() -> bool:
        return any(finding.ends_run for finding in apply_waivers(findings, settings.slot.waive))

    staged = inspect(resolve(parse_model_ref(model)).value, settings)
    checkpoint, findings, plan = staged.value.checkpoint, list(staged.findings), None
    if settings.exact and not ended():
        from dropgate.pipeline.stages.fitting import choose

        chosen = choose(staged.value, settings)
        findings, plan = [*findings, *chosen.findings], next(iter(chosen.value.plans), None)
    if ended():
        return findings, plan
    if not pull and not all((checkpoint.folder / shard.name).exists() for shard in checkpoint.shards):
        absent = note("weights-not-scanned", "The weights are not on this machine.", "Pass --pull to scan them.")
        return [*findings, absent], plan
    from dropgate.checkpoint import pull as pulling
    from dropgate.checkpoint.scan import scan

    pulling.pull(checkpoint)
    return [*findings, *scan(checkpoint).findings], plan
