"""What `promote` asks of a run before it moves the alias."""

from functools import partial

from dropgate.config.queues import BENCH, errand_queue, host_queue
from dropgate.config.site import Site
from dropgate.errors import ElsewhereError, InputError
from dropgate.findings import Verdict
from dropgate.gate.explain import certain_losses
from dropgate.orchestration.deployments import find_deployment
from dropgate.orchestration.orchestrator import load_flow
from dropgate.outcome.run import Outcome
from dropgate.pipeline.criteria import criteria_of
from dropgate.pipeline.regrading import graded_as_today
from dropgate.pipeline.settings import site_as_it_is_now
from dropgate.registry.outbox import deliver_abandoned
from dropgate.registry.promotion import alias, weights
from dropgate.registry.store import Registry
from dropgate.runtime import progress


def approvable(registry: Registry, run_id: str, accept: str | None) -> Outcome:
    alias.refuse_sandbox(registry.site)
    deliver_abandoned(registry)
    outcome = registry.runs.outcome(run_id)
    if outcome.verdict in (Verdict.FAIL, Verdict.ERROR):
        raise InputError(f"The run's verdict is {outcome.verdict.value}, which is never promoted. {outcome.reason}")
    if decision := registry.listing.get(run_id).decision:
        raise InputError(f"This run is closed. {decision}", "To reconsider it, triage it again; its replies are kept.")
    if barred := outcome.barred or (
        not registry.runs.is_official(run_id) and "It is not in dropgate's own experiment."
    ):
        raise InputError(f"This run cannot be promoted. {barred}")
    _refuse_unknown_bench(outcome, registry.site)
    if outcome.verdict is Verdict.INCONCLUSIVE:
        if not outcome.tasks or any(finding.code == "over-budget" for finding in outcome.findings):
            raise InputError(f"The run ended before it was evaluated. {outcome.reason}", outcome.next_step)
        if not (accept or "").strip():
            raise InputError(f"The run is inconclusive. {outcome.reason}", "To take it anyway, pass --accept REASON.")
    return outcome


def on_current_criteria(outcome: Outcome, site: Site) -> bool:
    same = outcome.evaluated and outcome.terms == criteria_of(site.slots[site.slot_name(outcome.slot)], site)
    if outcome.verdict is Verdict.PASS and any(task.blocking and task.is_worst(task.score) for task in outcome.tasks):
        return False  # An earlier release passed it.
    return same and graded_as_today(outcome, Registry(site))


def still_stands(outcome: Outcome, then: Site) -> bool:
    """Whether no edit since `then` has changed the criteria, or who may promote. It is asked under the lock."""
    now, name = site_as_it_is_now(), outcome.slot
    alias.refuse_sandbox(now)
    _refuse_unknown_bench(outcome, now)
    if name not in then.slots:
        return name not in now.slots
    return now.slots.get(name) == then.slots[name] and outcome.terms == criteria_of(now.slots[name], now)


def _refuse_unknown_bench(outcome: Outcome, site: Site) -> None:
    if site.hosts and outcome.host.lower() not in map(str.lower, site.hosts):
        raise InputError(f"It ran on {outcome.host}, which is not among the site's hosts.", "Triage it on a bench.")


def approve(registry: Registry, outcome: Outcome, accept: str | None, by: str | None) -> Outcome:
    if outcome.host != registry.site.this_host()[0] and not weights.at_hand(registry, outcome):
        message = f"Its weights are only on {outcome.host}, which must publish them."
        raise ElsewhereError(message, "Run the command there.", queue=errand_queue(outcome.host))
    stands = partial(still_stands, outcome, registry.site)
    staged = alias.promote(registry, outcome, accept=accept or "", by=by or registry.site.this_user(), stands=stands)
    outcome = outcome.having(*staged.parts)
    if outcome.promoted:
        registry.runs.log(outcome, None)
    registry.states.refresh(outcome.slot)
    return outcome


def triage_again(outcome: Outcome, site: Site, by: str | None, why: str) -> Outcome:
    """The approval goes along for these very bytes and flags. An acceptance does not: it was of other results."""
    if outcome.kind != "triage" or outcome.candidate is None:
        raise InputError(why, "Rehearse it again.")
    knew_of = {finding.code for finding in (*outcome.reservations, *certain_losses(outcome.tasks, None, ""))}
    approved = {"candidate_id": outcome.candidate.id, "by": by or site.this_user(), "knew_of": sorted(knew_of)}
    parameters = outcome.again() | {"promote": True, "wait": False, "approved": approved}
    if find_deployment("triage", site):
        parameters["here"] = not outcome.commit or "--chat-template" in outcome.candidate.flags
        queue = host_queue(outcome.host) if parameters["here"] else BENCH
        raise ElsewhereError(why, "It is judged again.", queue=queue, flow="triage", parameters=parameters)
    progress.say(f"{why} It is judged again, on its cached results.")
    return Outcome.model_validate(load_flow("triage")(**parameters))
