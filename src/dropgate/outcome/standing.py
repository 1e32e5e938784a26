"""Where a run or a version stands now, with who, when and why. Pure; `states.py` keeps MLflow true to it."""

import shlex
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal

from dropgate.findings import Verdict
from dropgate.outcome.run import Outcome
from dropgate.runtime.values import Frozen


class State(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    IN_PRODUCTION = "in production"
    REPLACED = "replaced"
    ROLLED_BACK = "rolled back"
    REJECTED = "rejected"
    ENDED = "ended"


class Decision(Frozen):
    """A person's word that a run is not to be promoted."""

    format: Literal[1] = 1
    kind: Literal["cancelled", "rejected"]
    by: str
    at_s: float
    why: str = ""

    def __str__(self) -> str:
        return f"It was {self.kind} by {self.by}, {in_utc(self.at_s)}" + (f": {self.why}" if self.why else ".")


class Standing(Frozen):
    format: Literal[1] = 1
    state: State
    what: str = ""
    """The state's particulars, such as the version."""
    by: str = ""
    at_s: float | None = None
    why: str = ""
    command: str = ""
    """That takes the decision which it waits for."""

    @property
    def details(self) -> str:
        parts = (self.what, self.by and f"by {self.by}", self.at_s and in_utc(self.at_s))
        return ". ".join(filter(None, (", ".join(map(str, filter(None, parts))), self.why.rstrip("."))))

    @property
    def outdates_next_step(self) -> bool:
        """What the run said should happen next has happened, or never will."""
        return self.state is not State.ENDED or bool(self.why)


RUNNING, ENDED = Standing(state=State.RUNNING), Standing(state=State.ENDED)


def in_utc(moment_s: float) -> str:
    return f"{datetime.fromtimestamp(moment_s, UTC):%Y-%m-%d %H:%M} UTC"


def at_its_end(outcome: Outcome) -> Standing:
    """By the run's own record alone. A sweep's variant is one of many, and waits for nobody."""
    if outcome.promoted:
        return Standing(state=State.IN_PRODUCTION, what=f"as version {outcome.version} of {outcome.slot}")
    promotable = outcome.verdict is Verdict.PASS and outcome.candidate and not outcome.barred
    changes = outcome.version is None and not (outcome.candidate and outcome.candidate.id == outcome.incumbent_id)
    if not (promotable and changes) or outcome.overtaken or "variant" in outcome.tags:
        return ENDED
    ended_s = outcome.started_s + sum(stage.seconds for stage in outcome.stages if stage.name != "verdict")
    command = shlex.join(["dropgate", "promote", str(outcome.run_id)])
    return Standing(state=State.WAITING, what="for a decision", at_s=round(ended_s), command=command)


def rejected(decision: Decision) -> Standing:
    why = decision.why or ("It was cancelled as it ended" if decision.kind == "cancelled" else "")
    return Standing(state=State.REJECTED, by=decision.by, at_s=decision.at_s, why=why)
