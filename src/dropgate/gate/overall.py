"""The result over a whole suite, where every item of a blocking task counts the same."""

from dropgate.findings import Verdict
from dropgate.gate.pooled import SURE
from dropgate.gate.task import Cause
from dropgate.runtime.values import Frozen


class Overall(Frozen):
    verdict: Verdict
    cause: Cause = ""
    tolerance: float
    """The drop that a pass rules out, in points."""
    difference: float
    """Above zero when the candidate is better."""
    interval: tuple[float, float]
    tasks: int
    items: int
    items_used: int
    flips: float
    """The variance of an item's difference. For equal models it is the share of items that they mark differently."""
    p_drop: float = 1
    is_one_task: bool = False
    """Whose own result says all of this."""

    @property
    def is_partial(self) -> bool:
        return self.items_used < self.items

    @property
    def is_certain(self) -> bool:
        """It passes, but is worse by however little."""
        return self.verdict is Verdict.PASS and self.p_drop < SURE and self.interval[1] < 0
