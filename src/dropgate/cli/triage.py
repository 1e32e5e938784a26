"""`dropgate triage`."""

from typing import Annotated, Any

import typer

from dropgate.cli.options import AsJson, Base, Model, SlotName, Verbose, VllmArgs
from dropgate.cli.terminal import command, plain
from dropgate.cli.views import conversion_view, findings_view, tasks_view, verdict_line
from dropgate.errors import UnjudgedError


def triage(
    model: Model,
    slot: SlotName = None,
    suite: Annotated[str | None, typer.Option(help="A suite's name or file. Only the slot's own promotes.")] = None,
    quantize: Annotated[
        str | None, typer.Option(help="Convert it first: nvfp4, nvfp4-gptq, nvfp4a16, fp8; auto, only to fit; or none.")
    ] = None,
    no_promote: Annotated[bool, typer.Option("--no-promote", help="Leave production alone on a pass.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Ignore stored evidence.")] = False,
    vllm_arg: VllmArgs = None,
    base: Base = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Check a checkpoint, evaluate it on vLLM, log the verdict, and promote it if it passes."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.pipeline.job import plan_job
        from dropgate.pipeline.orchestrator import run_flow
        from dropgate.registry.location import has_own_server

        options: dict[str, Any] = {"slot": slot, "suite": suite, "promote": not no_promote, "fresh": fresh}
        options |= {"vllm_args": vllm_arg, "base": base, "quantize": quantize}
        job = plan_job(model, **options)  # Bad input is refused here, before Prefect is started.
        terminal.say(f"Triage of {job.reference.name} for slot {job.brief.slot_name}, on {job.brief.machine.gpu}")
        terminal.stage_began("starting Prefect")
        try:
            outcome = run_flow("triage", model=model, **options)
        except UnjudgedError as error:
            outcome = error.outcome
        shown = [*tasks_view(outcome.tasks), *conversion_view(outcome), *findings_view(outcome.findings)]
        shown.append(verdict_line(outcome.verdict, outcome.reason))
        if outcome.next_step:
            shown.append(plain(f"Next: {outcome.next_step}"))
        if outcome.url:
            shown.append(plain(f"MLflow: {outcome.url}" + ("" if has_own_server() else " (after `dropgate ui`)")))
        terminal.answer(outcome.model_dump(mode="json"), *shown, code=outcome.verdict.exit_code)
