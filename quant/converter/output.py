"""Writes the converted checkpoint. Every tensor keeps the source's name, and whatever is not quantised is copied, so
nothing is lost that transformers does not load, such as draft layers."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import __version__
from compressed_tensors.compressors import compress_module
from compressed_tensors.compressors.format import infer_module_format

from converter.job import Job, told
from converter.source import Writer


def write(job: Job, layers: Callable[[list[str]], dict[str, torch.nn.Module]]) -> None:
    """`layers` gives fused modules with their scales set, or nothing for those that stay as they are."""
    source, writer = job.source, Writer(Path(job.output))
    waiting, left = {name: names for names in job.fused for name in names}, []
    within = defaultdict(list)
    for module, place in source.matrices.items():
        within[place["tensor"]].append(module)
    ready: dict[str, torch.nn.Module] = {}
    shard: dict[str, torch.Tensor] = {}
    for file, name in told("writing", [(file, name) for file, names in source.shards.items() for name in names]):
        for module in within[name]:
            if names := waiting.get(module):
                ready |= layers(names)
                left += [each for each in names if waiting.pop(each) and each not in ready]
            if (layer := ready.pop(module, None)) is not None:
                compress_module(layer)
                shard |= {f"{module}.{part}": t.cpu() for part, t in layer.state_dict().items() if part != "bias"}
            else:
                shard[f"{module}.weight"] = source.matrix(module).clone()
        if not within[name]:
            shard[name] = source.tensor(name)
        if name == source.shards[file][-1]:
            writer.save(file, shard)
            shard = {}
    writer.close()
    Path(job.output, "config.json").write_text(json.dumps({"quantization_config": _declared(job, left)}))


def _declared(job: Job, left: list[str]) -> dict[str, Any]:
    groups = {
        f"group_{number}": scheme.model_dump(mode="json")
        | {"format": infer_module_format(torch.nn.Linear, scheme).value}
        for number, scheme in enumerate(job.schemes)
    }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "version": __version__,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*job.ignore, *left],
    }
