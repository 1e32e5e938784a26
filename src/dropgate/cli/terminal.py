"""The terminal while a command runs: progress on standard error, the answer on standard output, and no noise."""

import json
import os
import shlex
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from dropgate.credentials import redact
from dropgate.errors import DropgateError, InputError
from dropgate.findings import Verdict, as_plain_text
from dropgate.runtime import progress
from dropgate.runtime.host_faults import host_fault
from dropgate.runtime.progress import duration

PLAIN_UPDATE_S = 20
"""How often progress is written where there is no terminal to redraw."""


def plain(text: object, style: str = "") -> Text:
    """With no markup."""
    return Text(as_plain_text(text), style=style)


class Terminal:
    def __init__(self, out: Console, err: Console, as_json: bool) -> None:
        self._out, self._err, self._as_json = out, err, as_json
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
        self._live = Progress(*columns, console=err, transient=True, redirect_stdout=False, redirect_stderr=False)

    def answer(self, data: Mapping[str, Any], *shown: RenderableType, code: int = 0) -> NoReturn:
        self.settle()
        if self._as_json:
            self._out.file.write(json.dumps(data, indent=2) + "\n")
        for part in () if self._as_json else shown:
            self._out.print(part, soft_wrap=isinstance(part, Text))
        raise typer.Exit(code)

    def answer_with_command(self, data: Mapping[str, Any], words: Sequence[str]) -> NoReturn:
        """For a shell to run, so nothing in it may change. A terminal would change tabs and act on escapes, so there
        they are spelt out, as bash and zsh read them."""

        def spelt_out(word: str) -> str:
            if word.replace("\n", "").isprintable() or not self._out.file.isatty():
                return shlex.quote(word)
            plain = set(range(32, 127)) - set(b"'\\")
            return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in word.encode()) + "'"

        self.settle()
        if not self._as_json:
            self._out.file.write(" ".join(map(spelt_out, words)) + "\n")
        self.answer(data)

    def refuse(self, message: str, fix: str, code: int) -> NoReturn:
        self.settle()
        self._err.print(plain("error: ", "bold red") + plain(f"{message} {fix}".strip()), soft_wrap=True)
        verdict = {"verdict": Verdict.ERROR} if code == Verdict.ERROR.exit_code else {}
        self.answer({"error": redact(message), "fix": fix, **verdict}, code=code)

    def write(self, text: str) -> None:
        """Part of the answer, ahead of the rest."""
        if not self._as_json:
            self._out.out(as_plain_text(text), highlight=False)

    def say(self, text: str) -> None:
        self._err.print(plain(f"  {text}", "dim"), soft_wrap=True)

    def stage_began(self, name: str) -> None:
        self._show(name)

    def stage_ended(self, name: str, summary: str, seconds: float, ok: bool) -> None:
        self.settle()
        mark = plain("ok ", "green") if ok else plain("no ", "red")
        line = mark + plain(f"{name:<10}", "bold") + plain(summary) + plain(f"  {duration(seconds)}", "dim")
        self._err.print(line, soft_wrap=True)

    @contextmanager
    def bar(self, label: str, total: int, unit: progress.Unit) -> Iterator[progress.Advance]:
        self._show(label)
        step = progress.Step(label, total, unit)

        def advance(amount: int) -> None:
            step.done += amount
            for task in self._live.task_ids:
                self._live.update(task, completed=step.done, total=total, description=str(step))
            if not self._err.is_terminal and step.is_due(PLAIN_UPDATE_S):
                self.say(str(step))

        yield advance

    def settle(self) -> None:
        for task in self._live.task_ids:
            self._live.remove_task(task)
        if self._err.is_terminal:
            self._live.stop()

    def _show(self, label: str) -> None:
        if self._err.is_terminal:
            self.settle()
            self._live.add_task(label, total=None)
            self._live.start()


@contextmanager
def command(*, as_json: bool = False, verbose: bool = False) -> Iterator[Terminal]:
    """Turns every failure into one message and its exit code."""
    with _own_streams(verbose) as (out, err):
        terminal = Terminal(out, err, as_json)
        before, progress.listener = progress.listener, terminal
        try:
            yield terminal
        except typer.Exit:
            raise
        except KeyboardInterrupt:
            terminal.refuse("Interrupted.", "Finished work is kept.", 130)
        except DropgateError as error:
            terminal.refuse(error.message, error.fix, 2 if isinstance(error, InputError) else Verdict.ERROR.exit_code)
        except Exception as error:
            print(redact(traceback.format_exc()), file=sys.stderr)
            if fault := host_fault(error):
                terminal.refuse(fault.message, fault.fix, 4)
            terminal.refuse(f"{type(error).__name__}: {error}.", "Run it with -v for the traceback.", 4)
        finally:
            terminal.settle()
            progress.listener = before


@contextmanager
def _own_streams(verbose: bool) -> Iterator[tuple[Console, Console]]:
    """Libraries write to descriptors 1 and 2 in ways that no logging setting reaches, so those are pointed away."""
    with (
        os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace") as out,
        os.fdopen(os.dup(2), "w", encoding="utf-8", errors="replace") as err,
        open(os.devnull, "w") as nowhere,  # noqa: PTH123
    ):
        for descriptor in (1, 2):
            os.dup2((err if verbose else nowhere).fileno(), descriptor)
        try:
            width = None if out.isatty() else 120
            yield Console(file=out, highlight=False, width=width), Console(file=err, highlight=False)
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
