"""`dropgate rehearse` and `dropgate loadtest`."""

from typing import Annotated

import typer

from dropgate.cli.options import AsJson, Detach, Here, Slot, Verbose, VllmArgs, Whole
from dropgate.cli.terminal import command, plain
from dropgate.cli.triage import run_to_verdict
from dropgate.cli.views import link_view, table
from dropgate.config.units import seconds_of
from dropgate.errors import InputError


def rehearse(
    slot: Slot,
    vllm_version: Annotated[str | None, typer.Option(help="The version to try. Default: the slot's.")] = None,
    vllm_arg: VllmArgs = None,
    soak: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Then run mixed load for this long, such as 48h.")
    ] = None,
    here: Here = False,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    whole: Whole = False,
) -> None:
    """Test the slot's production model on a new vLLM version, driver or flags."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        seconds_of("--soak", soak)
        from dropgate.pipeline.rehearsal.stages import plan_rehearsal

        job = plan_rehearsal(slot, vllm_version, vllm_arg, soak, here, whole).job
        run_to_verdict(terminal, "rehearse", job, detach=detach)


def loadtest(
    slot: Slot,
    duration: Annotated[str, typer.Option(help="Shared among the levels of concurrency.")] = "10m",
    concurrency: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable. Default: the slot's.")] = None,
    url: Annotated[str | None, typer.Option(help="Where the slot is served, if not by `dropgate serve`.")] = None,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Measure the served slot's speed, on its production host. The exit code is 1 if a target is missed."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.evaluation.dataset.prompts import read_prompts
        from dropgate.loadtest.figures import LoadTest
        from dropgate.orchestration.deployments import HandedOver
        from dropgate.orchestration.starting import start_flow
        from dropgate.pipeline.settings import load_settings

        settings = load_settings(slot)
        read_prompts(settings.slot.load.prompts)
        if seconds_of("--duration", duration) < 1:
            raise InputError("--duration must be at least 1s.")
        parameters = {"slot": slot, "duration": duration, "concurrency": concurrency, "url": url}
        test = start_flow(settings.site, "loadtest", LoadTest, parameters, here=True, detach=detach)
        if isinstance(test, HandedOver):
            terminal.answer(test.model_dump(mode="json"), plain(test))
        rows = [
            (
                level.concurrency,
                level.requests,
                f"{level.ttft_p50_ms:,.0f} / {level.ttft_p99_ms:,.0f}",
                f"{level.itl_p50_ms:,.1f} / {level.itl_p99_ms:,.1f}",
                f"{level.latency_p50_ms:,.0f} / {level.latency_p99_ms:,.0f}",
                f"{level.tokens_per_s:,.0f}",
                "" if level.cost_per_million_tokens is None else f"{level.cost_per_million_tokens:,.2f}",
            )
            for level in test.levels
        ]
        headings = ("at once", "requests", "first token", "between tokens", "latency", "tokens/s", "cost a million")
        shown = (plain("Times are p50 / p99, in ms.", "dim"), table(headings, rows), plain(f"\n{test.summary}"))
        terminal.answer(
            test.model_dump(mode="json"), *shown, *link_view(test.url), code=int(test.targets_hold is False)
        )
