"""One run as a page that needs nothing else: no script, no font, no request."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from dropgate.config.tracking import ui_address
from dropgate.evaluation.flips import Flip
from dropgate.findings import as_plain_text, worst_first
from dropgate.fit.plan import Plan
from dropgate.gate import wording
from dropgate.gate.task import TaskResult
from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import Standing, in_utc

FILE_NAME = "report.html"
FLIPS_SHOWN = 10
"""Of each task's lost items, and of those that it won. The rest unfold."""
LIMITS_SHOWN = 2
"""An interval is drawn on an axis from this many limits worse to this many better."""


class Marks(NamedTuple):
    """Places on that axis, in percent."""

    low: float
    point: float
    high: float


def render(outcome: Outcome, flips: Sequence[Flip], standing: Standing | None = None, baseline: str = "") -> str:
    """`baseline` names the other run of a comparison."""
    groups: dict[tuple[str, str, str], list[Flip]] = defaultdict(list)
    for flip in sorted(flips, key=lambda flip: (flip.change, flip.against, flip.task)):
        groups[flip.task, flip.against, flip.change].append(flip)
    return _template().render(
        run=outcome,
        standing=standing,
        baseline=baseline,
        findings=worst_first(outcome.findings),
        groups=groups,
        anchors={key: f"flips-{number}" for number, key in enumerate(groups)},
        unfolded=FLIPS_SHOWN,
        started=in_utc(outcome.started_s),
        longest_s=max((stage.seconds for stage in outcome.stages), default=0) or 1,
    )


def address_alone(run_id: str) -> str:
    """As a file of its own. On a phone, MLflow's frame around it leaves it no room."""
    return f"{ui_address()}/get-artifact?path={FILE_NAME}&run_uuid={run_id}"


def _marks(task: TaskResult) -> Marks | None:
    if task.difference is None or task.interval is None:
        return None
    values = (task.interval[0], task.difference, task.interval[1])
    limit = task.limit or 2 * task.margin
    return Marks(*(round(min(max(50 + 50 * value / limit / LIMITS_SHOWN, 0), 100), 2) for value in values))


def _memory(plan: Plan) -> list[tuple[str, float, float]]:
    """Each part's name, GiB and percent of the bar, which is longer than the GPU where they overflow it."""
    parts = {
        "weights": plan.weights_gib,
        "overhead": plan.activation_gib + plan.runtime_gib + plan.graphs_gib,
        "one full request": plan.needed_kv_gib,
        "more KV cache" if plan.spare_gib >= 0 else "short by": abs(plan.spare_gib),
    }
    whole = max(plan.total_gib, sum(parts.values()))
    return [(name, gib, round(100 * gib / whole, 2)) for name, gib in parts.items()]


@functools.cache
def _template() -> jinja2.Template:
    def defused(value: object) -> object:
        return as_plain_text(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=defused, trim_blocks=True
    )
    environment.globals.update(
        marks=_marks,
        memory=_memory,
        wording=wording,
    )
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
