"""Running the real command, and watching what it starts."""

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


def start(*arguments, env=None, program=DROPGATE, cwd=None):
    return subprocess.Popen(
        [program, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run(*arguments, **options):
    with start(*arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=1200)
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
