"""`dropgate triage` and `dropgate adopt`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from dropgate.cli.options import AsJson, Base, Detach, Here, Model, SlotName, Verbose, VllmArgs
from dropgate.cli.terminal import Terminal, command, plain
from dropgate.cli.views import cost_view, outcome_view
from dropgate.findings import verdict_of
from dropgate.runtime.processes import importing

if TYPE_CHECKING:
    from dropgate.orchestration.deployments import HandedOver
    from dropgate.outcome.run import Outcome
    from dropgate.pipeline.request import Job

Quantize = Annotated[
    str | None, typer.Option(help="Convert it first: nvfp4-mixed, nvfp4, nvfp4a16, fp8...; auto, only to fit; or none.")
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
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what it would cost, and boot nothing.")] = False,
) -> None:
    """Check a checkpoint, evaluate it on vLLM, log the verdict, and promote it if it passes."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        options = {"slot": slot, "suite": suite, "promote": not no_promote, "fresh": fresh, "quantize": quantize}
        if dry_run:
            _dry_run(terminal, model, vllm_args=vllm_arg, base=base, here=here, **options)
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
    from dropgate.pipeline.request import plan_job

    job = plan_job(model, **options)  # Bad input is refused here, before Prefect is started.
    terminal.say(f"Triage of {job.reference.name} for slot {job.settings.slot_name}")
    run_to_verdict(terminal, "triage", job, detach=detach)


def _dry_run(terminal: Terminal, model: str, **options: Any) -> NoReturn:
    """It exits with 0 unless what shows already would end the run."""
    from dropgate.pipeline.dry_run import cost_of
    from dropgate.pipeline.request import plan_job

    terminal.stage_began("sizing it up")
    cost = cost_of(plan_job(model, **options))
    code = verdict_of(finding for finding in cost.findings if finding.ends_run).exit_code
    terminal.answer(cost.model_dump(mode="json"), *cost_view(cost), code=code)


def run_to_verdict(terminal: Terminal, flow: str, job: "Job", *, detach: bool) -> NoReturn:
    """Runs a flow that ends in a verdict, and shows that."""
    from dropgate.orchestration.starting import start_flow
    from dropgate.outcome.run import Outcome

    terminal.stage_began("starting Prefect")
    parameters = {**job.parameters, "here": job.here}
    meanwhile = partial(_begin, job) if flow == "triage" else None
    options = {"here": job.here, "detach": detach}
    show_verdict(terminal, start_flow(job.settings.site, flow, Outcome, parameters, meanwhile=meanwhile, **options))


def _begin(job: "Job") -> None:
    from dropgate.orchestration.orchestrator import load_flow
    from dropgate.pipeline.head_start import found_a_fault
    from dropgate.pipeline.stages.inspection import look_at_once

    with importing():
        look_at_once(job.reference, job.exactly().settings)
        load_flow("triage")
        from dropgate.evaluation.dataset.harness import import_harness
        from dropgate.pipeline.stages.baseline import on_slots_engine

        on_slots_engine(job)  # Opens MLflow, which then stays open.
        if not found_a_fault("inspect"):
            import_harness()


def show_verdict(terminal: Terminal, outcome: "Outcome | HandedOver") -> NoReturn:
    from dropgate.orchestration.deployments import HandedOver

    if isinstance(outcome, HandedOver):
        terminal.answer(outcome.model_dump(mode="json"), plain(outcome))
    terminal.answer(outcome.model_dump(mode="json"), *outcome_view(outcome), code=outcome.verdict.exit_code)
