"""Runs in the converter's environment. Imports it once, then runs each job named on its input in a process of its own,
since the imports take far longer than a tiny conversion."""

import json
import os
import sys
import traceback
from pathlib import Path

import convert

for line in sys.stdin:
    job, log = json.loads(line)
    if (child := os.fork()) == 0:
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        try:
            convert.main(Path(job))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    print("status", os.waitpid(child, 0)[1], flush=True)
