"""The real proxy in a process of its own, as `serve` has it."""

import os
import resource
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

from dropgate.engine.client.api import Endpoint
from dropgate.runtime.processes import Child, free_port
from dropgate.serving.proxy import Proxy
from tests.support.command import ROOT, wait_for


@contextmanager
def listening(folder, module, *arguments):
    """Its address, and the process."""

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port, path = free_port(), os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)])
    command = [sys.executable, "-m", f"tests.support.{module}", port, *arguments]
    with Child(command, env=os.environ | {"PYTHONPATH": path}, log=Path(folder, f"{module}.log")) as child:
        wait_for(answers, 60)
        yield f"http://127.0.0.1:{port}", child


if __name__ == "__main__":
    port, url, key, hard_limit, haproxy = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, int(hard_limit)))
    with Proxy("127.0.0.1", int(port), None, haproxy=haproxy) as proxy:
        proxy.open(Endpoint(url, key), {})
        signal.pause()
