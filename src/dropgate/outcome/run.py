"""All that is known about one run: what `--json` prints, and what MLflow keeps as `outcome.json`."""

import json
import shlex
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator

from dropgate.credentials import redact
from dropgate.engine.candidate import NEUTRAL_SAMPLING
from dropgate.errors import DropgateError, InputError
from dropgate.findings import Finding, Part, Severity, Verdict, given_fields, worst_first
from dropgate.gate.wording import guarantee, show_items_of
from dropgate.outcome import parts
from dropgate.outcome.parts import Conclusion

FORMAT = 1
FILE_NAME = "outcome.json"
NEED_APPROVAL = ("certain-loss", "no-floors", "serves-less")


class Outcome(
    parts.Parameters,
    parts.CacheKeys,
    parts.Incumbent,
    parts.Boot,
    parts.Plans,
    parts.Identity,
    parts.Delivery,
    parts.Promotion,
    parts.Endurance,
    parts.Drifts,
    parts.Scores,
    parts.Course,
    Conclusion,
):
    """The fields here are known when a run begins, and never change. The stages give the rest, as parts."""

    model_config = ConfigDict(extra="ignore")

    format: Literal[1] = 1
    kind: Literal["triage", "rehearsal", "evaluation"] = "triage"
    model: str
    slot: str
    suite: str
    engine: str
    host: str
    gpu: str
    driver: str = ""
    command: str = ""
    barred: str = ""
    """Why it can never be promoted."""
    terms: str = ""
    """Identifies the slot's settings and suite when it was judged."""
    site_engine: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    flow_run_url: str | None = None
    started_s: float

    @field_validator("command", "flow_run_url")
    @classmethod
    def _safe_to_store(cls, text: str | None) -> str | None:
        return text and redact(text)

    @classmethod
    def from_json(cls, text: str) -> Self:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise InputError(f"The run has format {data['format']}; this dropgate reads {FORMAT}.", "Upgrade dropgate.")
        return cls.model_validate(data)

    @property
    def whole(self) -> bool:
        return bool(self.tasks) and not any(task.is_partial for task in self.tasks)

    @property
    def evaluated(self) -> bool:
        """As far as a promotion needs."""
        return self.whole or self.passed_early

    @property
    def reservations(self) -> list[Finding]:
        """With any of these, a pass goes live only on a person's word."""
        return [finding for finding in self.findings if finding.code in NEED_APPROVAL and not finding.waived]

    @property
    def settings_lines(self) -> list[str]:
        """For people."""

        def listed(sampling: dict[str, int | float]) -> str:
            shown = {n: v for n, v in sampling.items() if n == "temperature" or v != NEUTRAL_SAMPLING.get(n)}
            penalties = [] if any("penalty" in name for name in shown) or not self.candidate else ["no penalties"]
            return ", ".join([*(f"{name} {value:.10g}" for name, value in shown.items()), *penalties])

        lines = [f"Sampling: judged with {listed(self.sampling)}."] if self.sampling else []
        if self.served_sampling:
            lines[0] += f" A request that sets nothing is served with {listed(self.served_sampling)}."
        if self.differences:
            lines.append(f"Differs from version {self.incumbent_version} in {'; '.join(map(str, self.differences))}.")
        return lines

    @property
    def title(self) -> str:
        """What was tried, short enough for a table of runs."""
        name = PurePosixPath(self.model).name + (f"@{self.commit[:7]}" if self.commit else "")
        if self.candidate and self.candidate.conversion:
            name += f" {self.candidate.conversion.recipe}"
        if self.kind == "evaluation":
            return f"{name} at {self.engine}"
        return f"{name} rehearsed on {self.engine}" if self.kind == "rehearsal" else name

    @property
    def pinned_command(self) -> str:
        """For the commit that was judged, wherever its branch has moved since."""
        words = shlex.split(self.command)
        if self.commit and self.kind == "triage":
            words[2:3] = [f"{self.model}@{self.commit}"]
        return shlex.join(words)

    def again(self) -> dict[str, Any]:
        """The flow's parameters for the same commit, on the replies gathered so far."""
        pinned = {"model": f"{self.model}@{self.commit}"} if self.commit else {}
        return self.parameters | ({"fresh": False} | pinned if self.kind == "triage" else {})

    def having(self, *learnt: Part) -> Self:
        return self.model_copy(update=given_fields(*learnt))

    def concluded(self, verdict: Verdict) -> Self:
        """With the verdict, its reason in a sentence, and the next step."""
        deciding = [f for f in worst_first(self.findings) if f.severity in (Severity.BLOCK, Severity.HOLD)]
        if deciding:
            return self.having(Conclusion(verdict=verdict, reason=deciding[0].message, next_step=deciding[0].fix))
        return self.having(Conclusion(verdict=verdict, reason=self._what_was_shown(), next_step=""))

    def _what_was_shown(self) -> str:
        incumbent = f"version {self.incumbent_version}" if self.incumbent_version else "the baseline"
        claims = (
            guarantee(self.tasks, self.overall, incumbent),
            guarantee(self.against_source, self.overall_against_source, "its source"),
        )
        said = [f"With 95% confidence, {claim}." for claim in claims if claim]
        if any(task.floor is not None for task in self.tasks if task.blocking):
            said.append(f"Every blocking task of {self.suite} is at or above its floor.")
        said = said or [f"Every blocking task of {self.suite} is answered, and none has a floor."]
        said += [f"It needed {show_items_of(self.tasks)}."] * self.passed_early
        said += ["Its drift is within the threshold."] * bool(self.drift_parts)
        return " ".join(said + [f"NVFP4 ran {self.kernel_path}."] * bool(self.kernel_path))


class UnjudgedError(DropgateError):
    """A flow ended with the verdict `error`. It is raised so that Prefect shows the run as failed."""

    def __init__(self, message: str, outcome: Outcome) -> None:
        super().__init__(message)
        self.outcome = outcome
