"""The incumbent's scores on this suite: from this host's store, else from MLflow, else by evaluating it again."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.engine.arithmetic import flags_to_match
from dropgate.engine.candidate import Candidate
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import FilesChangedError, InfrastructureError, InputError, TransientError
from dropgate.evaluation import items
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.flips import Answers, answers_of
from dropgate.evaluation.results import answer, item_results
from dropgate.evaluation.runner.experience import keep_scores
from dropgate.evaluation.runner.loop import Tally
from dropgate.findings import Finding, Part, Staged, hold, some, warn
from dropgate.gate.suite import Gate
from dropgate.gate.task import Score
from dropgate.outcome.parts import CacheKeys, Incumbent
from dropgate.pipeline.request import Job
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.shared_replies import BASELINE_DEATHS_FILE, BASELINE_FILE, fetch_replies, sharing
from dropgate.pipeline.stages.differences import differences, serves_less
from dropgate.pipeline.stages.inspection import Inspection, inspection_of
from dropgate.pipeline.stages.placement import launch_of
from dropgate.pipeline.stages.plausibility import FLOORS_ALONE, Record, Until, until_whole
from dropgate.pipeline.stages.preparation import workload_for
from dropgate.probes.sight import takes_images
from dropgate.registry.promotion import weights
from dropgate.registry.slots.history import History
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.template.rendering import Rendering

TAKES_NO_IMAGES = "takes no images"


@dataclass(frozen=True)
class Baseline:
    scores: Mapping[str, Sequence[Score]] = field(default_factory=dict)
    """By task. A task that is not here has only its floor."""
    history: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    """What each of the slot's versions scored when it was promoted."""
    answers: Answers = field(default_factory=dict)
    in_doubt: bool = False
    """The engine may be broken, so no reply of this run's is kept for another."""
    rivals: Answers = field(default_factory=dict)
    """Its whole replies to the tasks that are judged head to head."""
    awaited: Collection[str] = ()
    """The tasks that it has yet to be asked."""

    @classmethod
    def of(cls, tally: Tally, history: Mapping[int, Mapping[str, float]], doubted: Collection[str] = ()) -> "Baseline":
        believed = {name: scores for name, scores in tally.scores_by_task().items() if name not in doubted}
        rivals = {
            name: [tally.text_of(name, index) for index in range(len(task.items))]
            for name, task in tally.workload.tasks.items()
            if task.rule.head_to_head
        }
        return cls(believed, history, answers_of(tally), bool(doubted), rivals)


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


def baseline(
    job: Job,
    inspection: Inspection,
    launch: Launch,
    workload: Workload,
    registry: Registry,
    bench: Bench,
    until: Until | None = until_whole,
) -> Staged[Baseline]:
    """With no `until` it is not booted, and is awaited unless it has answered everything."""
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
        return Staged(Baseline(), "the slot has no incumbent, so only the floors apply", tuple(findings), parts)
    if version.candidate_id == candidate.id:
        return Staged(Baseline(), "it is the incumbent, so only the floors apply", parts=parts)
    if job.adopts:
        message = f"Slot {job.settings.slot_name} has an incumbent already: version {version.version}, {version.model}."
        raise InputError(message, "Use `dropgate triage` to judge another against it.")
    if (engine := job.settings.following(version).engine) != candidate.engine:
        raise InfrastructureError(f"The slot's engine is now {engine}, and this run began on {candidate.engine}.")
    held = registry.models.candidate(version)
    parts = (*parts, Incumbent(differences=differences(held, candidate)))
    findings += serves_less(held, candidate, job.settings.slot)
    incumbent = as_on_the_bench(_comparable(held, candidate), version, job.settings)
    if incumbent.chat != candidate.chat:
        workload = workload_for(job, inspection, chat=incumbent.chat, context_tokens=workload.context_tokens)
    evidence = ResponseCache(cache_key(incumbent, launch.machine))
    record = Record(registry, version)
    tally = record.to_ask_again(stored_tally(workload, incumbent, evidence, registry))
    summary = f"version {version.version}, {version.model}"
    if until is None and not tally.gate.settled:
        findings += _mismatches(incumbent, candidate, workload, tally.workload)
        summary += ", which is asked after the candidate"
        return Staged(Baseline(awaited=tuple(tally.workload.tasks)), summary, tuple(findings), parts)
    until = until or until_whole
    if asked := not (tally.gate.settled or until(tally, record)()):
        progress.say(f"Version {version.version} lacks results for this suite, engine and card; evaluating it.")
        booted = boot_incumbent(job, registry, version, incumbent, tally.workload, bench)
        if "images" in tally.workload.needs and not bench.use(takes_images):
            evidence.keep_note(TAKES_NO_IMAGES, "true")
            tally = stored_tally(workload, incumbent, evidence, registry)
        with sharing(job, registry, tally, evidence):
            answer(bench, *booted, tally, evidence, until(tally, record))
        bench.stop()
        keep_scores(tally, evidence)
        summary += ", evaluated again"
    summary += as_far_as(tally)
    doubts = record.doubts(tally) if tally.gate.settled else {}
    findings += [*doubts.values(), *_mismatches(incumbent, candidate, workload, tally.workload)]
    learnt = (*parts, attach_replies(tally, evidence, bench)) if asked and not doubts else parts
    if doubts:
        evidence.forget()
        ResponseCache(cache_key(candidate, launch.machine)).forget()
        learnt = (*parts, CacheKeys(evidence=None))
    believed = Baseline.of(tally, registry.models.scores(job.settings.slot_name), doubts)
    return Staged(believed, summary, tuple(findings), learnt)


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
        yield warn("no-floors", f"{why} and no task has a floor, so its scores were held to nothing.", "Set floors.")


def seen_of(history: History) -> Incumbent:
    version = history.incumbent
    return Incumbent(
        incumbent_version=version.version if version else None,
        incumbent_id=version.candidate_id if version else None,
        last_move_s=history.last_move_s,
    )


def stored_tally(workload: Workload, incumbent: Candidate, evidence: ResponseCache, registry: Registry) -> Tally:
    """On the tasks that the incumbent can take, with the replies that this host or MLflow has."""
    shared = workload.within(incumbent.context_tokens)
    if "--tool-call-parser" not in incumbent.flags:
        shared = shared.without("tools")
    if "images" in shared.needs and evidence.note(TAKES_NO_IMAGES):
        shared = shared.without("images")
    tally = Tally(shared, Gate(shared.rules, seed=shared.seed), evidence.replies())
    fetch_replies(registry, tally, evidence)
    return tally


def attach_replies(tally: Tally, evidence: ResponseCache, bench: Bench) -> CacheKeys:
    items.write_items(bench.folder / BASELINE_FILE, item_results(tally))
    if (died := evidence.deaths()).causes:
        (bench.folder / BASELINE_DEATHS_FILE).write_text(died.model_dump_json(), encoding="utf-8")
    return CacheKeys(baseline_evidence=evidence.key)


def as_on_the_bench(incumbent: Candidate, version: Version, settings: Settings) -> Candidate:
    """It must compute here what it does in production."""
    if not version.kernel_path or "--linear-backend" in incumbent.flags:
        return incumbent
    matching = flags_to_match(settings.machine, settings.production, experts=True)
    return incumbent.model_copy(update={"flags": matching | incumbent.flags})


def _comparable(incumbent: Candidate, candidate: Candidate) -> Candidate:
    """On the candidate's engine, so that two models are compared; unless the weights are the same, when an
    engine that harms both alike would go unseen."""
    if incumbent.checkpoint_digest == candidate.checkpoint_digest:
        return incumbent
    return incumbent.model_copy(update={"engine": candidate.engine})


def boot_incumbent(
    job: Job, registry: Registry, version: Version, incumbent: Candidate, workload: Workload, bench: Bench
) -> tuple[Launch, Rendering]:
    def unavailable(why: str) -> InfrastructureError:
        return InfrastructureError(
            f"The incumbent (version {version.version}, {incumbent.reference}) cannot be evaluated again: {why}",
            "Mend that, or triage where it runs. The candidate has not been judged.",
        )

    def boot(checkpoint: Checkpoint) -> tuple[Launch, Rendering]:
        launch = launch_of(incumbent, checkpoint, replace(job.settings, engine=incumbent.engine), workload)
        if launch.plan and launch.plan.answer not in ("fits", "marginal"):
            raise unavailable(f"it does not fit {launch.plan.where}.")
        rendering = inspection_of(incumbent, checkpoint).rendering
        if refusal := bench.boot(launch, "baseline_engine.log"):
            raise unavailable(refusal.message)
        return launch, rendering

    with suppress(FilesChangedError):
        if own := weights.own_copy(incumbent):
            return boot(own)
    try:
        published = weights.fetch(registry, version, incumbent)
    except InputError as error:
        raise unavailable(error.message) from error
    return boot(published)
