"""The real command, which runs the Python in FAULT as each stage begins and ends, with `moment` set to which."""

import os

from dropgate import cli
from dropgate.cli.terminal import Terminal


def injecting(method, when):
    def call(terminal, name, *rest):
        exec(os.environ["FAULT"], {"moment": f"{name} {when}", "os": os})
        method(terminal, name, *rest)

    return call


Terminal.stage_began = injecting(Terminal.stage_began, "begins")
Terminal.stage_ended = injecting(Terminal.stage_ended, "ends")
cli.main()
