"""A suite made ready to run: every item with its requests, and lm-eval's own scoring of the replies."""

import copy
import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from dropgate.config.files import suggest
from dropgate.errors import InfrastructureError, InputError
from dropgate.evaluation.harness import harness_errors, load_tasks, refusal_of_unsafe
from dropgate.evaluation.metrics import LIKELIHOOD, LOWER_IS_BETTER, value_and_weight
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.size import Size, measure
from dropgate.evaluation.suite import Suite, SuiteTask
from dropgate.gate.task import DEFAULT_MARGIN_PERCENT, Rule, Score, sized_margin_points
from dropgate.values import fingerprint


@dataclass(frozen=True)
class Item:
    id: str
    harness_task: Any
    instances: tuple[Any, ...]
    trials: tuple[tuple[tuple[Request, ...], ...], ...]
    """For each of the suite's repeats, for each lm-eval instance, its requests (several if the task votes)."""

    @property
    def requests(self) -> list[Request]:
        return [request for trial in self.trials for requests in trial for request in requests]

    @property
    def document_hash(self) -> str:
        return fingerprint(self.instances[0].doc)[:16]

    @property
    def target(self) -> str:
        return str(self.harness_task.doc_to_target(self.instances[0].doc))


@dataclass(frozen=True)
class Task:
    rule: Rule
    items: tuple[Item, ...]
    size: Size = field(default_factory=Size)

    def score(self, index: int, replies: Mapping[str, Reply]) -> Score:
        item, rule = self.items[index], self.rule
        pairs = [
            value_and_weight(rule.metric, _metrics(item, trial, rule.filter, replies).get(rule.metric))
            for trial in item.trials
        ]
        values = [pair for pair in pairs if pair and math.isfinite(pair[0])]
        if len(values) < len(pairs):
            raise InfrastructureError(f"lm-eval gave no usable {rule.metric} for {item.id}.")
        value = sum(value for value, _ in values) / len(values)
        if not rule.relative and not 0 <= value <= 1:
            raise InputError(
                f"{rule.name}: {rule.metric} is {value:g} on {item.id}, and points need a score between 0 and 1.",
                "Give the task a margin_percent.",
            )
        written = [replies[request.key] for request in item.requests if request.kind == "generate_until"]
        return Score(
            value=value,
            weight=values[0][1],
            cut_thinking=sum(reply.cut == "thinking" for reply in written) / max(len(written), 1),
            cut=sum(bool(reply.cut) for reply in written),
            empty=sum(not reply.text.strip() for reply in written),
        )


@dataclass(frozen=True)
class Workload:
    tasks: Mapping[str, Task]
    seed: int
    chat: bool = True
    context_tokens: int = 0

    @property
    def rules(self) -> list[Rule]:
        return [task.rule for task in self.tasks.values()]

    @property
    def size(self) -> Size:
        sizes = [task.size for task in self.tasks.values()]
        return Size(
            requests=sum(size.requests for size in sizes),
            prompt_tokens=sum(size.prompt_tokens for size in sizes),
            reply_tokens=sum(size.reply_tokens for size in sizes),
            longest_tokens=max((size.longest_tokens for size in sizes), default=0),
            longest_scored_tokens=max((size.longest_scored_tokens for size in sizes), default=0),
        )

    def measured(self, count: Callable[[str], int], template_tokens: int) -> "Workload":
        def sized(task: Task) -> Task:
            return replace(
                task, size=measure([r for item in task.items for r in item.requests], count, template_tokens)
            )

        return replace(self, tasks={name: sized(task) for name, task in self.tasks.items()})

    def within(self, context_tokens: int) -> "Workload":
        """The tasks whose every item fits that context."""
        return replace(self, tasks={n: t for n, t in self.tasks.items() if t.size.longest_tokens <= context_tokens})

    def without_tools(self) -> "Workload":
        def sends_tools(task: Task) -> bool:
            return any(request.options.get("tools") for item in task.items for request in item.requests)

        return replace(self, tasks={name: task for name, task in self.tasks.items() if not sends_tools(task)})


def build_workload(
    suite: Suite, *, chat: bool, context_tokens: int, tools: bool = False, generated_code: bool = False
) -> Workload:
    metadata = {"context_tokens": context_tokens, "generated_code": generated_code}
    wanted = [spec for spec in suite.tasks if tools or spec.when == "always"]
    tasks = {spec.name: _build_task(suite, spec, chat, metadata) for spec in wanted}
    return Workload(tasks, suite.seed, chat, context_tokens)


def _build_task(suite: Suite, spec: SuiteTask, chat: bool, metadata: Mapping[str, Any]) -> Task:
    harness_tasks = load_tasks(spec, suite.include, metadata, chat=chat)
    with harness_errors(spec.name):
        items = [item for task in harness_tasks for item in _items(task, spec.repeats, chat)]
        if spec.items and spec.items < len(items):
            chosen = random.Random(f"{suite.seed}/{spec.name}/items").sample(range(len(items)), spec.items)
            items = [items[index] for index in sorted(chosen)]
        samples = list({id(item.harness_task): item for item in items}.values())
        filter_name = _choose_filter(spec, samples)
        # Scoring a blank reply shows what the task's metrics look like before any card is taken.
        blank: dict[str, Reply] = defaultdict(lambda: Reply(logprob=-1.0))
        trial_run = [_metrics(item, item.trials[0], filter_name, blank) for item in samples]
    usable = [name for name in trial_run[0] if all(value_and_weight(name, each.get(name)) for each in trial_run)]
    metric = _choose(spec, "metric", spec.metric, usable)
    relative = spec.margin_percent is not None or metric == LIKELIHOOD
    if relative and spec.margin_points:
        raise InputError(f"{spec.name}: {metric} is compared relatively.", "Give margin_percent, not margin_points.")
    if not relative and spec.floor is not None and not 0 <= spec.floor <= 1:
        raise InputError(f"{spec.name}: the floor {spec.floor:g} is not between 0 and 1.", f"Write {spec.floor:g}%.")
    declared = harness_tasks[0].higher_is_better().get(metric)
    default_margin = DEFAULT_MARGIN_PERCENT if relative else sized_margin_points(len(items))
    rule = Rule(
        name=spec.name,
        metric=metric,
        filter=filter_name,
        items=len(items),
        margin=spec.margin_points or spec.margin_percent or default_margin,
        relative=relative,
        weighted=isinstance(trial_run[0][metric], list | tuple),
        floor=spec.floor,
        higher_is_better=metric not in LOWER_IS_BETTER if declared is None else declared,
        blocking=spec.blocking,
    )
    return Task(rule, tuple(items))


def _items(task: Any, repeats: int, chat: bool) -> list[Item]:
    if getattr(task, "UNSAFE_CODE", False):
        raise refusal_of_unsafe(task.task_name)
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"{task.task_name} needs images or audio, and dropgate sends only text.")
    # Generation goes through the chat endpoint, as in production. Likelihood is of plain text.
    as_chat = chat and task.OUTPUT_TYPE == "generate_until"
    task.build_all_requests(
        apply_chat_template=as_chat,
        fewshot_as_multiturn=as_chat,
        chat_template=(lambda messages, **_: json.dumps(messages)) if as_chat else None,
    )
    by_document = defaultdict(list)
    for instance in task.instances:
        by_document[instance.doc_id].append(instance)
    items = []
    for document, instances in by_document.items():
        firsts = [_request(instance, as_chat) for instance in instances]
        votes = instances[0].repeats or 1
        trials = tuple(
            tuple(tuple(replace(first, repeat=trial * votes + vote) for vote in range(votes)) for first in firsts)
            for trial in range(repeats)
        )
        items.append(Item(f"{task.task_name}/{document}", task, tuple(instances), trials))
    return items


def _request(instance: Any, as_chat: bool) -> Request:
    text, *rest = instance.args
    if instance.request_type != "generate_until":
        return Request(instance.request_type, text, continuation=rest[0] if rest else "")
    options = dict(normalize_gen_kwargs(rest[0]))
    if as_chat:
        return Request("generate_until", messages=tuple(json.loads(text)), options=options)
    return Request("generate_until", text, options=options)


def _metrics(item: Item, trial: Sequence[Sequence[Request]], filter_name: str, replies: Mapping[str, Reply]) -> Any:
    instances = []
    for original, requests in zip(item.instances, trial, strict=True):
        instance = copy.copy(original)
        instance.resps = [_response(request, replies[request.key]) for request in requests]
        instance.filtered_resps = {}
        instances.append(instance)
    next(ensemble for ensemble in item.harness_task._filters if ensemble.name == filter_name).apply(instances)
    filtered = [instance.filtered_resps[filter_name] for instance in instances]
    return item.harness_task.process_results(instances[0].doc, filtered)


def _response(request: Request, reply: Reply) -> object:
    if request.kind == "generate_until":
        return reply.text
    return (reply.logprob, reply.greedy) if request.kind == "loglikelihood" else reply.logprob


def _choose_filter(spec: SuiteTask, samples: Sequence[Item]) -> str:
    each = [[ensemble.name for ensemble in item.harness_task._filters] for item in samples]
    shared = [name for name in each[0] if all(name in names for names in each)]
    return _choose(spec, "filter", spec.filter, shared)


def _choose(spec: SuiteTask, what: str, asked: str | None, usable: list[str]) -> str:
    if not usable:
        raise InputError(f"{spec.name} has no {what} that gives each of its items a score, so they cannot be paired.")
    if asked is not None and asked not in usable:
        raise InputError(f"{spec.name} has no {what} {asked!r} that scores each item.", suggest(asked, usable))
    return asked or usable[0]
