"""Checks on a checkpoint's metadata."""

from collections.abc import Iterator

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.findings import Finding, block, some


def check_checkpoint(checkpoint: Checkpoint) -> Iterator[Finding]:
    for name, problem in checkpoint.unreadable.items():
        yield block("unreadable-file", f"{name} cannot be read: {problem}.")
    pickles = checkpoint.source.with_suffix(".bin", ".pt", ".pth")
    if pickles and not checkpoint.shards:
        yield block("pickle-weights", f"The weights are pickles ({some(pickles)}).", "Convert them to safetensors.")
    elif not checkpoint.shards:
        yield block("no-weights", "There are no safetensors files.")
    if not checkpoint.config:
        yield block("no-config", "There is no config.json.")
    for shard in checkpoint.shards:
        if shard.problem:
            yield block("bad-shard", f"{shard.name} is damaged: {shard.detail or shard.problem}.")
