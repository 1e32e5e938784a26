"""The stages that need only metadata."""

from dataclasses import dataclass

from dropgate.checkpoint import metadata
from dropgate.checkpoint.checks import check_checkpoint
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.source import Reference, Source
from dropgate.engine.candidate import Sampling
from dropgate.engine.flags import Flags
from dropgate.findings import Staged, hold
from dropgate.pipeline.job import Brief
from dropgate.template.checks import check_template
from dropgate.template.rendering import Order, Rendering
from dropgate.template.sandbox import render


@dataclass(frozen=True)
class Inspection:
    checkpoint: Checkpoint
    rendering: Rendering
    flags: Flags
    chat: bool = False
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    trust_remote_code: bool = False


def resolve(reference: Reference) -> Staged[Source]:
    source = metadata.resolve(reference)
    return Staged(
        source, f"commit {source.commit[:12]}" if source.commit else "a folder", (), {"commit": source.commit}
    )


def inspect(source: Source, brief: Brief) -> Staged[Inspection]:
    checkpoint = metadata.read_checkpoint(source)
    findings = list(check_checkpoint(checkpoint))
    trusted = str(source) in brief.site.allow.remote_code
    if "auto_map" in checkpoint.config and not trusted:
        findings.append(hold("remote-code", "The checkpoint names code of its own.", f"Allow {source}.", halts=True))
    rendering = Rendering()
    if not findings:
        template = brief.flags.text("--chat-template")
        rendering = render(Order(folder=str(checkpoint.folder), template=template, trust_remote_code=trusted))
        findings += check_template(rendering)
    chat = rendering.origin is not None and not brief.base
    inspection = Inspection(checkpoint, rendering, brief.flags, chat, trust_remote_code=trusted)
    return Staged(inspection, f"{len(checkpoint.tensors):,} tensors", tuple(findings))
