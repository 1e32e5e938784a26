"""An item, and the score of its replies: lm-eval's, a match's or a judge's."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dropgate.errors import InfrastructureError, InputError
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.scorers.judge import Judge
from dropgate.evaluation.scorers.matches import Question, answer_part, mark, unread_shares
from dropgate.evaluation.scorers.metrics import is_unparsed, value_and_weight
from dropgate.evaluation.size import Size
from dropgate.gate.task import Rule, Score
from dropgate.runtime.values import fingerprint

Trial = Sequence[Sequence[Request]]


@dataclass(frozen=True)
class Item:
    id: str
    harness_task: Any
    instances: tuple[Any, ...]
    trials: tuple[tuple[tuple[Request, ...], ...], ...]
    """For each of the suite's repeats, for each lm-eval instance, its requests (several if the task votes)."""
    question: Question | None = None
    """Where dropgate marks the replies."""
    slices: Mapping[str, str] = field(default_factory=dict)
    beyond_document: tuple[object, ...] = ()
    """What a team's item has that lm-eval's document does not."""
    origin: str = ""
    """The file and line of a team's item."""

    def __str__(self) -> str:
        return f"Item {self.id} ({self.origin})" if self.origin else f"Item {self.id}"

    @property
    def if_too_long(self) -> str:
        own = "shorten or remove that item, or lower its max_tokens"
        return "Prompts are never cut: raise the slot's needs.context, or " + (
            f"{own}." if self.origin else "lower num_fewshot or max_gen_toks in the task's config."
        )

    @property
    def requests(self) -> list[Request]:
        return [request for trial in self.trials for requests in trial for request in requests]

    @property
    def document_hash(self) -> str:
        return fingerprint(self.instances[0].doc, *self.beyond_document)[:16]

    @property
    def target(self) -> str:
        if self.question:
            return " | ".join(self.question.answers)
        return str(self.harness_task.doc_to_target(self.instances[0].doc))


class Mark(NamedTuple):
    value: float
    weight: float = 1.0
    unparsed: bool = False
    reasons: tuple[str, ...] = ()
    """A judge's."""


@dataclass(frozen=True)
class Task:
    rule: Rule
    items: tuple[Item, ...]
    size: Size = field(default_factory=Size)
    match: str = ""
    judge: Judge | None = None
    rivals: Sequence[str | None] = ()
    """Head to head, the baseline's reply to each item. Where it has none, the item is a tie."""
    read_as: str = ""
    """How a team's file was read."""

    @property
    def needs(self) -> set[str]:
        return {need for item in self.items for need in item.requests[0].needs}

    def score(self, index: int, replies: Mapping[str, Reply]) -> Score:
        item, rule, marks = self.items[index], self.rule, self.marks(index, replies)
        value = sum(each.value for each in marks) / len(marks)
        if not rule.relative and not 0 <= value <= 1:
            raise InputError(
                f"{rule.name}: {rule.metric} is {value:g} on {item.id}, and points need a score between 0 and 1.",
                "Give the task a margin_percent.",
            )
        written = [replies[request.key] for request in item.requests if request.kind == "generate_until"]
        unread = [
            replies[trial[0][0].key].text for trial, each in zip(item.trials, marks, strict=True) if each.unparsed
        ]
        unparsed, in_doubt = unread_shares(unread, len(marks))
        return Score(
            value=value,
            weight=marks[0].weight,
            cut_thinking=sum(reply.cut == "thinking" for reply in written) / max(len(written), 1),
            cut=sum(bool(reply.cut) for reply in written),
            empty=sum(not reply.text.strip() for reply in written),
            unparsed=unparsed,
            in_doubt=in_doubt,
        )

    def marks(self, index: int, replies: Mapping[str, Reply]) -> list[Mark]:
        return [self._mark(index, trial, replies) for trial in self.items[index].trials]

    def _mark(self, index: int, trial: Trial, replies: Mapping[str, Reply]) -> Mark:
        item, rule, reply = self.items[index], self.rule, replies[trial[0][0].key]
        text = reply.text
        if item.question is None:
            filtered = filtered_replies(item, trial, rule.filter, replies)
            metrics = item.harness_task.process_results(item.instances[0].doc, filtered)
            if not (pair := value_and_weight(rule.metric, metrics.get(rule.metric))) or not math.isfinite(pair[0]):
                raise InfrastructureError(f"lm-eval gave no usable {rule.metric} for {item.id}.")
            return Mark(*pair, unparsed=is_unparsed(filtered))
        if self.judge is None:
            right = mark(self.match, item.question, text, imitates_call=reply.imitates_call)
            return Mark(float(bool(right)), unparsed=right is None)
        if rule.head_to_head:
            rival = self.rivals[index] if self.rivals else None
            judged = self.judge.compare(item.question, answer_part(text), answer_part(text if rival is None else rival))
        else:
            judged = self.judge.mark(item.question, answer_part(text))
        return Mark(judged.value, reasons=judged.reasons)


def filtered_replies(item: Item, trial: Trial, filter_name: str, replies: Mapping[str, Reply]) -> list[Any]:
    instances = []
    for original, requests in zip(item.instances, trial, strict=True):
        instance = copy.copy(original)
        instance.resps = [_response(request, replies[request.key]) for request in requests]
        instance.filtered_resps = {}
        instances.append(instance)
    next(ensemble for ensemble in item.harness_task._filters if ensemble.name == filter_name).apply(instances)
    return [instance.filtered_resps[filter_name] for instance in instances]


def _response(request: Request, reply: Reply) -> object:
    if request.kind == "generate_until":
        return reply.text
    return (reply.logprob, reply.greedy) if request.kind == "loglikelihood" else reply.logprob
