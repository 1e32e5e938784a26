"""A person's approval of a run."""

from prefect import flow

from dropgate.fleet.dispatch import movable
from dropgate.pipeline.approval import approvable, approve, is_current, judge_again
from dropgate.registry.outcome import Outcome
from dropgate.registry.store import Registry


@flow(name="promote", flow_run_name="promote {run_id}", persist_result=False)
@movable
def promote(run_id: str, accept: str | None = None, by: str | None = None) -> Outcome:
    """Promotes a run that passed, or with a reason in `accept` one that was inconclusive."""
    registry = Registry()
    outcome = approvable(registry, run_id, accept)
    if not is_current(outcome):
        return judge_again(outcome, by, "It was not judged on the slot's whole suite and policy as they are now.")
    outcome = approve(registry, outcome, accept, by)
    return judge_again(outcome, by, "The incumbent has changed since it was judged.") if outcome.overtaken else outcome
