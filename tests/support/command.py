"""Running the command, and watching what it starts.

`run` takes a fork of a warm process, which saves most of a command's time. `start`, and `run` with `cold=True`, take
the real executable, with its imports and a Prefect server of the home's own.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

DROPGATE = Path(sys.executable).with_name("dropgate")
ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
FAULTY = ROOT / "tests/support/faulty.py"
HANG = """
import psutil, dropgate.engine.client.api as client
if moment == "evaluate begins":
    client.STALL_S = 5
    next(each for each in psutil.Process().children(True) if each.name().startswith("VLLM::")).suspend()
"""
LIMIT_S = 1200
warm = None
"""The `Warm` of this pytest process."""


def _environment(extra):
    return os.environ | {name: str(value) for name, value in (extra or {}).items()}


def start(*arguments, env=None, program=DROPGATE, cwd=None):
    return subprocess.Popen(
        [program, *map(str, arguments)],
        env=_environment(env),
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run(*arguments, env=None, program=DROPGATE, cwd=None, cold=False, fault=None):
    """`fault` is Python for `faulty.py` to run at each stage."""
    env = _environment(env) | ({"FAULT": fault} if fault else {})
    if warm and not cold and program == DROPGATE and warm.can_take(env):
        return warm.run(FAULTY if fault else DROPGATE, [*map(str, arguments)], env, cwd, LIMIT_S)
    if fault:
        program, arguments = sys.executable, ("-P", FAULTY, *arguments)
    with start(*arguments, env=env, program=program, cwd=cwd) as process:
        try:
            out, err = process.communicate(timeout=LIMIT_S)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run_json(*arguments, code, **options):
    result = run(*arguments, "--json", **options)
    assert result.returncode == code, result.stderr + result.stdout
    return json.loads(result.stdout)


def codes(answer, severity=None):
    findings = answer["findings"] if isinstance(answer, dict) else [finding.model_dump() for finding in answer]
    return {finding["code"] for finding in findings if severity in (None, finding["severity"])}


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def all_gone(processes):
    try:
        return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)
    except psutil.NoSuchProcess:
        return False
