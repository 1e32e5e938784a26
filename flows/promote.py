"""A person's approval of a run."""

from prefect import flow

from dropgate.config.site import load_site
from dropgate.orchestration.dispatch import movable
from dropgate.outcome.run import Outcome
from dropgate.pipeline.approval import approvable, approve, on_current_criteria, triage_again
from dropgate.registry.store import Registry


@flow(name="promote", flow_run_name="promote {run_id}", persist_result=False)
@movable
def promote(run_id: str, accept: str | None = None, by: str | None = None) -> Outcome:
    """Promotes a run that passed, or with a reason in `accept` one that was inconclusive."""
    site = load_site()
    registry = Registry(site)
    outcome = approvable(registry, registry.listing.find(run_id), accept)
    if not on_current_criteria(outcome, site):
        why = "It was not judged on the slot's whole suite and policy as they are now."
        return triage_again(outcome, site, by, why)
    outcome = approve(registry, outcome, accept, by)
    if outcome.overtaken:
        return triage_again(outcome, site, by, "The incumbent or the slot's criteria have changed since it was judged.")
    return outcome
