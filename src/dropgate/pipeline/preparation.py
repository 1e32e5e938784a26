"""The stages between fit and the card: the suite, the weights, and the candidate that they make."""

from dropgate.checkpoint import pull as pulling
from dropgate.checkpoint import scan as scanning
from dropgate.engine.candidate import Candidate
from dropgate.engine.server import Launch
from dropgate.evaluation.workload import Workload, build_workload
from dropgate.findings import Staged
from dropgate.pipeline.fitting import Fitted
from dropgate.pipeline.inspection import Inspection
from dropgate.pipeline.job import Job
from dropgate.values import GIB

DEFAULT_CONTEXT_TOKENS = 8192


def workload_for(job: Job, *, chat: bool) -> Workload:
    """The items follow the slot and not the candidate, so that every candidate answers the same ones."""
    needs = job.brief.slot.needs
    return build_workload(job.suite, chat=chat, context_tokens=needs.context or DEFAULT_CONTEXT_TOKENS)


def prepare(job: Job, inspection: Inspection, fitted: Fitted) -> Staged[Workload]:
    workload = workload_for(job, chat=inspection.chat)
    return Staged(workload, f"{job.suite_name}: {sum(rule.items for rule in workload.rules):,} items")


def pull(inspection: Inspection) -> Staged[None]:
    fetched_bytes = pulling.pull(inspection.checkpoint)
    return Staged(None, f"{fetched_bytes / GIB:.2f} GiB fetched" if fetched_bytes else "nothing to fetch")


def scan(job: Job, inspection: Inspection, fitted: Fitted) -> Staged[Launch]:
    checkpoint = inspection.checkpoint
    scanned = scanning.scan(checkpoint)
    candidate = Candidate(
        model=checkpoint.source.name,
        commit=checkpoint.source.commit,
        digest=scanned.value,
        engine=job.brief.engine,
        flags=fitted.flags,
        chat=inspection.chat,
        sampling=inspection.sampling,
        trust_remote_code=inspection.trust_remote_code,
    )
    launch = Launch(
        candidate, checkpoint.folder, tuple(checkpoint.files), job.brief.machine, fitted.placement, fitted.plan
    )
    record = {**scanned.record, "candidate": candidate, "placement": str(fitted.placement)}
    return Staged(launch, scanned.summary, scanned.findings, record)
