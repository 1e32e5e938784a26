import signal
import subprocess
import sys

import pytest

from dropgate.findings import block
from dropgate.runtime.processes import child_environment
from tests.support.command import all_gone, descendants, wait_for

PARENT = """
import os, sys, time
from pathlib import Path
from dropgate.runtime.processes import Child
stubborn = "(trap '' TERM; exec sleep 600) & sleep 600"
child = Child(["sh", "-c", stubborn], env=os.environ, log=Path(sys.argv[1]))
time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_descendant_outlives_its_parent(tmp_path, number):
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path / "log"]) as parent:
        try:
            wait_for(lambda: [process.name() for process in descendants(parent.pid)].count("sleep") == 2, 60)
            family = descendants(parent.pid)
        finally:
            parent.send_signal(number)
    assert wait_for(lambda: all_gone(family), 60)


def test_the_hub_token_reaches_neither_children_nor_findings(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret-of-any-shape")
    assert "a-secret-of-any-shape" not in child_environment().values()
    assert block("x", "401 for a-secret-of-any-shape").message == "401 for [token]"
