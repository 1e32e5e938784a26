"""A memory plan for dense models."""

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.findings import Finding, block
from dropgate.hardware.machine import Machine
from dropgate.values import GIB


def check_dense(checkpoint: Checkpoint, machine: Machine, context: int) -> tuple[str, tuple[Finding, ...]]:
    config = checkpoint.config
    width = 4 if machine.card.is_cpu else 2
    heads = config.get("num_attention_heads", 1)
    head = config.get("head_dim") or config.get("hidden_size", 0) // heads
    kv_gib = (
        2 * config.get("num_hidden_layers", 0) * config.get("num_key_value_heads", heads) * head * width * context / GIB
    )
    weights_gib = sum(tensor.size_bytes for tensor in checkpoint.tensors.values()) * width / 2 / GIB
    summary = f"{weights_gib:.1f} GiB of weights and {kv_gib:.1f} GiB of KV cache on {machine.gpu}"
    if weights_gib + kv_gib + 2 > 0.92 * machine.card.memory_gib:
        return summary, (block("does-not-fit", f"Needs {summary}, which has {machine.card.memory_gib:.1f} GiB."),)
    return summary, ()
