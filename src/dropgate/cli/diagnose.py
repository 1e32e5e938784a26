"""`dropgate diagnose`."""

import sys
from collections import deque
from pathlib import Path
from typing import Annotated

import typer

from dropgate.cli.options import AsJson, Verbose
from dropgate.cli.terminal import command, plain
from dropgate.config.files import encoding_of
from dropgate.credentials import redact
from dropgate.errors import InputError
from dropgate.runtime.values import MIB

MOST_BYTES = 16 * MIB
"""Of a longer log only the end is read, which is where a process stops."""
HEADLINES = {
    "model": "The checkpoint is at fault, or this vLLM cannot load it.",
    "card": "This kind of GPU lacks a kernel or a resource.",
    "host": "The machine is at fault.",
    "flags": "The settings are at fault.",
    "unknown": "The cause is not known.",
}


def diagnose(
    log: Annotated[Path, typer.Argument(help="Any log of vLLM's, or - for standard input.")],
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Say why vLLM stopped: the model, the GPU, the host, the flags, or unknown."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.engine.diagnosis.root_cause import root_cause

        if not (text := _end_of(log)).strip():
            raise InputError(f"{log} is empty.")
        cause = root_cause(text)
        data = {"cause": cause.fault, "line": redact(cause.text), "fix": cause.fix}
        headline = plain(cause.fault.upper(), "bold") + plain(f"  {HEADLINES[cause.fault]}")
        terminal.answer(data, headline, plain(f"  | {cause.text}", "dim"), plain(f"  fix: {cause.fix}"))


def _end_of(log: Path) -> str:
    try:
        with sys.stdin.buffer if log == Path("-") else log.open("rb") as file:
            data = b"".join(deque(iter(lambda: file.read(MIB), b""), MOST_BYTES // MIB))
    except OSError as error:
        raise InputError(f"Cannot read {log}: {error.strerror}.") from None
    return data.decode(encoding_of(data), "replace")
