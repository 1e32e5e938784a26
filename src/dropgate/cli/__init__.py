"""The command line. Commands import what they need when they run, so that each starts quickly."""

import gc
import os
from collections.abc import Callable
from typing import Annotated

import typer

from dropgate.cli import (
    check,
    compare,
    daily,
    diagnose,
    doctor,
    evaluate,
    fleet,
    planning,
    production,
    records,
    sweep,
    triage,
    upgrades,
)
from dropgate.runtime.build import build
from dropgate.runtime.processes import NO_TELEMETRY, collect_rarely

app = typer.Typer(
    help="Triage new LLM checkpoints: does it fit, does it work, is it good?\n\n"
    "Exit codes: 0 pass, 1 fail, 2 bad usage or input, 3 inconclusive, 4 error.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
COMMANDS: dict[str, dict[Callable[..., None], str]] = {
    "Judge a model": {
        triage.triage: "HuggingFaceTB/SmolLM2-135M-Instruct --no-promote",
        evaluate.evaluate: "--url http://production:8000/v1 --model chat --suite quick",
        check.check: "--template chat_template.jinja --tools",
        planning.fit: "./Llama-3.3-70B --gpu h100-nvl --quantization fp8 --max-model-len 32k",
        planning.size: "./Llama-3.3-70B --max-model-len 32k --concurrency 16",
        sweep.sweep: "org/name --search --budget 8h",
        fleet.watch: "--every 10m",
    },
    "Review": {
        records.status: "--recent 50",
        daily.runs: "--slot chat --verdict fail --since 7d",
        daily.logs: "latest --follow",
        daily.cancel: "3f2a --reason 'the wrong revision'",
        records.ui: "--port 5001 --no-browser",
        records.report: "RUN -o report.html",
        diagnose.diagnose: "engine.log",
        compare.compare: "results/old results/new --margin 2",
    },
    "Production": {
        triage.adopt: "org/name --slot chat --vllm-arg=--max-model-len=32k",
        production.promote: "RUN --accept 'the lost items are mislabelled'",
        daily.reject: "RUN --reason 'its licence does not suit us'",
        production.rollback: "chat --reason 'tool calls time out'",
        production.serve: "chat --port 8000",
        sweep.export: "RUN ./Llama-3.3-70B-NVFP4 --repo acme/Llama-3.3-70B-NVFP4",
        upgrades.rehearse: "chat --vllm-version 0.36.0 --soak 48h",
        upgrades.loadtest: "chat --concurrency 8 --concurrency 64",
    },
    "Set up": {
        fleet.init: "--slot chat",
        doctor.doctor: "--boot",
        fleet.deploy: "--json",
        fleet.worker: "",
        sweep.gc: "--budget 500G --dry-run",
    },
}
"""By the heading that `--help` lists them under, each with an example."""

for heading, commands in COMMANDS.items():
    for function, example in commands.items():
        app.command(
            rich_help_panel=heading,
            epilog=f"Example: dropgate {function.__name__} {example}",
            context_settings=planning.TAKES_VLLM_FLAGS if function in (planning.fit, planning.size) else None,
        )(function)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"dropgate {build()}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.update(NO_TELEMETRY)
    collect_rarely()
    try:
        app(prog_name="dropgate")
    finally:
        gc.freeze()
