"""`dropgate triage` and `dropgate adopt`."""

from typing import Annotated, Any, NoReturn

import typer

from dropgate.cli.options import AsJson, Base, Detach, Here, Model, SlotName, Verbose, VllmArgs
from dropgate.cli.terminal import Terminal, command, plain
from dropgate.cli.views import outcome_view

Quantize = Annotated[
    str | None, typer.Option(help="Convert it first: nvfp4, nvfp4-gptq, nvfp4a16, fp8; auto, only to fit; or none.")
]


def triage(
    model: Model,
    slot: SlotName = None,
    suite: Annotated[str | None, typer.Option(help="A suite's name or file. Only the slot's own promotes.")] = None,
    quantize: Quantize = None,
    no_promote: Annotated[bool, typer.Option("--no-promote", help="Leave production alone on a pass.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Ignore stored evidence.")] = False,
    vllm_arg: VllmArgs = None,
    base: Base = False,
    here: Here = False,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Check a checkpoint, evaluate it on vLLM, log the verdict, and promote it if it passes."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        options = {"slot": slot, "suite": suite, "promote": not no_promote, "fresh": fresh, "quantize": quantize}
        _triage(terminal, model, detach, vllm_args=vllm_arg, base=base, here=here, **options)


def adopt(
    model: Model,
    slot: SlotName = None,
    vllm_arg: VllmArgs = None,
    base: Base = False,
    here: Here = False,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate what production already serves, as it serves it, and make it an empty slot's incumbent."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        _triage(terminal, model, detach, slot=slot, vllm_args=vllm_arg, base=base, here=here, adopt=True)


def _triage(terminal: Terminal, model: str, detach: bool, **options: Any) -> NoReturn:
    from dropgate.pipeline.job import plan_job

    job = plan_job(model, **options)  # Bad input is refused here, before Prefect is started.
    terminal.say(f"Triage of {job.reference.name} for slot {job.brief.slot_name}")
    judge(terminal, "triage", dict(job.parameters), here=job.here, detach=detach)


def judge(terminal: Terminal, flow: str, parameters: dict[str, Any], *, here: bool, detach: bool) -> NoReturn:
    """Runs a flow that ends in a verdict, and shows that."""
    from dropgate.fleet.starting import HandedOver, start
    from dropgate.registry.outcome import Outcome

    terminal.stage_began("starting Prefect")
    outcome = start(flow, Outcome, parameters, here=here, detach=detach)
    if isinstance(outcome, HandedOver):
        terminal.answer(outcome.model_dump(mode="json"), plain(outcome))
    terminal.answer(outcome.model_dump(mode="json"), *outcome_view(outcome), code=outcome.verdict.exit_code)
