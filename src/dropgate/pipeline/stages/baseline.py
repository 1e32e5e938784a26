"""The stage baseline: the incumbent's scores on this suite, and whether they can be believed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dropgate.engine.candidate import Candidate
from dropgate.engine.server.process import Launch
from dropgate.errors import InfrastructureError, InputError, TransientError
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.flips import Answers, answers_of
from dropgate.evaluation.runner.loop import Tally
from dropgate.findings import Finding, Part, Staged, hold, some, warn
from dropgate.gate.drift import Trace
from dropgate.gate.record import Recorded
from dropgate.gate.task import UNASKED, Score
from dropgate.outcome.parts import CacheKeys, Incumbent
from dropgate.pipeline.context import Context
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.differences import differences, served_differences, serves_less
from dropgate.pipeline.stages.incumbent import (
    TAKES_NO_IMAGES,
    as_on_the_bench,
    attach_replies,
    explaining_failure,
    incumbent_eval,
    look_up_incumbent,
)
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.plausibility import FLOORS_ALONE, Record, Until
from dropgate.pipeline.stages.preparation import workload_for
from dropgate.probes.sight import takes_images
from dropgate.registry.slots.history import History
from dropgate.registry.store import Registry


@dataclass(frozen=True)
class Lineup:
    """A candidate that is ready for the GPUs, with its suite."""

    context: Context
    inspection: Inspection
    launch: Launch
    workload: Workload


@dataclass(frozen=True)
class Baseline:
    """What a candidate is compared with: the incumbent's results, or those of a conversion's source."""

    scores: Mapping[str, Sequence[Score]] = field(default_factory=dict)
    """By task, with `UNASKED` where it has no answer yet. A task that is not here has only its floor."""
    history: Mapping[int, Mapping[str, Recorded]] = field(default_factory=dict)
    """What each of the slot's versions scored when it was promoted."""
    answers: Answers = field(default_factory=dict)
    implausible: bool = False
    """The engine may be broken, so no reply of this run's is kept for another."""
    rivals: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """Its whole replies to the tasks that are judged head to head."""
    key: str = ""
    """Of its response cache."""
    pending: bool = False
    """It must be booted whatever the candidate does: it has too few answers to be believed, or lacks its trace."""
    trace: Trace | None = None
    """A source's."""
    wants_whole: bool = False
    """There is nothing to compare with, and the candidate's answers will be the baseline of those that follow."""

    @classmethod
    def of(
        cls, tally: Tally, key: str, history: Mapping[int, Mapping[str, Recorded]] = {}, doubted: Collection[str] = ()
    ) -> "Baseline":
        believed = {name: scores for name, scores in tally.scores_by_task().items() if name not in doubted}
        rivals = {
            name: [tally.text_of(name, n) if (name, n) in tally.scores else None for n in range(len(task.items))]
            for name, task in tally.workload.tasks.items()
            if task.rule.head_to_head
        }
        return cls(believed, history, answers_of(tally), bool(doubted), rivals, key)

    @classmethod
    def unasked(cls, workload: Workload, key: str) -> "Baseline":
        return cls({rule.name: [UNASKED] * rule.items for rule in workload.rules}, key=key, pending=True)


def on_slots_engine(job: Job) -> Job:
    """With MLflow away the cheap checks can still give a verdict, and `baseline` looks again."""
    with suppress(TransientError):
        models = Registry(job.settings.site).models
        job = replace(job, settings=job.settings.following(version := models.incumbent(job.settings.slot_name)))
        if version:
            held = models.candidate(version)
            room = held.context_tokens - held.sampling.thinking_tokens if held.sampling.reasons else None
            settings = replace(job.settings, incumbents_context=held.context_tokens)
            return replace(job, settings=settings, incumbents_room=room)
    return job


def baseline(lineup: Lineup, until: Until | None = None) -> Staged[Baseline]:
    """With no `until` it is only looked up, and is pending unless what it has answered can be believed."""
    job, registry, launch, workload = lineup.context.job, lineup.context.registry, lineup.launch, lineup.workload
    candidate, history = launch.candidate, registry.history.of(job.settings.slot_name)
    version = history.incumbent
    parts: tuple[Part, ...] = (seen_of(history),)
    findings = [*history.pulls_of(candidate)]
    if version is None:
        findings += _held_to_nothing(workload, (), "The slot is empty")
        if (lost := history.lost(candidate.id)) and not job.adopts:
            message = f"Version {lost.version} ({lost.model}) was in production, and was taken out in MLflow."
            fix = f"Restore an incumbent with `dropgate rollback` or `dropgate adopt`. {FLOORS_ALONE}"
            findings.append(hold("incumbent-lost", message, fix))
        none = Baseline(wants_whole=job.may_promote)
        return Staged(none, "the slot has no incumbent, so only the floors apply", tuple(findings), parts)
    if version.candidate_id == candidate.id:
        itself = Baseline(wants_whole=job.may_promote and not version.items_used)
        return Staged(itself, "it is the incumbent, so only the floors apply", parts=parts)
    if job.adopts:
        message = f"Slot {job.settings.slot_name} has an incumbent already: version {version.version}, {version.model}."
        raise InputError(message, "Use `dropgate triage` to judge another against it.")
    if (engine := job.settings.following(version).engine) != candidate.engine:
        raise InfrastructureError(f"The slot's engine is now {engine}, and this run began on {candidate.engine}.")
    held = registry.models.candidate(version)
    parts = (
        *parts,
        Incumbent(differences=differences(held, candidate) + served_differences(version, launch, registry)),
    )
    findings += serves_less(held, candidate, job.settings.slot)
    incumbent = as_on_the_bench(_comparable(held, candidate), version, job.settings)
    if incumbent.chat != candidate.chat:
        workload = workload_for(job, lineup.inspection, chat=incumbent.chat, context_tokens=workload.context_tokens)
    notice = f"Version {version.version} lacks results for these items on this engine and GPU; evaluating it."
    model, record = incumbent_eval(lineup.context, version, incumbent, workload, notice), Record(registry, version)
    tally = record.to_ask_again(look_up_incumbent(model.cache, incumbent, workload, registry))
    summary = f"version {version.version}, {version.model}"
    if until is None and not record.can_be_used(tally):
        findings += _mismatches(incumbent, candidate, workload, tally.workload)
        later = Baseline.unasked(tally.workload, model.cache.key)
        return Staged(later, f"{summary}, which is asked after the candidate", tuple(findings), parts)
    if until and not (tally.gate.settled or until(tally, record)()):
        with explaining_failure(version, incumbent):
            if "images" in tally.workload.needs and not model.ask(takes_images):
                model.cache.keep_note(TAKES_NO_IMAGES, "true")
                tally = look_up_incumbent(model.cache, incumbent, workload, registry)
            model.answer(tally, until(tally, record))
        lineup.context.bench.stop()
    doubts = record.doubts(tally) if tally.gate.settled else {}
    findings += [*doubts.values(), *_mismatches(incumbent, candidate, workload, tally.workload)]
    if doubts:
        model.cache.forget()
        ResponseCache(cache_key(candidate, launch.machine)).forget()
        parts += (CacheKeys(evidence=None),)
    elif model.asked:
        parts += (attach_replies(tally, model.cache, lineup.context.bench),)
    summary += ", evaluated again" * model.asked + as_far_as(tally)
    believed = Baseline.of(tally, model.cache.key, registry.models.scores(job.settings.slot_name), doubts)
    return Staged(believed, summary, tuple(findings), parts)


def as_far_as(tally: Tally) -> str:
    return "" if tally.gate.settled else f", as far as {len(tally.scores):,} of {len(tally.gate.order):,} items"


def _mismatches(incumbent: Candidate, candidate: Candidate, workload: Workload, shared: Workload) -> Iterator[Finding]:
    if unpaired := sorted(workload.tasks.keys() - shared.tasks.keys()):
        message = f"The incumbent lacks the context, tools or sight for {some(unpaired)}; only floors apply."
        yield warn("no-baseline", message)
    yield from _held_to_nothing(workload, shared.tasks, "The incumbent can take no blocking task")
    if incumbent.chat and not candidate.chat:
        yield hold("base-replaces-chat", "A base model would replace one that chats.", "Use another slot.")


def _held_to_nothing(workload: Workload, compared: Collection[str], why: str) -> Iterator[Finding]:
    if not any(rule.has_floor or rule.name in compared for rule in workload.rules if rule.blocking):
        yield warn("no-floors", f"{why} and no task has a floor, so any score would pass.", "Set floors.")


def seen_of(history: History) -> Incumbent:
    version = history.incumbent
    return Incumbent(
        incumbent_version=version.version if version else None,
        incumbent_id=version.candidate_id if version else None,
        last_move_s=history.last_move_s,
    )


def _comparable(incumbent: Candidate, candidate: Candidate) -> Candidate:
    """On the candidate's engine, so that two models are compared; unless the weights are the same, when an
    engine that harms both alike would go unseen."""
    if incumbent.checkpoint_digest == candidate.checkpoint_digest:
        return incumbent
    return incumbent.model_copy(update={"engine": candidate.engine})
