"""The stages that only a rehearsal has: the incumbent on its old stack, and how far the new one lies from it."""

import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from dropgate.checkpoint.companions import read_companions
from dropgate.checkpoint.source import ModelRef
from dropgate.config.flags import Flags
from dropgate.config.site import site_path
from dropgate.config.units import seconds_of
from dropgate.engine.candidate import Candidate, Sampling
from dropgate.engine.client.api import Client
from dropgate.engine.install.environment import check_runs_on, whole_version
from dropgate.engine.server.process import Launch
from dropgate.errors import InputError
from dropgate.evaluation.cache import REHEARSAL, ResponseCache, cache_key
from dropgate.evaluation.dataset.prompts import read_prompts
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.drift.reference import REFERENCE_FILE, ReferenceAnswers, by_part, replay
from dropgate.evaluation.runner.loop import never
from dropgate.evaluation.suite import find_suite, load_suite
from dropgate.findings import Staged, Verdict, note, warn
from dropgate.gate.drift import Divergence, joined, judge_drift, measure_drift, weigh, worst_place
from dropgate.outcome.parts import Drifts, Identity, Incumbent
from dropgate.pipeline.context import Context
from dropgate.pipeline.criteria import criteria_of
from dropgate.pipeline.request import WAITS, Job, bar, names_own_files
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stage_runner import StageRunner
from dropgate.pipeline.stages.baseline import Baseline
from dropgate.pipeline.stages.differences import differences, serves_less
from dropgate.pipeline.stages.fitting import Fitted
from dropgate.pipeline.stages.incumbent import attach_replies, explaining_failure, incumbent_eval, look_up_incumbent
from dropgate.pipeline.stages.inspection import Inspection, inspection_of
from dropgate.pipeline.stages.placement import launch_of
from dropgate.pipeline.stages.plausibility import Record, Until
from dropgate.pipeline.stages.preparation import digested, identity_of
from dropgate.pipeline.stages.sampling import judged_as_served
from dropgate.pipeline.stages.stack import reference_key, reference_of, stack_of
from dropgate.pipeline.stages.trial import Trial, evaluate, nan_blocks, resume
from dropgate.pipeline.stages.turns import until_decided
from dropgate.registry.promotion import weights
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry

SHOWN = 5


@dataclass(frozen=True)
class Rehearsal:
    job: Job
    version: Version
    old: Candidate
    new: Candidate
    soak_s: float

    def exactly(self) -> "Rehearsal":
        return replace(self, job=self.job.exactly())


@dataclass(frozen=True)
class Before:
    baseline: Baseline
    reference: ReferenceAnswers


def plan_rehearsal(
    slot: str,
    vllm_version: str | None,
    vllm_args: Sequence[str] | None,
    soak: str | None,
    here: bool,
    whole: bool = False,
) -> Rehearsal:
    parameters = dict(locals())
    settings, added = load_settings(slot, quantize="none"), Flags.parse(vllm_args or ())
    registry, terms = Registry(settings.site), criteria_of(settings.slot, settings.site)
    version = registry.models.held(slot)
    old, settings = registry.models.candidate(version), settings.following(version)
    if vllm_version:
        settings = settings.on_version(whole_version(vllm_version))
    if soak_s := seconds_of("--soak", soak):
        read_prompts(settings.slot.load.prompts)
    flags = old.flags | settings.flags.placement() | added
    settings = replace(settings, flags=flags, slot=settings.slot.model_copy(update={"fallbacks": ()}))
    new, path = (
        old.model_copy(update={"engine": settings.engine, "flags": flags.shaping()}),
        find_suite(settings.slot.suite, site_path().parent),
    )
    words = [f"--{name}={value}" for name, value in (("vllm-version", vllm_version), ("soak", soak)) if value]
    words += ["--whole"] * whole
    job = Job(
        ModelRef(name=old.model, revision=old.commit),
        settings,
        path.stem,
        load_suite(path),
        shlex.join(["dropgate", "rehearse", slot, *words, *(f"--vllm-arg={arg}" for arg in vllm_args or ())]),
        parameters,
        kind="rehearsal",
        terms=terms,
        barred=bar(settings),
        held_back=bar(settings) or ("There is nothing to promote: the candidate is the same." if new == old else WAITS),
        whole=whole,
        here=here or names_own_files(added),
    )
    return Rehearsal(job, version, old, new, soak_s)


def fetch(rehearsal: Rehearsal, registry: Registry) -> Staged[Inspection]:
    old, version = rehearsal.old, rehearsal.version
    checkpoint = weights.own_copy(old) or weights.fetch(registry, version, old)
    flags = rehearsal.job.settings.flags
    companions = read_companions(flags, old.pins)
    inspection = replace(inspection_of(rehearsal.new, checkpoint), flags=flags, companions=companions)
    seen = Incumbent(incumbent_version=version.version, incumbent_id=version.candidate_id)
    parts = (Identity(commit=old.commit, digest=old.digest), seen)
    return Staged(inspection, f"version {version.version}, {old.model} on {old.engine}", parts=parts)


def restack(rehearsal: Rehearsal, inspection: Inspection, fitted: Fitted, workload: Workload) -> Staged[Launch]:
    machine = rehearsal.job.settings.machine
    opens_s, closes_s = machine.host.window.span(time.time()) if machine.host.window else (0, math.inf)
    if rehearsal.soak_s > (closes_s - opens_s) / 2:  # It would start again in every window, and never end.
        raise InputError(f"The soak is over half as long as the window of {machine.name}.", "Ask for a shorter one.")
    was, now = (judged_as_served(inspection.checkpoint, flags) for flags in (rehearsal.old.flags, fitted.flags))
    sampling = Sampling.model_validate(rehearsal.old.sampling.model_dump() | dict(now.items() - was.items()))
    candidate = rehearsal.new.model_copy(update={"flags": fitted.flags.shaping(), "sampling": sampling})
    candidate = candidate.of_files(
        candidate.checkpoint_digest, digested(inspection.companions, rehearsal.old.companions)
    )
    launch = launch_of(candidate, inspection.checkpoint, rehearsal.job.settings, workload, fitted.flags.placement())
    parts = (identity_of(launch), Incumbent(differences=differences(rehearsal.old, candidate)))
    losses = tuple(serves_less(rehearsal.old, candidate, rehearsal.job.settings.slot))
    return Staged(launch, f"{candidate.engine} {candidate.flags}", losses, parts)


def before(rehearsal: Rehearsal, workload: Workload, context: Context, until: Until | None = None) -> Staged[Before]:
    """The old stack's answers: cached ones where its driver has gone, and otherwise from booting it if need be.
    With `until`, those were too few for a verdict."""
    job, old, registry, machine = context.job, rehearsal.old, context.registry, context.job.settings.machine
    check_runs_on(old.engine, on_cpu=machine.spec.is_cpu)
    as_it_was = replace(context, job=replace(job, settings=replace(job.settings, flags=job.settings.slot.vllm_args)))
    model, record = incumbent_eval(as_it_was, rehearsal.version, old, workload), Record(registry, rehearsal.version)
    stored, tokens = _stored_reference(rehearsal, registry), min(old.context_tokens, rehearsal.new.context_tokens)
    gone = stored is not None and (stored.stack.driver, stored.stack.cuda) != (machine.driver, machine.cuda)
    then = machine.model_copy(update={"driver": stored.stack.driver}) if stored else machine
    tally, findings = look_up_incumbent(ResponseCache(cache_key(old, then)), old, workload, registry), []
    if stored is None:
        message = f"No reference is stored for {machine.gpu}, so both sides ran under the present driver."
        findings.append(warn("no-reference", message, "Rehearse on a host before its driver changes."))
    if gone and (until or not record.can_be_used(tally)):
        message = "The old driver answered too little of this suite, so only drift is compared with it."
        findings.append(warn("no-baseline", message, "Before a driver upgrade, triage the incumbent with --whole."))
        tally = look_up_incumbent(model.cache, old, workload, registry)
    tally = tally if gone else record.to_ask_again(tally)
    if not gone and not (stored and stored.thorough):
        stored = model.cache.recall(REFERENCE_FILE, ReferenceAnswers) or stored
    taken = stored and stored.within(tokens)
    answers = not (tally.gate.settled if until else record.can_be_used(tally))
    with explaining_failure(rehearsal.version, old):
        if answers:
            model.answer(tally, until(tally, record) if until else never)
        if not (taken and (gone or (taken.thorough and taken == stored))):
            taken = model.ask(partial(reference_of, bench=context.bench, thorough=True, context_tokens=tokens))
            if tokens == old.context_tokens:
                model.cache.keep_note(REFERENCE_FILE, taken.model_dump_json())
    context.bench.stop()
    if (doubts := record.doubts(tally) if tally.gate.settled else {}) and answers:
        model.cache.forget()
    parts = (attach_replies(tally, model.cache, context.bench),) if answers and not doubts else ()
    summary = f"{old.engine}, " + ("booted again" if model.asked else f"as stored under driver {taken.stack.driver}")
    believed = Baseline.of(tally, model.cache.key, registry.models.scores(job.settings.slot_name), doubts)
    return Staged(Before(believed, taken), summary, (*findings, *doubts.values()), parts)


def evaluate_in_turns(run: StageRunner, rehearsal: Rehearsal, trial: Trial) -> Trial:
    """An incumbent that passed early may have to answer more, on its old stack."""
    run.stage(evaluate, trial)
    while trial.tally.gate.lacking:
        lineup = trial.lineup
        old = run.stage(before, rehearsal, lineup.workload, lineup.context, until_decided(trial, "incumbent"))
        trial = run.stage(resume, replace(trial, incumbent=old.baseline))
        run.stage(evaluate, trial)
    return trial


def forget_rehearsal(key: str | None) -> None:
    ResponseCache(f"{key}{REHEARSAL}").forget()


@nan_blocks
def drift(trial: Trial, old: Before) -> Staged[None]:
    samples, bench = old.reference.samples, trial.bench
    traces = bench.use(lambda client: replay(client, samples))
    parts = weigh(by_part(samples, traces), old.reference.noise, trial.job.settings.slot.policy.max_drift_kl)
    ranked = sorted(
        ((measure_drift(sample.trace, trace), sample, trace) for sample, trace in zip(samples, traces, strict=True)),
        key=lambda each: -each[0].kl,
    )

    async def described(client: Client) -> list[Divergence]:
        found = []
        for measured, sample, trace in ranked[:SHOWN]:
            place, was, now = worst_place(sample.trace, trace)
            after = await client.detokenize([*sample.prompt, *sample.trace.tokens[:place]][-24:])
            words = [await client.detokenize([token]) for token in (was, now)]
            found.append(
                Divergence(
                    part=sample.part, prompt=sample.text, kl=measured.kl, after=after, was=words[0], now=words[1]
                )
            )
        return found

    overall = measure_drift(joined(sample.trace for sample in samples), joined(traces))
    changed = stack_of(trial.lineup.launch, bench.figures).changes_since(old.reference.stack)
    findings = (*judge_drift(parts), note("stack-changed", "; ".join(changed) or "Nothing has changed."))
    drifts = Drifts(drift=overall, drift_parts=parts, diverged=tuple(bench.use(described)), changed=changed)
    return Staged(None, ", ".join(f"{part.part} KL {part.kl:.4f}" for part in parts), findings, (drifts,))


def _stored_reference(rehearsal: Rehearsal, registry: Registry) -> ReferenceAnswers | None:
    """This host's before another's; the latest rehearsal's, else the first triage's, which no later one may mask."""
    machine = rehearsal.job.settings.machine
    runs = registry.runs.recent(100, reference=reference_key(rehearsal.old, machine))
    good = [run for run in runs if run.verdict == Verdict.PASS or run.promoted]
    good = [run for run in good if run.host == machine.name] or good
    if (run := next((run for run in good if run.kind == "rehearsal"), good[-1] if good else None)) is None:
        return None
    with registry.runs.artifact(run.run_id, REFERENCE_FILE) as path:
        return ReferenceAnswers.model_validate_json(path.read_bytes()) if path else None
