"""Giving the GPUs back, and what their time with a run says about the host and the engine."""

from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.lease import check_window
from dropgate.engine.server.process import Launch
from dropgate.errors import ElsewhereError, EngineLostError, InfrastructureError, OverBudgetError
from dropgate.evaluation.cache import CRASHES_FILE, REHEARSAL, ResponseCache, cache_key
from dropgate.findings import Finding, Verdict, apply_waivers, block, hold, verdict_of, warn
from dropgate.orchestration.notifying import notify
from dropgate.outcome.parts import CacheKeys, Course, Endurance
from dropgate.outcome.run import Outcome
from dropgate.pipeline.settings import Settings, over_budget
from dropgate.pipeline.stages.plausibility import IMPLAUSIBLE_INCUMBENT


def keep_crash(kind: str, launch: Launch, cause: RootCause, is_candidates: bool) -> None:
    key = cache_key(launch.candidate, launch.machine)
    ResponseCache(key + REHEARSAL * (is_candidates and kind == "rehearsal")).keep_crash(cause)


def release_gpus(
    bench: Bench, settings: Settings, outcome: Outcome, error: BaseException | None
) -> tuple[Outcome, BaseException | None]:
    """Also returns what really broke the run, if anything did."""
    machine, findings = settings.machine, list(outcome.findings)
    if isinstance(error, OverBudgetError):  # While a baseline was answering.
        findings, error = [*findings, over_budget(settings, error, "the baseline's")], None
    try:
        bench.close()
    except InfrastructureError as trouble:
        findings.append(warn("not-given-back", trouble.message, trouble.fix))
        notify(settings.site.notify, f"{machine.name} was not given back", str(trouble), {"host": machine.name})
    health = bench.lease.health
    findings += health.findings(machine.name) if health else ()
    try:
        crashes = _crashes(bench, outcome)
    except (InfrastructureError, OSError) as trouble:
        crashes, error = bench.crashes, error or trouble
    findings += apply_waivers([_crash_finding(crashes, outcome.kind)], settings.slot.waive) if crashes else ()
    outcome = outcome.having(
        Endurance(health=health, card_held_s=round(bench.lease.held_s, 2)), Course(findings=tuple(findings))
    )
    if fault := health and health.fault(machine.name):
        return _without_replies(outcome), fault if isinstance(error, Exception | None) else error
    doubt = next((finding for finding in findings if finding.code in IMPLAUSIBLE_INCUMBENT), None)
    if doubt and error is None and verdict_of(findings) is Verdict.FAIL:
        message = f"The candidate did badly, but so did a model that is known to be good. {doubt.message}"
        return outcome, InfrastructureError(message, "Look at the suite, and at the engine: `dropgate doctor --boot`.")
    if isinstance(error, InfrastructureError) and bench.lease.window_closed:  # Whatever broke was stopped by that.
        try:
            check_window(machine)
        except ElsewhereError as later:
            return outcome, later
    explained = isinstance(error, EngineLostError) and bench.crashes and findings[-1].ends_run
    return outcome, None if explained else error


def _own_cache(outcome: Outcome) -> str | None:
    return outcome.evidence and outcome.evidence + REHEARSAL * (outcome.kind == "rehearsal")


def _crashes(bench: Bench, outcome: Outcome) -> list[RootCause]:
    """In this run, or in any that gathered the replies which it rests on."""
    if not (key := _own_cache(outcome)) or not (stored := ResponseCache(key).crashes()).causes:
        return bench.crashes
    (bench.folder / CRASHES_FILE).write_text(stored.model_dump_json(), encoding="utf-8")
    return list(stored.causes.values())


def _without_replies(outcome: Outcome) -> Outcome:
    for key in filter(None, (_own_cache(outcome), outcome.baseline_evidence)):
        ResponseCache(key).forget()
    return outcome.having(CacheKeys(evidence=None, baseline_evidence=None))


def _crash_finding(crashes: list[RootCause], kind: str) -> Finding:
    """In a rehearsal the engine is what is being judged."""
    cause = max(crashes, key=lambda each: (each.fault != "host", each.raised))
    message, fix = f"The engine died or broke {len(crashes)} time(s): {cause.text}", "See engine.log in that run."
    if kind == "rehearsal":
        return (
            block("engine-died", message, fix) if any(d.raised for d in crashes) else hold("engine-died", message, fix)
        )
    if cause.fault == "host":
        return warn("engine-died", message, fix)
    return hold("engine-died", message, f"{fix} If the candidate was not the cause, triage it again with --fresh.")
