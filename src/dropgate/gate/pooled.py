"""Small losses that add up over a suite's tasks."""

import math
from collections.abc import Sequence

import numpy as np

from dropgate.gate.paired import ALPHA, Differences, p_value_of_drop
from dropgate.gate.task import EPSILON, Rule
from dropgate.runtime.values import Frozen

SURE = 0.01


class Pooled(Frozen):
    """Each task's drop counts in its own margins, so that a large task does not drown the others."""

    tasks: int
    drop_margins: float
    """The mean over the tasks."""
    p_drop: float | None = None
    """Only of a drop."""

    @property
    def is_a_loss(self) -> bool:
        """A margin allows for chance, and the chance in a mean shrinks with the root of the number of tasks. Where few
        items flip there is less chance than that, and a smaller loss counts if it is sure."""
        level = ALPHA if self.drop_margins > 1 / math.sqrt(self.tasks) + EPSILON else SURE
        matters = self.drop_margins > allowed_margins(self.tasks) + EPSILON
        return matters and self.p_drop is not None and self.p_drop < level

    @property
    def is_certain(self) -> bool:
        return self.p_drop is not None and self.p_drop < SURE


def allowed_margins(tasks: int) -> float:
    """A mean drop up to this never matters. One task within its margin cannot pass it."""
    return max(0.5 / math.sqrt(tasks), 1 / tasks) if tasks else 1


def pool(tasks: Sequence[tuple[Rule, Differences]]) -> Pooled | None:
    if len(tasks) < 2:
        return None
    shares = np.concatenate([paired * 100 / (rule.margin * len(paired) * len(tasks)) for rule, paired in tasks])
    drop = 0.0 - float(shares.sum())
    p_drop = p_value_of_drop(shares * len(shares)) if drop > EPSILON else None
    return Pooled(tasks=len(tasks), drop_margins=drop, p_drop=p_drop)
