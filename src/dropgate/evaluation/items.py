"""`items.jsonl`: each item's score and replies, as a run stores them. The first line gives the format."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from dropgate.errors import InputError
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.scorers.matches import Demand, Question, mark, unread_shares
from dropgate.gate.task import Score
from dropgate.runtime.values import Frozen

FORMAT = 1
FILE_NAME = "items.jsonl"
PROMPT_TAIL = 1500


class ItemResult(Frozen):
    task: str
    item: str
    document: str
    """A hash of the document, so that two runs can be shown to have answered the same thing."""
    score: Score
    baseline: float | None = None
    prompt: str
    """Its end, where the question is."""
    asked: str = ""
    """The question, where `prompt` holds more than that or less."""
    target: str
    replies: dict[str, Reply]
    slices: dict[str, str] = Field(default_factory=dict)
    answers: tuple[str, ...] = ()
    """Where `target` stands for several."""
    json_schema: str = ""
    demand: Demand = ""
    decimal_comma: bool = False
    verdicts: tuple[str, ...] = ()
    """A judge's, with its reasons."""

    @property
    def question(self) -> Question:
        answers = self.answers or (self.target,) * bool(self.target)
        return Question(self.prompt, answers, self.json_schema, self.demand, self.decimal_comma)

    def graded_again(self, match: str, question: Question) -> Score:
        texts = [reply.text for reply in self.replies.values()]
        marks = [mark(match, question, each.text, imitates_call=each.imitates_call) for each in self.replies.values()]
        unparsed, in_doubt = unread_shares(
            [text for text, right in zip(texts, marks, strict=True) if right is None], len(texts)
        )
        return self.score._replace(value=sum(map(bool, marks)) / len(marks), unparsed=unparsed, in_doubt=in_doubt)


def write_items(path: Path, items: Iterable[ItemResult]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps({"format": FORMAT}) + "\n")
        for item in items:
            row: dict[str, Any] = item.model_dump(exclude_defaults=True) | {"score": item.score._asdict()}
            file.write(json.dumps(row) + "\n")


def read_items(path: Path) -> Iterator[ItemResult]:
    with path.open(encoding="utf-8") as file:
        if (found := json.loads(file.readline())["format"]) > FORMAT:
            raise InputError(f"The run's items have format {found}; this dropgate reads {FORMAT}.", "Upgrade dropgate.")
        for line in file:
            yield ItemResult.model_validate(json.loads(line))
