"""Measures or converts one checkpoint. Runs in the converter's own environment: python convert.py JOB.json

`dropgate/conversion/converter.py` writes the job, and names its steps.
"""

import json
import sys
from pathlib import Path

import torch
from converter import inputs, modifiers, rounding, scales, sensitivity
from converter.job import Job

STEPS = {
    "inputs": inputs.measure,
    "sensitivity": sensitivity.measure,
    "round": rounding.convert,
    "oneshot": modifiers.convert,
}


def main(path: Path) -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    scales.register()
    job = Job(**json.loads(path.read_bytes()))
    for step in job.steps:
        STEPS[step](job)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
