"""Whether two formulas are equal, by math-verify.

It runs in a process of its own: its time limits are signals, which only a main thread gets, and a reply may ask it for
9^9^9^9.
"""

import functools
import json
import logging
import re
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace

from dropgate.errors import InfrastructureError
from dropgate.evaluation.scorers.numbers import before_remarks
from dropgate.evaluation.scorers.statements import boxes, cues, first_sentence, standing, without_markup
from dropgate.runtime.processes import child_environment

LIMIT_S = 60
"""For an import on a busy host, and for work that math-verify's own limit of 5 s cannot interrupt."""
TAIL = 1000
_turn = threading.Lock()


def is_equal(answer: str, reply: str) -> bool | None:
    said = (replace(cue, value=_formula_in(str(cue.value))) for cue in cues(reply))
    stated = standing(reply, [*boxes(reply), *(each for each in said if each.value)])
    if stated is None:
        alone = _formula_in(reply.strip()) if "\n" not in reply.strip() else ""
        return same_value(answer, f"\\boxed{{{alone}}}" if alone else before_remarks(reply)[-TAIL:])
    return same_value(answer, f"\\boxed{{{stated.value}}}")


def _formula_in(text: str) -> str:
    """That of its first sentence: the last between LaTeX's marks, or the whole of one that has no words."""
    if "\\boxed" in (sentence := first_sentence(text)[0]) or re.match(r"(?:\$\$|\\\[)\s*\\boxed", text):
        return ""
    shown = re.match(r"(?s)(?:\$\$|\\\[)(.+?)(?:\$\$|\\\])", text)
    if marked := [shown[1]] if shown else re.findall(r"(?:\$|\\\()([^$]+?)(?:\$|\\\))", sentence):
        return str(marked[-1]).strip()
    bare = without_markup(sentence).strip(" .*")
    return "" if re.search(r"(?<![\\a-z])(?!sqrt|sin|cos|tan|log)[a-z]{3}", bare, re.IGNORECASE) else bare


def same_value(answer: str, text: str) -> bool | None:
    """None when no formula is found in the text."""
    with _turn:
        worker = _worker()
        assert worker.stdin and worker.stdout
        timer = threading.Timer(LIMIT_S, worker.kill)
        timer.start()
        with suppress(BrokenPipeError):
            print(json.dumps([answer, text]), file=worker.stdin, flush=True)
        line = worker.stdout.readline()
        timer.cancel()
        if not line:
            _worker.cache_clear()
            worker.communicate()
        found: bool | None = json.loads(line or "null")
        return found


@functools.cache
def _worker() -> "subprocess.Popen[str]":
    """It ends when its input does, and so with this process."""
    command = [sys.executable, "-P", "-m", __name__]
    worker = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=child_environment(trusted_with="PYTHONPATH"),
    )
    if not (worker.stdout and worker.stdout.readline()):
        raise InfrastructureError("math-verify does not start.", "Install dropgate again.")
    return worker


def _serve() -> None:
    from math_verify import parse, verify

    logging.disable()
    print("ready", flush=True)
    for line in sys.stdin:
        answer, text = (
            re.sub(r"\u221a(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", each).replace("\u03c0", "\\pi ")
            for each in json.loads(line)
        )
        expected, found = parse(f"\\boxed{{{answer.strip('$')}}}"), parse(text)
        print(json.dumps(verify(expected, found) if found else None), flush=True)


if __name__ == "__main__":
    _serve()
