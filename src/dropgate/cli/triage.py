"""`dropgate triage` and `dropgate adopt`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from dropgate.cli.options import AsJson, Base, Detach, Here, Model, SlotName, Verbose, VllmArgs, Whole
from dropgate.cli.terminal import Terminal, command, plain
from dropgate.cli.views import cost_view, outcome_view
from dropgate.findings import verdict_of
from dropgate.runtime.processes import importing

if TYPE_CHECKING:
    from dropgate.orchestration.orchestrator import Meanwhile
    from dropgate.pipeline.request import Job, TriageRequest

Quantize = Annotated[
    str | None,
    typer.Option(help="Convert it first with this recipe, such as nvfp4. auto: only if it does not fit. none: never."),
]


def triage(
    model: Model,
    slot: SlotName = None,
    suite: Annotated[
        str | None, typer.Option(help="A suite's name or file. Only a run of the slot's own can be promoted.")
    ] = None,
    quantize: Quantize = None,
    no_promote: Annotated[bool, typer.Option("--no-promote", help="Do not promote it, even if it passes.")] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Ignore the response cache, and ask every item again.")
    ] = False,
    vllm_arg: VllmArgs = None,
    base: Base = False,
    here: Here = False,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate the items, download and GPU time, and boot nothing.")
    ] = False,
    whole: Whole = False,
) -> None:
    """Check a checkpoint, evaluate it on vLLM, log the verdict, and promote it if it passes."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.pipeline.request import TriageRequest

        request = TriageRequest(
            model=model,
            slot=slot,
            suite=suite,
            promote=not no_promote,
            fresh=fresh,
            quantize=quantize,
            vllm_args=vllm_arg,
            base=base,
            here=here,
            whole=whole,
        )
        _dry_run(terminal, request) if dry_run else _triage(terminal, request, detach)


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
        from dropgate.pipeline.request import TriageRequest

        request = TriageRequest(model=model, slot=slot, vllm_args=vllm_arg, base=base, here=here, adopt=True)
        _triage(terminal, request, detach)


def _triage(terminal: Terminal, request: "TriageRequest", detach: bool) -> NoReturn:
    from dropgate.pipeline.request import plan_job

    job = plan_job(request)  # Bad input is refused here, before Prefect is started.
    terminal.say(f"Triage of {job.model_ref.name} for slot {job.settings.slot_name}")
    run_to_verdict(terminal, "triage", job, detach=detach, meanwhile=partial(_head_start, job))


def _dry_run(terminal: Terminal, request: "TriageRequest") -> NoReturn:
    """It exits with 0 unless what shows already would end the run."""
    from dropgate.pipeline.dry_run import cost_of
    from dropgate.pipeline.request import plan_job

    terminal.stage_began("sizing it up")
    cost = cost_of(plan_job(request))
    code = verdict_of(finding for finding in cost.findings if finding.ends_run).exit_code
    terminal.answer(cost.model_dump(mode="json"), *cost_view(cost), code=code)


def run_to_verdict(
    terminal: Terminal, flow: str, job: "Job", *, detach: bool, meanwhile: "Meanwhile" = dict
) -> NoReturn:
    """Runs a flow that ends in a verdict, and shows that."""
    from dropgate.orchestration.deployments import HandedOver
    from dropgate.orchestration.starting import start_flow
    from dropgate.outcome.run import Outcome

    terminal.stage_began("starting Prefect")
    parameters, site = {**job.parameters, "here": job.here}, job.settings.site
    outcome = start_flow(site, flow, Outcome, parameters, here=job.here, detach=detach, meanwhile=meanwhile)
    if isinstance(outcome, HandedOver):
        terminal.answer(outcome.model_dump(mode="json"), plain(outcome))
    terminal.answer(outcome.model_dump(mode="json"), *outcome_view(outcome), code=outcome.verdict.exit_code)


def _head_start(job: "Job") -> dict[str, object]:
    from dropgate.orchestration.orchestrator import load_flow
    from dropgate.pipeline.head_start import HeadStart

    with importing():
        (head_start := HeadStart(job)).begin()
        load_flow("triage")
        from dropgate.evaluation.dataset.harness import import_harness
        from dropgate.pipeline.stages.baseline import on_slots_engine

        on_slots_engine(job)  # Opens MLflow, which then stays open.
        if not head_start.found_a_fault:
            import_harness()
    return {"head_start": head_start}
