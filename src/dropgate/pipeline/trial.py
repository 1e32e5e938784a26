"""The stages for which the card is held. Each takes stored evidence where there is some."""

from dataclasses import dataclass

from dropgate.engine.bench import Bench
from dropgate.engine.log import BootFigures
from dropgate.engine.probes import PROBES_FORMAT, run_probes
from dropgate.engine.server import Launch
from dropgate.engine.subject import Subject
from dropgate.evaluation import items
from dropgate.evaluation.runner import Tally
from dropgate.evaluation.session import answer, item_results
from dropgate.evaluation.store import Evidence, evidence_key
from dropgate.evaluation.workload import Workload
from dropgate.findings import Finding, Staged, apply_waivers
from dropgate.gate.explain import explain, slid_below_best
from dropgate.gate.suite import Gate
from dropgate.pipeline.baseline import Baseline
from dropgate.pipeline.fitting import gaps
from dropgate.pipeline.inspection import Inspection
from dropgate.pipeline.job import Job
from dropgate.values import Frozen, fingerprint

STORED = "stored evidence"


class Seen(Frozen):
    """What a boot or the probes showed, as the evidence store keeps it."""

    findings: tuple[Finding, ...] = ()
    figures: BootFigures | None = None


@dataclass(frozen=True)
class Trial:
    launch: Launch
    subject: Subject
    evidence: Evidence
    tally: Tally
    baseline: Baseline
    probes_note: str
    probed: Seen | None


def boot(
    job: Job, inspection: Inspection, launch: Launch, workload: Workload, baseline: Baseline, bench: Bench
) -> Staged[Trial]:
    evidence = Evidence(evidence_key(launch.candidate, launch.machine))
    if job.fresh:
        evidence.forget()
    slot = job.brief.slot
    gate = Gate(
        workload.rules,
        baseline.scores,
        strictness=slot.policy.gate,
        seed=workload.seed,
        stop_on="either" if job.held_back else "fail",  # A promotion always rests on the whole suite.
        may_cut=launch.candidate.sampling.reasons,
    )
    tally = Tally(workload, gate, evidence.replies())
    boot_note = f"boot {fingerprint(launch.placement.given)}"
    probes_note = f"probes {fingerprint(PROBES_FORMAT, slot.needs.model_dump(), sorted(slot.waive))}"
    subject = Subject(launch.candidate, inspection.rendering, slot.needs, inspection.native, frozenset(slot.waive))
    booted, probed = _recall(evidence, boot_note), _recall(evidence, probes_note)
    trial = Trial(launch, subject, evidence, tally, baseline, probes_note, probed)
    record = {"evidence": evidence.key}
    refused = probed and any(finding.ends_run for finding in apply_waivers(probed.findings, slot.waive))
    if (booted and booted.findings) or (probed and (refused or gate.settled)):
        booted = booted or Seen()
        return Staged(
            trial, f"not needed: {STORED}", booted.findings, record | {"boot": booted.figures, "reused": True}
        )
    refusal = bench.boot(launch)
    booted = Seen(findings=(refusal,)) if refusal else Seen(figures=bench.figures)
    evidence.keep_note(boot_note, booted.model_dump_json())
    room = f", room for {bench.figures.kv_tokens:,} tokens" if bench.figures.kv_tokens and not refusal else ""
    findings = booted.findings or tuple(gaps(launch.plan, bench.figures))
    return Staged(trial, f"{launch.candidate.engine}{room}", findings, record | {"boot": booted.figures})


def probe(trial: Trial, bench: Bench) -> Staged[None]:
    if trial.probed:
        return Staged(None, STORED, trial.probed.findings)
    findings = bench.use(lambda client: run_probes(client, trial.subject))
    trial.evidence.keep_note(trial.probes_note, Seen(findings=findings).model_dump_json())
    return Staged(
        None, "prompts, replies and streaming" if trial.launch.candidate.chat else "log-probabilities", findings
    )


def evaluate(job: Job, trial: Trial, bench: Bench) -> Staged[None]:
    tally = trial.tally
    stored = len(tally.scores)
    if not tally.gate.settled:
        answer(bench, trial.launch, trial.subject.rendering, tally, trial.evidence)
    bench.stop()
    items.write_items(bench.folder / items.FILE_NAME, item_results(tally, trial.baseline.scores))
    results = tally.gate.results()
    summary = f"{len(tally.gate.counted):,} of {len(tally.gate.order):,} items"
    summary += f" ({stored:,} from {STORED})" if stored else ""
    findings = (*explain(results, job.brief.slot.policy.gate), *slid_below_best(results, trial.baseline.history))
    return Staged(None, summary, findings, {"tasks": tuple(results)})


def _recall(evidence: Evidence, name: str) -> Seen | None:
    text = evidence.note(name)
    return None if text is None else Seen.model_validate_json(text)
