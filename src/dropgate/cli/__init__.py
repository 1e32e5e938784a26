"""The command line. Commands import what they need when they run, so that each starts quickly."""

import gc
import os

import typer

from dropgate.cli import check, compare, doctor, fleet, planning, production, records, sweep, triage, upgrades
from dropgate.processes import NO_TELEMETRY, RARE_COLLECTION

app = typer.Typer(
    help="Triage new LLM checkpoints: does it fit, does it work, is it good?\n\n"
    "Exit codes: 0 pass, 1 fail, 2 bad usage or input, 3 inconclusive, 4 error.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(epilog="Example: dropgate triage HuggingFaceTB/SmolLM2-135M-Instruct --no-promote")(triage.triage)
app.command(epilog="Example: dropgate check --template chat_template.jinja --tools")(check.check)
app.command(
    context_settings=planning.TAKES_VLLM_FLAGS,
    epilog="Example: dropgate fit ./Llama-3.3-70B --gpu h100-nvl --quantization fp8 --max-model-len 32k",
)(planning.fit)
app.command(
    context_settings=planning.TAKES_VLLM_FLAGS,
    epilog="Example: dropgate size ./Llama-3.3-70B --max-model-len 32k --concurrency 16",
)(planning.size)
app.command(epilog="Example: dropgate compare results/old results/new --margin 2")(compare.compare)
app.command(epilog="Example: dropgate sweep org/name --recipe nvfp4 --recipe fp8")(sweep.sweep)
app.command(epilog="Example: dropgate gc --budget 500G --dry-run")(sweep.gc)
app.command(epilog="Example: dropgate adopt org/name --slot chat --vllm-arg=--max-model-len=32k")(triage.adopt)
app.command(epilog="Example: dropgate promote RUN --accept 'the lost items are mislabelled'")(production.promote)
app.command(epilog="Example: dropgate rollback chat --reason 'tool calls time out'")(production.rollback)
app.command(epilog="Example: dropgate serve chat --port 8000")(production.serve)
app.command(epilog="Example: dropgate rehearse chat --vllm-version 0.36.0 --soak 48h")(upgrades.rehearse)
app.command(epilog="Example: dropgate loadtest chat --concurrency 8 --concurrency 64")(upgrades.loadtest)
app.command(epilog="Example: dropgate init --slot chat")(fleet.init)
app.command(epilog="Example: PREFECT_API_URL=http://server:4200/api dropgate deploy")(fleet.deploy)
app.command(epilog="Example: DROPGATE_HOST=bench-1 dropgate worker")(fleet.worker)
app.command(epilog="Example: dropgate watch --every 10m")(fleet.watch)
app.command(epilog="Example: dropgate doctor --json")(doctor.doctor)
app.command(epilog="Example: dropgate status --recent 50")(records.status)
app.command(epilog="Example: dropgate report RUN -o report.html")(records.report)
app.command(epilog="Example: dropgate ui --port 5001 --no-browser")(records.ui)


def main() -> None:
    os.environ.update(NO_TELEMETRY)
    # Prefect and MLflow make millions of objects that live to the end. Collecting among them costs seconds.
    gc.set_threshold(RARE_COLLECTION)
    try:
        app(prog_name="dropgate")
    finally:
        gc.freeze()
