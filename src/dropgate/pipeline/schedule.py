"""Which model is asked next, and how far, once the candidate has booted. Pure: `stages/turns.py` carries it out.

The candidate goes first, since most fail by themselves. Its source and then the incumbent follow, if they lack answers
that the gate needs. If that settles nothing they take turns again, each going some way beyond the other.

None of this can change a verdict: the gate counts items in one order however they were gathered.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dropgate.findings import Verdict

Stage = Literal["boot", "drift", "probe", "evaluate", "record", "reference", "baseline", "resume"]
"""`reference` asks a conversion's source, and `baseline` the incumbent."""
HowFar = Literal["decided", "trusted", "no items"]
"""For a baseline: until the gate has its verdict, or it is well ahead of the candidate; until it has shown that the
engine and the suite work; or only for its trace."""
FIRST_ITEMS = 200
"""For each task: what a candidate answers before a baseline is asked. A drop of 10 points shows in fewer."""
BOOTS_WORTH = 3
"""A second boot of the candidate is risked only to put off items that take as long as so many boots."""


class Turn(NamedTuple):
    stage: Stage
    how_far: HowFar = "decided"


@dataclass(frozen=True)
class State:
    done: tuple[Stage, ...] = ("boot",)
    converted: bool = False
    source_pending: bool = False
    incumbent_pending: bool = False
    answered: bool = False
    """The candidate may well have no more items to answer."""
    traced: bool = False
    """The candidate's trace is there to be compared with its source's."""
    ended: Verdict | None = None
    """By a finding."""


def next_turn(state: State) -> Turn | None:
    if state.ended:
        return _after_a_fail(state) if state.ended is Verdict.FAIL else None
    match state.done:
        case (*_, "reference" | "baseline"):
            return Turn("resume")
        case ("boot",) | (*_, "reference", "resume") if state.converted:
            return Turn("drift")  # Before the probes, so that it is known of a conversion that they turn down.
        case done if "probe" not in done:
            return Turn("probe")
        case (*_, "drift" | "probe" | "resume"):
            return Turn("evaluate")
    waits = state.source_pending or state.incumbent_pending
    if "record" not in state.done and (state.answered or not waits):  # While it is up, so that it is not booted again.
        return Turn("record")
    return Turn("reference" if state.source_pending else "baseline") if waits else None


def _after_a_fail(state: State) -> Turn | None:
    """A failed conversion still has its drift measured, and blame needs a known good model to have worked here."""
    if state.source_pending and state.traced:
        return Turn("reference", "no items")
    if state.done[-1] == "reference":
        return Turn("drift")
    return Turn("baseline", "trusted") if state.incumbent_pending else None


def has_answered_first_items(counted: int, tasks: int) -> bool:
    return counted >= FIRST_ITEMS * tasks


def is_worth_a_second_boot(*, answered: int, left: int, seconds: float, boot_s: float) -> bool:
    """Only if both what the candidate has just done and what it has left take longer than a few boots."""
    return seconds * min(left / max(answered, 1), 1) > BOOTS_WORTH * boot_s


def is_far_enough_ahead(*, ahead: int, compared: int, wanted: float, left: int, items_a_boot: float) -> bool:
    """Of a model that has gone beyond the other side's answers, where about `wanted` more pairs would give a verdict.

    A lead of c items costs wanted / c boots, and wastes c / 2 items at the end. The sum is least at the root below."""
    wanted = min(max(wanted, compared / 2, FIRST_ITEMS), ahead + left)
    return ahead >= math.sqrt(2 * items_a_boot * wanted) and left > items_a_boot
