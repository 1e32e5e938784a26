"""The command line. Commands import what they need when they run, so that each starts quickly."""

import os

import typer

from dropgate.cli import records, triage
from dropgate.processes import NO_TELEMETRY

app = typer.Typer(
    help="Triage new LLM checkpoints: does it fit, does it work, is it good?\n\n"
    "Exit codes: 0 pass, 1 fail, 2 bad usage or input, 3 inconclusive, 4 error.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(epilog="Example: dropgate triage HuggingFaceTB/SmolLM2-135M-Instruct --no-promote")(triage.triage)
app.command()(records.status)
app.command()(records.ui)


def main() -> None:
    os.environ.update(NO_TELEMETRY)
    app(prog_name="dropgate")
