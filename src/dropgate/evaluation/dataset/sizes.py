"""How many items a suite's tasks have, as far as that is known with no download."""

from collections.abc import Mapping

from dropgate.evaluation.dataset.own_task import items_of
from dropgate.evaluation.scorers.metrics import LIKELIHOOD
from dropgate.evaluation.suite import SuiteTask
from dropgate.gate.task import DEFAULT_MARGIN_PERCENT, Rule, sized_margin_points

SHIPPED = {
    **{"gsm8k": 1319, "ifeval": 541, "mmlu_pro": 12032, "aime24": 30, "aime25": 30, "code_humaneval": 164},
    **{"smoke_retrieval": 48, "smoke_instructions": 48, "smoke_arithmetic": 48},
    **{"long_retrieval": 80, "tool_calling": 200, "tool_chains": 200, "image_reading": 120},
}


def outline(spec: SuiteTask, seen: Mapping[str, int]) -> Rule | None:
    """Enough of its rule to say what it can prove. `seen` has the sizes of the tasks that earlier runs loaded."""
    if spec.margin_percent or spec.metric == LIKELIHOOD:
        margin = spec.margin_percent or DEFAULT_MARGIN_PERCENT
        return Rule(name=spec.name, items=1, margin=margin, relative=True, blocking=spec.blocking)
    if spec.file:
        whole: int | None = len(items_of(spec, spec.file).items)
    else:
        whole = (SHIPPED.get(spec.name) if "dataset_kwargs" not in spec.config else None) or seen.get(spec.name)
    if not (items := min(filter(None, (whole, spec.items)), default=0)):
        return None
    margin, given = spec.margin_points or sized_margin_points(items), spec.margin_points is not None
    return Rule(name=spec.name, items=items, margin=margin, margin_given=given, blocking=spec.blocking)
