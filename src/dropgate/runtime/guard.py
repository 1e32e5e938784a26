"""Runs a command until it ends or standard input closes, then ends everything that it started.

The parent holds the other end of that pipe, and the kernel closes it however the parent dies. vLLM's processes
rename themselves, so they are found by process group. This file runs as a script, with the standard library only.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

GRACE_S = 5.0
UNTIL = "DROPGATE_UNTIL"
"""A time, in seconds since the epoch, at which the command is ended too."""


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def main(command: list[str]) -> int:
    over = threading.Event()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: over.set())
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def watch_parent() -> None:
        os.read(0, 1)
        over.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    until = float(os.environ.get(UNTIL, "inf"))
    while child.poll() is None and not over.is_set() and time.time() < until:
        time.sleep(0.05)
    _signal_group(child.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_S)
    _signal_group(child.pid, signal.SIGKILL)
    status = child.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
