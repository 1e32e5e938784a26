"""What people are told of a verdict."""

from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import at_its_end
from dropgate.reports.report import address_alone

FIELDS = {"kind", "verdict", "model", "commit", "slot", "stage", "reason", "promoted", "run_id", "url"}


def notification(outcome: Outcome) -> tuple[str, str, dict[str, object]]:
    """The subject, the body, and a webhook's fields."""
    standing, report = at_its_end(outcome), outcome.run_id and address_alone(outcome.run_id)
    subject = f"{outcome.verdict.value}: {outcome.kind} of {outcome.model} for {outcome.slot}"
    lines = [outcome.reason, outcome.next_step, outcome.url, report and f"The report alone, for a phone: {report}"]
    more = {"state": standing.state.value, "command": standing.command or None, "report_url": report}
    return subject, "\n".join(filter(None, lines)), outcome.model_dump(mode="json", include=FIELDS) | more
