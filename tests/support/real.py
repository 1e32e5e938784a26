"""The small real model, damaged copies of it, and the stages up to a launch."""

import shutil
from pathlib import Path

import numpy as np

from dropgate.checkpoint.metadata import read_checkpoint, read_folder, resolve
from dropgate.checkpoint.pull import pull
from dropgate.checkpoint.source import parse_model_ref
from dropgate.pipeline.stages import fitting, inspection, preparation
from tests.support.jobs import job_for

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def copy_of(model, folder):
    pull(checkpoint := read_checkpoint(resolve(parse_model_ref(model))))
    shutil.copytree(checkpoint.folder, folder, copy_function=shutil.copyfile)
    return Path(folder)


def add_noise(folder, strength, only="mlp", nearest=False):
    """Gaussian noise on bfloat16 weights, `strength` times each tensor's own spread. Every value stays finite.
    Unless it rounds to the `nearest`, it also shrinks every weight a little."""
    rng = np.random.default_rng(0)
    for shard in read_folder(folder).shards:
        for name, tensor in shard.tensors.items():
            if only in name and len(tensor.shape) == 2:
                bits = np.memmap(folder / shard.name, "<u2", "r+", tensor.start, (tensor.elements,))
                values = (bits.astype("<u4") << 16).view("<f4")
                values += rng.standard_normal(len(values), np.float32) * strength * values.std()
                bits[:] = (values.view("<u4") + 0x8000 * nearest) >> 16
                bits.flush()
    return folder


def staged(model, **options):
    """The job, the inspection, the workload and the launch, with no Prefect, MLflow or engine."""
    job = job_for(str(model), **options)
    inspected = inspection.inspect(inspection.resolve(job.model_ref).value, job.settings).value
    fitted = fitting.fit(inspected, job.settings).value
    workload = preparation.prepare(job, inspected, fitted).value
    preparation.pull(inspected)
    return job, inspected, workload, preparation.scan(job, inspected, fitted, workload).value
