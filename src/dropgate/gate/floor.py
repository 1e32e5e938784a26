"""What is known early of a task's own scores: where they lie against its floor, and whether many replies are cut.

These are statements about the task's own items, all of them, so the tests are those for a finite list.
"""

from dropgate.gate.order import LEAST_ITEMS
from dropgate.gate.sequential import SequentialTest
from dropgate.gate.task import MOST_CUT_SHARE, Rule, Score, with_benefit_of_doubt

WRONG_PASSES = 0.01
"""A pass needs every test to be won, so they do not share this level."""


class FloorWatch:
    def __init__(self, rule: Rule, *, may_cut: bool, fail_alpha: float) -> None:
        """`may_cut`: the candidate reasons, so replies that are cut at its budget could yet outrank any verdict."""

        def past_floor(sign: int, alpha: float) -> SequentialTest | None:
            if rule.floor is None or not rule.has_floor:
                return None
            return SequentialTest(mean=sign * rule.floor, lowest=min(sign, 0), items=rule.items, alpha=alpha)

        def few_cut(alpha: float) -> SequentialTest | None:
            return SequentialTest(mean=-MOST_CUT_SHARE, lowest=-1, items=rule.items, alpha=alpha) if may_cut else None

        self._rule, self._seen, self._any_right = rule, 0, False
        self._below, self._above = past_floor(-rule.sign, fail_alpha), past_floor(rule.sign, WRONG_PASSES)
        self._few_cut = few_cut(min(fail_alpha, WRONG_PASSES))

    def see(self, ours: Score, theirs: Score) -> None:
        rule = self._rule
        self._seen += 1
        self._any_right = self._any_right or not rule.is_worst(ours.value)
        if self._below and self._above:
            self._below.see(-rule.sign * with_benefit_of_doubt(rule, ours, theirs).value)
            self._above.see(rule.sign * ours.value)
        if self._few_cut:
            self._few_cut.see(-ours.cut_thinking)

    @property
    def few_are_cut(self) -> bool:
        return self._few_cut is None or self._few_cut.won

    @property
    def is_missed(self) -> bool:
        return self._below is not None and self._below.won and self.few_are_cut

    @property
    def is_met(self) -> bool:
        is_working = self._seen >= LEAST_ITEMS and self._any_right and self.few_are_cut
        return is_working and (self._above is None or self._above.won)

    @property
    def progress_to_fail(self) -> float:
        return self._below.progress if self._below else 0
