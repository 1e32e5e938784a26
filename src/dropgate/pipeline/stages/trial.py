"""The stages for which the card is held. Each takes stored evidence where there is some."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import wraps
from typing import ParamSpec

from dropgate.engine.arithmetic import judge_path, observed_path, rounds_activations
from dropgate.engine.candidate import Candidate
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.engine.server.variables import shaping_variables
from dropgate.errors import InfrastructureError, OverBudgetError, RequestRefusedError
from dropgate.evaluation import flips, items
from dropgate.evaluation.cache import REHEARSAL, ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.drift.reference import REFERENCE_FILE, ReferenceAnswers, Stack, take_reference
from dropgate.evaluation.drift.trace import stored_trace, take_trace
from dropgate.evaluation.results import answer, item_results, task_results
from dropgate.evaluation.runner.cost import spent_on
from dropgate.evaluation.runner.experience import keep_scores
from dropgate.evaluation.runner.loop import Enough, Tally
from dropgate.evaluation.runner.pace import Pace
from dropgate.findings import Finding, Staged, apply_waivers, note, some, warn
from dropgate.gate.drift import measure_drift
from dropgate.gate.explain import blind_spots, explain_gate, slid_below_best
from dropgate.hardware.machine import Machine
from dropgate.outcome.parts import Boot, CacheKeys, Drifts, Scores
from dropgate.pipeline.request import Job
from dropgate.pipeline.settings import over_budget
from dropgate.pipeline.shared_replies import fetch_replies, sharing
from dropgate.pipeline.stages.baseline import Baseline
from dropgate.pipeline.stages.converting import SourceResults
from dropgate.pipeline.stages.gating import gate_for
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.placement import blame_for_card, blame_for_memory, gaps, path_in_production, served_gib
from dropgate.probes.replies import NOT_FINITE
from dropgate.probes.rounds import PROBES_FORMAT, run_probes
from dropgate.probes.subject import Subject
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.values import Frozen, fingerprint

STORED = "stored evidence"
IN_DOUBT = "-in-doubt"
FIRST_ITEMS = 200
"""For each task: what a candidate answers before an awaited baseline is asked. A drop of 10 points shows in fewer."""
BOOTS_WORTH = 3
"""A second boot of the candidate is risked only to put off items that take as long as so many boots."""
P = ParamSpec("P")


class Seen(Frozen):
    """What a boot or the probes showed, as the evidence store keeps it."""

    findings: tuple[Finding, ...] = ()
    figures: BootFigures | None = None
    proven: bool = False
    """A failed boot was shown to be the model's fault. Any other is tried again, as are those stored with no word."""


@dataclass(frozen=True)
class Trial:
    launch: Launch
    subject: Subject
    evidence: ResponseCache
    tally: Tally
    baseline: Baseline
    reference: SourceResults
    probes_note: str
    probed: Seen | None

    @property
    def awaits(self) -> bool:
        """The card has yet to go to a baseline."""
        return bool(self.baseline.awaited) or self.reference.pending

    @property
    def turn_is_over(self) -> bool:
        gate, rules = self.tally.gate, self.tally.workload.rules
        awaited = bool(self.baseline.awaited or self.reference.awaited)
        return gate.settled or (awaited and gate.items_counted >= FIRST_ITEMS * len(rules))


def boot(
    job: Job,
    inspection: Inspection,
    launch: Launch,
    workload: Workload,
    baseline: Baseline,
    reference: SourceResults,
    registry: Registry,
    bench: Bench,
) -> Staged[Trial]:
    key, rehearsing = cache_key(launch.candidate, launch.machine), job.kind == "rehearsal"
    evidence = ResponseCache(key + REHEARSAL * rehearsing + IN_DOUBT * baseline.in_doubt)
    if fresh := job.fresh or baseline.in_doubt:
        evidence.forget()
    slot = job.settings.slot
    gate = gate_for(job, launch, workload, evidence, baseline, reference)
    tally = Tally(workload.against(baseline.rivals), gate, evidence.replies())
    if job.shares_replies and not fresh:
        fetch_replies(registry, tally, evidence)
    boot_note = f"boot {fingerprint(launch.placement.given)}"
    probes_note = f"probes {fingerprint(PROBES_FORMAT, slot.needs.model_dump(), sorted(slot.waive))}"
    subject = Subject(launch.candidate, inspection.rendering, slot.needs, inspection.native, frozenset(slot.waive))
    booted, probed = evidence.recall(boot_note, Seen), evidence.recall(probes_note, Seen)
    trial = Trial(launch, subject, evidence, tally, baseline, reference, probes_note, probed)
    answered = probed and (trial.turn_is_over or any(f.ends_run for f in apply_waivers(probed.findings, slot.waive)))
    traced = not (reference.trace or reference.pending) or stored_trace(evidence) is not None
    reused = bool(booted and not rehearsing and (booted.proven if booted.findings else answered and traced))
    if booted is None or not reused:
        booted = boot_and_blame(launch, job, bench)
        if booted.figures or booted.proven:
            evidence.keep_note(boot_note, booted.model_dump_json())
    figures, findings, path = booted.figures, list(booted.findings), None
    if variables := shaping_variables():
        message = f"The engine ran with {some(variables, 10)} set, which may change its answers."
        findings.append(note("engine-variables", message, "Give `serve` the same, or unset them here."))
    if figures:
        findings += gaps(launch.plan, figures)
        if launch.is_nvfp4:
            path = observed_path(figures.kernels, launch.machine, rounds_activations(launch.checkpoint.tensors))
            wanted, where = path_in_production(launch, job.settings), f"production ({job.settings.production.gpu})"
            findings += judge_path(path, wanted, where, slot.policy.accept_paths)
    room = f", room for {figures.kv_tokens:,} tokens" if figures and figures.kv_tokens else ""
    summary = f"not needed: {STORED}" if reused else f"{launch.candidate.engine}{room}"
    parts = (
        Boot(boot=figures, kernel_path=path, reused=reused),
        CacheKeys(evidence=None if baseline.in_doubt else key),
    )
    return Staged(trial, summary, tuple(findings), parts)


def resume(job: Job, trial: Trial, baseline: Baseline, reference: SourceResults, bench: Bench) -> Staged[Trial]:
    """After a baseline's turn: the candidate's answers are judged anew, and it is booted again if more are needed."""
    launch, evidence, replies = trial.launch, trial.evidence, trial.tally.replies
    workload = trial.tally.workload.against(baseline.rivals)
    known = {step: score for step, score in trial.tally.scores.items() if not workload.tasks[step[0]].rule.head_to_head}
    if baseline.in_doubt and not trial.baseline.in_doubt:
        (evidence := ResponseCache(evidence.key + IN_DOUBT)).forget()
    tally = Tally(workload, gate_for(job, launch, workload, evidence, baseline, reference), replies, known)
    trial = replace(trial, evidence=evidence, tally=tally, baseline=baseline, reference=reference)
    if trial.turn_is_over:
        return Staged(trial, "its answers so far will do")
    boot_again(launch, bench)
    return Staged(trial, "booted again", parts=(Boot(reused=False),))


def boot_again(launch: Launch, bench: Bench) -> None:
    if not bench.running and (refusal := bench.boot(launch)):
        raise InfrastructureError(f"It does not boot again. {refusal.message}")


def boot_and_blame(launch: Launch, job: Job, bench: Bench) -> Seen:
    refusal, cause = bench.boot(launch), bench.failure
    if refusal is None or cause is None:
        return Seen(figures=bench.figures)
    if cause.fault == "card":
        refusal = blame_for_card(refusal, job.settings)
    elif cause.out_of_memory:
        refusal = blame_for_memory(refusal, job.settings)
    return Seen(findings=(refusal,), proven=cause.fault == "model")


def forget_rehearsal(evidence: str | None) -> None:
    ResponseCache(f"{evidence}{REHEARSAL}").forget()


def nan_blocks(stage: Callable[P, Staged[None]]) -> Callable[P, Staged[None]]:
    @wraps(stage)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Staged[None]:
        try:
            return stage(*args, **kwargs)
        except RequestRefusedError as error:
            if not error.is_about_nan:
                raise
            return Staged(None, "its log-probabilities are NaN", (NOT_FINITE,))

    return guarded


@nan_blocks
def drift(trial: Trial, bench: Bench) -> Staged[None]:
    """Before the probes, so that it is known of a conversion that they turn down."""
    if not (trial.reference.trace or trial.reference.pending):
        return Staged(None, "there is no reference")
    own = stored_trace(trial.evidence) or take_trace(bench, trial.evidence)
    if trial.reference.trace is None:
        return Staged(None, "traced, to be held against the source")
    measured = measure_drift(trial.reference.trace, own)
    return Staged(
        None, f"top-1 agreement {measured.top1_agreement:.1%}, KL {measured.kl:.3f}", parts=(Drifts(drift=measured),)
    )


def probe(trial: Trial, bench: Bench) -> Staged[None]:
    if trial.probed:
        return Staged(None, STORED, trial.probed.findings)
    findings = bench.use(lambda client: run_probes(client, trial.subject))
    trial.evidence.keep_note(trial.probes_note, Seen(findings=findings).model_dump_json())
    return Staged(
        None, "prompts, replies and streaming" if trial.launch.candidate.chat else "log-probabilities", findings
    )


def evaluate(job: Job, trial: Trial, registry: Registry, bench: Bench) -> Staged[None]:
    tally, policy, launch = trial.tally, job.settings.slot.policy, trial.launch
    stored, known, began = len(tally.scores), set(tally.replies), time.monotonic()
    findings: list[Finding] = []
    paced: tuple[Scores, ...] = ()
    if not trial.turn_is_over:
        try:
            with nullcontext() if trial.baseline.in_doubt else sharing(job, registry, tally, trial.evidence):
                answer(bench, launch, trial.subject.rendering, tally, trial.evidence, _turn(trial, bench))
        except OverBudgetError as spent:
            findings.append(over_budget(job.settings, spent))
        seconds, reasons = time.monotonic() - began, launch.candidate.sampling.reasons
        weights_gib = served_gib(launch.plan, launch.checkpoint)
        pace = Pace(seconds=seconds, reasons=reasons, weights_gib=weights_gib, tasks=spent_on(tally, known))
        paced = (Scores(pace=pace),)
        keep_scores(tally, trial.evidence)
    summary = f"{tally.gate.items_counted:,} of {len(tally.gate.order):,} items"
    summary += f" ({stored:,} from {STORED})" if stored else ""
    if trial.awaits and not (findings or tally.gate.failed):
        return Staged(None, f"{summary}, and no fault so far", parts=paced)
    items.write_items(bench.folder / items.FILE_NAME, item_results(tally, trial.baseline.scores))
    flipped = [*flips.find_flips(tally, "incumbent", trial.baseline.scores, trial.baseline.answers)]
    if trial.reference.scores and trial.reference.scores != trial.baseline.scores:  # The source may be the incumbent.
        flipped += flips.find_flips(tally, "source", trial.reference.scores, trial.reference.answers)
    if flipped:
        flips.write_flips(bench.folder / flips.FILE_NAME, flipped)
    results, against_source = task_results(tally, trial.baseline.scores), tally.gate.results(against_source=True)
    findings += [*explain_gate(tally.gate), *slid_below_best(results, trial.baseline.history)]
    findings += blind_spots(
        [r for r in results if r.items_used == r.items and r.interval], policy.gate, policy.drop_points
    )
    if unrivalled := [
        name
        for name, task in tally.workload.tasks.items()
        if task.rule.head_to_head and not (task.rivals or trial.awaits)
    ]:
        findings.append(
            warn("no-baseline", f"There are no replies to hold {some(unrivalled)} against, so each item ties.")
        )
    scores = Scores(tasks=tuple(results), against_source=tuple(against_source), pooled=tally.gate.pooled())
    return Staged(None, summary, tuple(findings), (scores, *paced))


def _turn(trial: Trial, bench: Bench) -> Enough:
    """With little left to answer, the candidate keeps the card."""
    gate, began, before = trial.tally.gate, time.monotonic(), trial.tally.gate.items_counted

    def enough() -> bool:
        left = (len(gate.order) - gate.items_counted) / max(gate.items_counted - before, 1)
        return trial.turn_is_over and (time.monotonic() - began) * min(left, 1) > BOOTS_WORTH * bench.boot_s

    return enough


@nan_blocks
def record(trial: Trial, bench: Bench) -> Staged[None]:
    """The reference that a rehearsal, and production's first boot, are held against."""
    launch, taken = trial.launch, trial.evidence.recall(REFERENCE_FILE, ReferenceAnswers)
    stored = taken is not None
    if taken is None:
        # A CPU is slow at full context, and has no driver that could keep the old stack from being booted again.
        taken = reference_of(launch, bench, thorough=not launch.machine.card.is_cpu)
        trial.evidence.keep_note(REFERENCE_FILE, taken.model_dump_json())
    (bench.folder / REFERENCE_FILE).write_text(taken.model_dump_json(), encoding="utf-8")
    tokens = sum(len(sample.trace.tokens) for sample in taken.samples)
    summary = STORED if stored else f"a reference of {tokens:,} tokens"
    return Staged(None, summary, parts=(CacheKeys(reference=reference_key(launch.candidate, launch.machine)),))


def reference_of(launch: Launch, bench: Bench, *, thorough: bool, context_tokens: int = 0) -> ReferenceAnswers:
    boot_again(launch, bench)
    stack, context = stack_of(launch, bench.figures), context_tokens or launch.candidate.context_tokens
    if thorough:
        progress.say(f"Recording the answers of {stack.engine}, up to {context:,} tokens of context, and their noise.")
    return bench.use(lambda client: take_reference(client, stack, context, thorough=thorough))


def stack_of(launch: Launch, figures: BootFigures) -> Stack:
    machine = launch.machine
    return Stack(
        engine=str(launch.candidate.engine),
        flags=str(launch.candidate.flags),
        placement=str(launch.placement),
        host=machine.name,
        gpu=machine.gpu,
        driver=machine.driver,
        cuda=machine.cuda,
        kernels="; ".join(figures.kernels),
    )


def reference_key(candidate: Candidate, machine: Machine) -> str:
    """Without the driver, which is what a rehearsal may have changed."""
    return fingerprint(candidate.id, machine.gpu)[:32]
