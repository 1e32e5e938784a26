"""The stages between fit and the GPUs: the suite, the weights, and the candidate that they make."""

from collections.abc import Sequence

from dropgate.checkpoint import pull as pulling
from dropgate.checkpoint import scan as scanning
from dropgate.checkpoint.companions import Companions
from dropgate.engine.candidate import Candidate, Companion
from dropgate.engine.server.process import Launch
from dropgate.errors import InputError
from dropgate.evaluation.dataset.workload import Workload, build_workload
from dropgate.evaluation.size import token_counter
from dropgate.findings import Staged, hold
from dropgate.outcome.parts import Identity
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.fitting import DEFAULT_CONTEXT_TOKENS, Fitted
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.placement import launch_of
from dropgate.pipeline.stages.sampling import served_sampling
from dropgate.runtime.values import GIB
from dropgate.template.conversations import QUESTION


def workload_for(job: Job, inspection: Inspection, *, chat: bool, context_tokens: int) -> Workload:
    needs, code = job.settings.slot.needs, job.settings.site.allow.generated_code
    workload = build_workload(
        job.suite, chat=chat, context_tokens=context_tokens, tools=needs.tools, generated_code=code, images=needs.images
    )
    framed = inspection.rendering.renders.get("user")
    count = token_counter(inspection.checkpoint.folder)
    return workload.measured(count, max(len(framed.ids) - count(QUESTION), 0) if framed else 0)


def prepare(job: Job, inspection: Inspection, fitted: Fitted) -> Staged[Workload]:
    """Before the weights are pulled or a GPU is taken."""
    staged = size_up(job, inspection, fitted)
    staged.value.vet_judges()
    return staged


def size_up(job: Job, inspection: Inspection, fitted: Fitted) -> Staged[Workload]:
    served = fitted.flags.count("--max-model-len") or 0
    # The slot's length where the candidate has it, so that every candidate answers the same items.
    context_tokens = min(job.settings.slot.needs.context or DEFAULT_CONTEXT_TOKENS[False], served)
    # Tasks that fill the context leave both sides their thinking, down to a quarter of it.
    room = min(
        served - inspection.sampling.thinking_tokens, served if job.incumbents_room is None else job.incumbents_room
    )
    context_tokens = min(context_tokens, max(room, context_tokens // 4))
    workload = workload_for(job, inspection, chat=inspection.chat, context_tokens=context_tokens)
    offered = {"tools": "--tool-call-parser" in fitted.flags, "images": job.settings.slot.needs.images}
    for name, task in workload.tasks.items():
        for need in sorted(need for need in task.needs if inspection.chat and not offered[need]):
            raise InputError(
                f"The task {name} sends {need}.", f"Set the slot's needs.{need}, or give the task `when: {need}`."
            )
    size, findings = workload.size, workload.notes
    for name in sorted(workload.tasks.keys() - workload.within(served).tasks.keys()):
        task = workload.tasks[name]
        item = next(item for item in task.items if task.size.longest in item.requests)
        message = f"{item} needs about {task.size.longest_tokens:,} tokens with its reply; the context is {served:,}."
        findings.append(hold("suite-too-long", message, item.if_too_long, halts=True))
    tokens = f"about {size.prompt_tokens:,} prompt tokens and at most {size.reply_tokens:,} in answers"
    summary = f"{job.suite_name}: {sum(rule.items for rule in workload.rules):,} items, {tokens}"
    return Staged(workload, summary, tuple(findings))


def pull(inspection: Inspection) -> Staged[None]:
    fetched_bytes = sum(map(pulling.pull, (inspection.checkpoint, *inspection.companions.values())))
    return Staged(None, f"{fetched_bytes / GIB:.2f} GiB fetched" if fetched_bytes else "nothing to fetch")


def scan(job: Job, inspection: Inspection, fitted: Fitted, workload: Workload) -> Staged[Launch]:
    checkpoint = inspection.checkpoint
    scanned = scanning.scan(checkpoint)
    candidate = Candidate(
        model=checkpoint.source.name,
        commit=checkpoint.source.commit,
        digest=scanned.value,
        engine=job.settings.engine,
        flags=fitted.flags.shaping(),
        chat=inspection.chat,
        sampling=inspection.sampling,
        trust_remote_code=inspection.trust_remote_code,
    ).of_files(scanned.value, digested(inspection.companions))
    launch = launch_of(candidate, checkpoint, job.settings, workload, fitted.flags.placement())
    return Staged(launch, scanned.summary, scanned.findings, () if fitted.recipe else (identity_of(launch),))


def digested(companions: Companions, judged: Sequence[Companion] = ()) -> tuple[Companion, ...]:
    """Those that were `judged` before may be read from the hub's cache as folders, and keep their commits."""
    found, commits = [], {each.name: each.commit for each in judged}
    for name, checkpoint in companions.items():
        pulling.pull(checkpoint)
        scanned = scanning.scan(checkpoint)
        if flaw := next((finding for finding in scanned.findings if finding.ends_run), None):
            raise InputError(f"{name}, which the flags name, is damaged. {flaw.message}")
        found.append(Companion(name=name, commit=commits.get(name, checkpoint.source.commit), digest=scanned.value))
    return tuple(found)


def identity_of(launch: Launch) -> Identity:
    candidate = launch.candidate
    return Identity(
        digest=candidate.digest,
        candidate=candidate,
        placement=str(launch.placement),
        sampling=candidate.sampling.for_request(),
        served_sampling=served_sampling(launch.checkpoint, candidate.flags),
    )
