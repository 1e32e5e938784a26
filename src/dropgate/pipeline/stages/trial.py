"""The candidate's stages on the GPUs. Each takes cached results where there are some."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import ParamSpec

from dropgate.engine.arithmetic import judge_path, observed_path, rounds_activations
from dropgate.engine.client.api import Client
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.engine.server.variables import shaping_variables
from dropgate.errors import OverBudgetError, RequestRefusedError
from dropgate.evaluation import flips, items
from dropgate.evaluation.cache import REHEARSAL, ResponseCache, cache_key
from dropgate.evaluation.drift.reference import REFERENCE_FILE, ReferenceAnswers
from dropgate.evaluation.results import item_results, task_results
from dropgate.evaluation.runner.cost import spent_on
from dropgate.evaluation.runner.loop import Enough, Tally
from dropgate.evaluation.runner.pace import Pace
from dropgate.findings import Finding, Staged, apply_waivers, note, some, warn
from dropgate.gate.drift import measure_drift
from dropgate.gate.explain import blind_spots, explain_gate, slid_below_best
from dropgate.gate.task import TaskResult
from dropgate.outcome.parts import Boot, CacheKeys, Drifts, Scores
from dropgate.pipeline import schedule
from dropgate.pipeline.model_eval import Bootable, ModelEval, look_up, on_bench
from dropgate.pipeline.request import Job
from dropgate.pipeline.settings import over_budget
from dropgate.pipeline.shared_replies import sharing
from dropgate.pipeline.stages.baseline import Baseline, Lineup
from dropgate.pipeline.stages.gating import gate_for, note_whole
from dropgate.pipeline.stages.lead import leading
from dropgate.pipeline.stages.placement import blame_for_gpu, blame_for_memory, gaps, path_in_production, served_gib
from dropgate.pipeline.stages.stack import reference_key, reference_of
from dropgate.probes.replies import NOT_FINITE
from dropgate.probes.rounds import PROBES_FORMAT, run_probes
from dropgate.probes.subject import Subject
from dropgate.runtime.values import Frozen, fingerprint

CACHED = "cached results"
NOT_KEPT = "-in-doubt"
"""Ends the key of a cache that no other run reads, since this run's engine may be broken."""
P = ParamSpec("P")


class Seen(Frozen):
    """What a boot or the probes showed, as the response cache keeps it."""

    findings: tuple[Finding, ...] = ()
    figures: BootFigures | None = None
    proven: bool = False
    """A failed boot was shown to be the model's fault. Any other is tried again, as are those stored with no word."""


@dataclass(frozen=True)
class Trial:
    """The candidate's evaluation as it stands, with what it is compared with."""

    lineup: Lineup
    model: ModelEval
    tally: Tally
    incumbent: Baseline
    source: Baseline

    @property
    def job(self) -> Job:
        return self.lineup.context.job

    @property
    def bench(self) -> Bench:
        return self.lineup.context.bench

    @property
    def awaits(self) -> bool:
        """A baseline has yet to have its turn."""
        return bool(self.tally.gate.lacking) or self.incumbent.pending or self.source.pending

    @property
    def turn_is_over(self) -> bool:
        gate = self.tally.gate
        has_begun = schedule.has_answered_first_items(gate.items_counted, len(self.tally.workload.tasks))
        return gate.settled or (bool(gate.lacking) and gate.stops and has_begun)


def boot(lineup: Lineup, incumbent: Baseline, source: Baseline) -> Staged[Trial]:
    job, registry, bench, launch = lineup.context.job, lineup.context.registry, lineup.context.bench, lineup.launch
    key, rehearsing, slot = cache_key(launch.candidate, launch.machine), job.kind == "rehearsal", job.settings.slot
    suffix = REHEARSAL * rehearsing + NOT_KEPT * incumbent.implausible
    model = on_bench(bench, Bootable(launch, lineup.inspection.rendering), key_suffix=suffix)
    cache = model.cache
    if fresh := job.fresh or incumbent.implausible:
        cache.forget()
    model.sharing = None if incumbent.implausible else partial(sharing, job, registry)
    gate, runs = gate_for(lineup, lineup.workload, cache, incumbent, source), job.shares_replies and not fresh
    tally = look_up(cache, lineup.workload.against(incumbent.rivals), gate, registry if runs else None)
    trial, boot_note = Trial(lineup, model, tally, incumbent, source), f"boot {fingerprint(launch.placement.given)}"
    booted, probed = cache.recall(boot_note, Seen), cache.recall(_probes_note(job), Seen)
    answered = probed and (trial.turn_is_over or any(f.ends_run for f in apply_waivers(probed.findings, slot.waive)))
    traced = not (source.trace or source.pending) or model.cached_trace() is not None
    reused = bool(booted and not rehearsing and (booted.proven if booted.findings else answered and traced))
    if booted is None or not reused:
        booted = boot_and_blame(launch, job, bench)
        if booted.figures or booted.proven:
            cache.keep_note(boot_note, booted.model_dump_json())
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
    summary = f"not needed: {CACHED}" if reused else f"{launch.candidate.engine}{room}"
    parts = (
        Boot(boot=figures, kernel_path=path, reused=reused),
        CacheKeys(evidence=None if incumbent.implausible else key),
    )
    return Staged(trial, summary, tuple(findings), parts)


def resume(trial: Trial) -> Staged[Trial]:
    """After a baseline's turn: the candidate's answers are judged anew, and it is booted again if more are needed."""
    model, workload = trial.model, trial.tally.workload.against(trial.incumbent.rivals)
    known = {step: score for step, score in trial.tally.scores.items() if not workload.tasks[step[0]].rule.head_to_head}
    if trial.incumbent.implausible and not model.cache.key.endswith(NOT_KEPT):
        model = replace(model, cache=ResponseCache(model.cache.key + NOT_KEPT), sharing=None)
        model.cache.forget()
    gate = gate_for(trial.lineup, workload, model.cache, trial.incumbent, trial.source)
    trial = replace(trial, model=model, tally=Tally(workload, gate, trial.tally.replies, known))
    if trial.turn_is_over:
        return Staged(trial, "its answers so far will do")
    model.server.start()
    return Staged(trial, "booted again", parts=(Boot(reused=False),))


def boot_and_blame(launch: Launch, job: Job, bench: Bench) -> Seen:
    refusal, cause = bench.boot(launch), bench.failure
    if refusal is None or cause is None:
        return Seen(figures=bench.figures)
    if cause.fault == "card":
        refusal = blame_for_gpu(refusal, job.settings)
    elif cause.out_of_memory:
        refusal = blame_for_memory(refusal, job.settings)
    return Seen(findings=(refusal,), proven=cause.fault == "model")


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
def drift(trial: Trial) -> Staged[None]:
    if not (trial.source.trace or trial.source.pending):
        return Staged(None, "there is no source to compare with")
    own = trial.model.trace()
    if trial.source.trace is None:
        return Staged(None, "traced, to be compared with the source")
    measured = measure_drift(trial.source.trace, own)
    summary = f"top-1 agreement {measured.top1_agreement:.1%}, KL {measured.kl:.3f}"
    return Staged(None, summary, parts=(Drifts(drift=measured),))


def probe(trial: Trial) -> Staged[None]:
    slot, inspection, candidate = trial.job.settings.slot, trial.lineup.inspection, trial.lineup.launch.candidate
    subject = Subject(candidate, inspection.rendering, slot.needs, inspection.native, frozenset(slot.waive))
    summary = CACHED

    async def work(client: Client) -> Seen:
        nonlocal summary
        summary = "prompts, replies and streaming" if candidate.chat else "log-probabilities"
        return Seen(findings=await run_probes(client, subject))

    seen = trial.model.obtain(_probes_note(trial.job), Seen, work)
    return Staged(None, summary, seen.findings)


def _probes_note(job: Job) -> str:
    slot = job.settings.slot
    return f"probes {fingerprint(PROBES_FORMAT, slot.needs.model_dump(), sorted(slot.waive))}"


def evaluate(trial: Trial) -> Staged[None]:
    tally, gate, launch = trial.tally, trial.tally.gate, trial.lineup.launch
    cached, known, began = len(tally.scores), set(tally.replies), time.monotonic()
    findings: list[Finding] = []
    paced: tuple[Scores, ...] = ()
    if not trial.turn_is_over:
        try:
            trial.model.answer(tally, _turn(trial))
        except OverBudgetError as spent:
            findings.append(over_budget(trial.job.settings, spent))
        seconds, reasons = time.monotonic() - began, launch.candidate.sampling.reasons
        weights_gib = served_gib(launch.plan, launch.checkpoint)
        pace = Pace(seconds=seconds, reasons=reasons, weights_gib=weights_gib, tasks=spent_on(tally, known))
        paced = (Scores(pace=pace),)
    summary = f"{gate.items_counted:,} of {len(gate.order):,} items"
    summary += f" ({cached:,} from {CACHED})" if cached else ""
    if trial.awaits and not (findings or gate.failed):
        return Staged(None, f"{summary}, and no fault so far", parts=paced)
    _write_items(trial)
    results, against_source = task_results(tally, trial.incumbent.scores), gate.results(against_source=True)
    if trial.job.whole and not findings:
        note_whole(tally.workload, trial.model.cache, trial.incumbent, trial.source)
    scores = Scores(
        tasks=tuple(results),
        against_source=tuple(against_source),
        overall=gate.overall(),
        overall_against_source=gate.overall(against_source=True),
        passed_early=gate.passed_early,
        pooled=gate.pooled(),
    )
    return Staged(None, summary, (*findings, *_explained(trial, results)), (scores, *paced))


def _turn(trial: Trial) -> Enough:
    """A candidate that nothing has been compared with yet may well fail, so its turn is short."""
    gate, began, before = trial.tally.gate, time.monotonic(), trial.tally.gate.items_counted
    is_well_ahead = leading(trial.bench, gate, gate, lambda: bool(gate.lacking))

    def enough() -> bool:
        if not (trial.incumbent.pending or trial.source.pending) or not gate.lacking:
            return is_well_ahead() and trial.turn_is_over
        return trial.turn_is_over and schedule.is_worth_a_second_boot(
            answered=gate.items_counted - before,
            left=len(gate.order) - gate.items_counted,
            seconds=time.monotonic() - began,
            boot_s=trial.bench.boot_s,
        )

    return enough


def _write_items(trial: Trial) -> None:
    tally, incumbent, source, folder = trial.tally, trial.incumbent, trial.source, trial.bench.folder
    items.write_items(folder / items.FILE_NAME, item_results(tally, incumbent.scores))
    flipped = [*flips.find_flips(tally, "incumbent", incumbent.scores, incumbent.answers)]
    if source.scores != incumbent.scores:  # The source may be the incumbent.
        flipped += flips.find_flips(tally, "source", source.scores, source.answers)
    if flipped:
        flips.write_flips(folder / flips.FILE_NAME, flipped)


def _explained(trial: Trial, results: Sequence[TaskResult]) -> Iterator[Finding]:
    policy, tasks = trial.job.settings.slot.policy, trial.tally.workload.tasks
    yield from explain_gate(trial.tally.gate)
    yield from slid_below_best(results, trial.incumbent.history)
    whole = [result for result in results if result.interval and not result.is_partial]
    yield from blind_spots(whole, policy.gate)
    if (
        alone := [name for name, task in tasks.items() if task.rule.head_to_head and not task.rivals]
    ) and not trial.awaits:
        yield warn("no-baseline", f"There are no replies to compare {some(alone)} with, so each item ties.")


@nan_blocks
def record(trial: Trial) -> Staged[None]:
    """The reference that a rehearsal, and production's first boot, are compared with."""
    launch, cached = trial.lineup.launch, trial.model.cache.note(REFERENCE_FILE) is not None
    # A CPU is slow at full context, and has no driver that could keep the old stack from being booted again.
    work = partial(reference_of, bench=trial.bench, thorough=not launch.machine.spec.is_cpu)
    taken = trial.model.obtain(REFERENCE_FILE, ReferenceAnswers, work)
    (trial.bench.folder / REFERENCE_FILE).write_text(taken.model_dump_json(), encoding="utf-8")
    summary = CACHED if cached else f"a reference of {sum(len(each.trace.tokens) for each in taken.samples):,} tokens"
    return Staged(None, summary, parts=(CacheKeys(reference=reference_key(launch.candidate, launch.machine)),))
