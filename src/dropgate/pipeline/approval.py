"""What `promote` asks of a run before it moves the alias."""

from dropgate import progress
from dropgate.config.site import load_site
from dropgate.errors import ElsewhereError, InputError
from dropgate.findings import Verdict
from dropgate.fleet.queues import BENCH, errand_queue, host_queue
from dropgate.fleet.starting import deployment_of
from dropgate.pipeline.job import terms_of
from dropgate.pipeline.orchestrator import load_flow
from dropgate.registry import promotion, weights
from dropgate.registry.outbox import deliver_abandoned
from dropgate.registry.outcome import Outcome
from dropgate.registry.store import Registry


def approvable(registry: Registry, run_id: str, accept: str | None) -> Outcome:
    promotion.check_may_move()
    deliver_abandoned(registry)
    outcome = registry.outcome(run_id)
    if outcome.verdict in (Verdict.FAIL, Verdict.ERROR):
        raise InputError(f"The run's verdict is {outcome.verdict.value}, which is never promoted. {outcome.reason}")
    if barred := outcome.barred or (not registry.is_official(run_id) and "It is not in dropgate's own experiment."):
        raise InputError(f"This run cannot be promoted. {barred}")
    if outcome.verdict is Verdict.INCONCLUSIVE:
        if not outcome.tasks:
            raise InputError(f"The run ended before it was evaluated. {outcome.reason}", outcome.next_step)
        if not (accept or "").strip():
            raise InputError(f"The run is inconclusive. {outcome.reason}", "To take it anyway, pass --accept REASON.")
    return outcome


def is_current(outcome: Outcome) -> bool:
    site = load_site()
    return outcome.whole and outcome.terms == terms_of(site.slots[site.slot_name(outcome.slot)])


def approve(registry: Registry, outcome: Outcome, accept: str | None, by: str | None) -> Outcome:
    if outcome.host != load_site().this_host()[0] and not weights.at_hand(registry, outcome):
        message = f"Its weights are only on {outcome.host}, which must publish them."
        raise ElsewhereError(message, "Run the command there.", queue=errand_queue(outcome.host))
    staged = promotion.promote(registry, outcome, accept=accept or "", by=by)
    outcome = outcome.updated(**staged.record)
    if outcome.promoted:
        registry.log_run(outcome, None)
    return outcome


def judge_again(outcome: Outcome, by: str | None, why: str) -> Outcome:
    """The approval goes along for these very bytes and flags. An acceptance does not: it was of other evidence."""
    if outcome.kind != "triage" or outcome.candidate is None:
        raise InputError(why, "Rehearse it again.")
    approved = {"candidate_id": outcome.candidate.id, "by": by or promotion.user()}
    parameters = outcome.again() | {"promote": True, "wait": False, "approved": approved}
    if deployment_of("triage"):
        parameters["here"] = not outcome.commit or "--chat-template" in outcome.candidate.flags
        queue = host_queue(outcome.host) if parameters["here"] else BENCH
        raise ElsewhereError(why, "It is judged again.", queue=queue, flow="triage", parameters=parameters)
    progress.say(f"{why} It is judged again, on the stored evidence.")
    return Outcome.model_validate(load_flow("triage")(**parameters))
