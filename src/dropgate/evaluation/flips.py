"""The items on which a candidate and its baseline differ, with both answers, as an MLflow table."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dropgate.config.messages import text_of
from dropgate.evaluation.requests import Request
from dropgate.gate.task import UNASKED, Score

if TYPE_CHECKING:
    from dropgate.evaluation.runner.loop import Tally

FILE_NAME = "flips.json"
MOST_FLIPS = 2000
TAIL = 100_000
"""Characters of one text. Only a needle's haystack, or a reply that loops, is longer."""
Answers = Mapping[str, Sequence[str]]
"""By task, each item's answer; empty for one that is scored by likelihood."""


class Flip(NamedTuple):
    task: str
    item: str
    change: str
    against: str
    prompt: str
    target: str
    theirs: str
    ours: str


def answers_of(tally: "Tally") -> Answers:
    return {name: [_answer(tally, name, n) for n in range(len(t.items))] for name, t in tally.workload.tasks.items()}


def find_flips(tally: "Tally", against: str, scores: Mapping[str, Sequence[Score]], answers: Answers) -> Iterator[Flip]:
    """Likelihood moves on every item, so tasks with a relative margin have none."""
    for name, index in sorted(tally.gate.counted):
        task = tally.workload.tasks[name]
        if name in scores and scores[name][index] is not UNASKED and not task.rule.relative:
            ours, theirs, item = tally.scores[name, index].value, scores[name][index].value, task.items[index]
            if ours != theirs:
                change = "won" if task.rule.sign * (ours - theirs) > 0 else "lost"
                texts = answers[name][index] or f"score {theirs:g}", _answer(tally, name, index) or f"score {ours:g}"
                yield Flip(name, item.id, change, against, question_of(item.requests[0]), shown(item.target), *texts)


def question_of(request: Request) -> str:
    """A chat's last turn, without the examples or the conversation before it."""
    return shown(text_of(request.messages[-1]) if request.messages else request.prompt)


def shown(text: str) -> str:
    return text if len(text) <= TAIL else f"[The first {len(text) - TAIL:,} characters are left out.]\n{text[-TAIL:]}"


def in_turn(flips: Iterable[Flip]) -> list[Flip]:
    """The losses first, and from each task in turn, so that a limit leaves no task out."""
    turns: dict[tuple[str, ...], Iterator[int]] = defaultdict(count)
    return sorted(flips, key=lambda flip: (flip.change, next(turns[flip.task, flip.against, flip.change])))


def write_flips(path: Path, flips: Sequence[Flip]) -> None:
    """In the form of MLflow's `log_table`, the losses first. Its columns are its format."""
    rows = in_turn(flips)[:MOST_FLIPS]
    path.write_text(json.dumps({"columns": Flip._fields, "data": rows}), encoding="utf-8")


def read_flips(path: Path | None) -> list[Flip]:
    return [Flip(*row) for row in json.loads(path.read_bytes())["data"]] if path and path.exists() else []


def _answer(tally: "Tally", name: str, index: int) -> str:
    return shown(tally.text_of(name, index))
