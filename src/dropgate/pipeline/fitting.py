"""The fit stage."""

from dataclasses import dataclass

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.engine.flags import Flags
from dropgate.findings import Staged
from dropgate.fit.dense import check_dense
from dropgate.hardware.machine import Machine
from dropgate.pipeline.inspection import Inspection
from dropgate.pipeline.job import Brief


@dataclass(frozen=True)
class Fitted:
    flags: Flags
    placement: Flags


def fit(inspection: Inspection, brief: Brief) -> Staged[Fitted]:
    own = min(inspection.checkpoint.config.get("max_position_embeddings", 2048), 8192)
    flags = Flags.of(max_model_len=brief.slot.needs.context or own) | inspection.flags
    return place(inspection.checkpoint, flags, brief.machine, brief)


def place(checkpoint: Checkpoint, flags: Flags, machine: Machine, brief: Brief) -> Staged[Fitted]:
    cpu = Flags.of(dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**31) if machine.card.is_cpu else Flags()
    summary, findings = check_dense(checkpoint, machine, flags.count("--max-model-len") or 0)
    return Staged(Fitted(flags.shaping(), cpu | machine.flags | flags.placement()), summary, findings)
