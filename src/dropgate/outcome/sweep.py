"""A sweep's variants, and what became of each."""

import statistics

from dropgate.findings import Verdict
from dropgate.outcome.run import Outcome
from dropgate.runtime.values import Frozen


class Variant(Frozen):
    model: str
    slot: str
    recipe: str
    key: str = ""
    """The same as long as a triage of it would be the same."""
    promotes: bool = False
    problem: str = ""

    @property
    def screen(self) -> "Variant":
        return self.model_copy(update={"key": f"{self.key}-screen"})


class Result(Frozen):
    model: str
    slot: str
    recipe: str
    verdict: Verdict
    reason: str
    run_id: str | None = None
    size_gib: float | None = None
    source_gib: float | None = None
    recovery_percent: float | None = None
    """The mean over the tasks, against the source."""
    partial: bool = False
    """That is from part of the suite."""
    top1_agreement: float | None = None
    kl: float | None = None
    """From the source: in a search on the screen's text, and otherwise on the usual prose."""
    screened_only: bool = False
    """A search measured its drift, and did not spend the suite on it."""
    over_budget: bool = False
    skipped: bool = False
    recommended: bool = False
    promoted: bool = False

    @classmethod
    def of(cls, variant: Variant, outcome: Outcome | str, *, skipped: bool = False) -> "Result":
        """`outcome` is a message when no triage could be started."""
        names = variant.model_dump(include={"model", "slot", "recipe"})
        if isinstance(outcome, str):
            return cls(**names, verdict=Verdict.ERROR, reason=outcome)
        recoveries = [task.recovery_percent for task in outcome.against_source if task.recovery_percent is not None]
        codes = {finding.code for finding in outcome.findings}
        return cls(
            **names,
            verdict=outcome.verdict,
            reason=outcome.reason,
            run_id=outcome.run_id,
            size_gib=outcome.savings.converted_gib if outcome.savings else None,
            source_gib=outcome.savings.source_gib if outcome.savings else None,
            recovery_percent=statistics.fmean(recoveries) if recoveries else None,
            partial=any(task.is_partial for task in outcome.against_source),
            top1_agreement=outcome.drift.top1_agreement if outcome.drift else None,
            kl=outcome.drift.kl if outcome.drift else None,
            screened_only="screened" in codes,
            over_budget="over-budget" in codes,
            skipped=skipped,
            promoted=outcome.promoted and not skipped,
        )

    @property
    def label(self) -> str:
        return "screened" if self.screened_only else "not tried" if self.untried else self.verdict.value

    @property
    def rank(self) -> tuple[float, float]:
        """By size; of two alike in size, the closer to the source comes first."""
        return float(f"{self.size_gib or 0:.2e}"), self.kl or 0

    @property
    def untried(self) -> bool:
        return self.over_budget and self.run_id is None

    def with_drift_of(self, other: "Result") -> "Result":
        """So that a search's results are all measured on one text."""
        return self.model_copy(update=other.model_dump(include={"kl", "top1_agreement"}))


class SweepOutcome(Frozen):
    results: tuple[Result, ...] = ()
    run_id: str | None = None
    url: str | None = None
