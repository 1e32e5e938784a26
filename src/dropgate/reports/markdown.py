"""A verdict in a few lines of Markdown, for MLflow and Prefect. Strangers' text stays text in it."""

import re
import textwrap

from dropgate.findings import as_plain_text
from dropgate.gate.wording import partial_notice, show_difference, show_overall, show_own_score
from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import Standing
from dropgate.reports import report

TASKS_SHOWN = 12
MOST_CHARACTERS = 5000
"""Of a description in MLflow."""
STATE_LINE = re.compile(r"\A\*\*State: .*\n*")


def headed(description: str, standing: Standing) -> str:
    """With its state as its first line, in place of any that it had."""
    line = f"**State: {standing.state.value}**" + (
        f" {as_markdown_text(standing.details[:600])}." if standing.details else ""
    )
    line += f" To put it in production: `{standing.command}`" if standing.command else ""
    return f"{line}  \n{STATE_LINE.sub('', description)}"[:MOST_CHARACTERS]


def run_description(outcome: Outcome, standing: Standing | None = None) -> str:
    links = {
        "Full report": outcome.url and f"{outcome.url}/artifacts/{report.FILE_NAME}",
        "Prefect run": outcome.flow_run_url,
    }
    head = [f"**{outcome.verdict.value.upper()}** at {outcome.stage}, for slot {as_markdown_text(outcome.slot)}"]
    head += [
        f"[{label}]({address})" for label, address in links.items() if address
    ]  # MLflow folds all but a few lines.
    parts = [" \u00b7 ".join(head) + f"  \n{as_markdown_text(outcome.reason[:600])}"]
    next_step = "" if standing and standing.outdates_next_step else outcome.next_step
    for label, text in (("Accepted", outcome.accepted), ("Next", next_step)):
        parts += [f"**{label}:** {as_markdown_text(text[:400])}"] if text else []
    rows = []
    for task in outcome.tasks[:TASKS_SHOWN]:
        figures = ", ".join(filter(None, (show_own_score(task), show_difference(task))))
        rows.append(f"- {as_markdown_text(task.name)}: **{task.verdict.value}**, {figures}")
    settings = (as_markdown_text(line[:600]) for line in outcome.settings_lines)
    summary = filter(None, (show_overall(outcome.overall), partial_notice(outcome.tasks)))
    description = "\n\n".join([*parts, "\n".join(rows), *summary, *settings])
    return headed(description, standing) if standing else description


def as_markdown_text(text: str) -> str:
    """Character references, since MLflow's Markdown knows few backslash escapes. Addresses do not become links."""
    marked = r"[\\`*\[\]<>!|&#~$]|_(?!(?<=[^\W_]_)[^\W_])|:(?=\S)|@|(?<=www)\."
    return re.sub(marked, lambda match: f"&#{ord(match[0])};", " ".join(as_plain_text(text).split()))


def as_code(text: str) -> str:
    """Indented, since text could close a fence."""
    return textwrap.indent(as_plain_text(text), "    ", lambda _: True)
