"""A suite made ready to run: every item with its requests, and the rule that its task is judged by."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dropgate.config.files import suggest
from dropgate.config.items.reader import OwnItem
from dropgate.config.messages import as_transcript, has_image
from dropgate.errors import InputError
from dropgate.evaluation.dataset.harness import harness_errors, load_tasks, refusal_of_unsafe
from dropgate.evaluation.dataset.own_task import demand_of, items_of, question_of
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.scorers.judge import Judge
from dropgate.evaluation.scorers.matches import EXTRACTING, VERSION, Question, answer_in_target, flaw_in
from dropgate.evaluation.scorers.metrics import LIKELIHOOD, LOWER_IS_BETTER, is_unparsed, value_and_weight
from dropgate.evaluation.scorers.scoring import Item, Task, filtered_replies
from dropgate.evaluation.size import Size, measure
from dropgate.evaluation.suite import Suite, SuiteTask
from dropgate.findings import Finding, note
from dropgate.gate.task import DEFAULT_MARGIN_PERCENT, Rule, sized_margin_points

CONVERSATION = "dropgate_messages"
"""A document of an lm-eval task may hold a whole conversation under this name, as JSON. It is sent for the prompt."""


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
    def needs(self) -> set[str]:
        return {need for task in self.tasks.values() for need in task.needs}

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

    @property
    def notes(self) -> list[Finding]:
        return [note("items-read", task.read_as) for task in self.tasks.values() if task.read_as]

    def measured(self, count: Callable[[str], int], template_tokens: int) -> "Workload":
        def sized(task: Task) -> Task:
            return replace(
                task, size=measure([r for item in task.items for r in item.requests], count, template_tokens)
            )

        return replace(self, tasks={name: sized(task) for name, task in self.tasks.items()})

    def within(self, context_tokens: int) -> "Workload":
        """The tasks whose every item fits that context."""
        return replace(self, tasks={n: t for n, t in self.tasks.items() if t.size.longest_tokens <= context_tokens})

    def without(self, need: str) -> "Workload":
        return replace(self, tasks={name: task for name, task in self.tasks.items() if need not in task.needs})

    def against(self, rivals: Mapping[str, Sequence[str | None]]) -> "Workload":
        """With the baseline's replies to the tasks that are judged head to head."""
        return replace(self, tasks={name: replace(t, rivals=rivals.get(name, ())) for name, t in self.tasks.items()})

    def vet_judges(self) -> None:
        for task in self.tasks.values():
            if task.judge:
                task.judge.vet()


def build_workload(
    suite: Suite,
    *,
    chat: bool,
    context_tokens: int,
    tools: bool = False,
    generated_code: bool = False,
    images: bool = False,
) -> Workload:
    metadata = {"context_tokens": context_tokens, "generated_code": generated_code}
    wanted = suite.tasks_for(tools=tools, images=images)
    tasks = {spec.name: _build_task(suite, spec, chat, metadata) for spec in wanted}
    return Workload(tasks, suite.seed, chat, context_tokens)


def _build_task(suite: Suite, spec: SuiteTask, chat: bool, metadata: Mapping[str, Any]) -> Task:
    file = items_of(spec, spec.file) if spec.file else None
    own = file.items if file else ()
    harness_tasks = load_tasks(spec, suite.include, metadata, chat=chat, items=own)
    judge = Judge(spec.judge) if spec.judge else None
    with harness_errors(spec.name):
        items = [item for task in harness_tasks for item in _items(task, spec.repeats, chat)]
        if spec.items and spec.items < len(items):
            chosen = random.Random(f"{suite.seed}/{spec.name}/items").sample(range(len(items)), spec.items)
            items = [items[index] for index in sorted(chosen)]
        items = [_own(spec, item, own[item.instances[0].doc_id], chat) if own else _stock(spec, item) for item in items]
        rule = _graded_rule(spec, items, judge) if spec.graded else _harness_rule(spec, items)
    relative = spec.margin_percent is not None or rule.metric == LIKELIHOOD
    if relative and spec.margin_points:
        raise InputError(
            f"{spec.name}: {rule.metric} is compared relatively.", "Give margin_percent, not margin_points."
        )
    if not relative and spec.floor is not None and not 0 <= spec.floor <= 1:
        raise InputError(f"{spec.name}: the floor {spec.floor:g} is not between 0 and 1.", f"Write {spec.floor:g}%.")
    margin = spec.margin_points or spec.margin_percent or (DEFAULT_MARGIN_PERCENT if relative else rule.margin)
    terms = {"margin": margin, "relative": relative, "floor": spec.floor, "blocking": spec.blocking}
    terms["margin_given"] = relative or spec.margin_points is not None
    match, read_as = spec.match if spec.graded else "", file.summary if file else ""
    return Task(rule.model_copy(update=terms), tuple(items), match=match, judge=judge, read_as=read_as)


def _harness_rule(spec: SuiteTask, items: Sequence[Item]) -> Rule:
    """Scoring a blank reply shows what the task's metrics look like before any GPU is taken."""
    samples = list({id(item.harness_task): item for item in items}.values())
    filter_name = _choose_filter(spec, samples)
    blank: dict[str, Reply] = defaultdict(lambda: Reply(logprob=-1.0))
    filtered = [filtered_replies(item, item.trials[0], filter_name, blank) for item in samples]
    scored = [
        item.harness_task.process_results(item.instances[0].doc, each)
        for item, each in zip(samples, filtered, strict=True)
    ]
    usable = [name for name in scored[0] if all(value_and_weight(name, each.get(name)) for each in scored)]
    metric = _choose(spec, "metric", spec.metric, usable)
    declared = items[0].harness_task.higher_is_better().get(metric)
    return Rule(
        name=spec.name,
        metric=metric,
        filter=filter_name,
        items=len(items),
        margin=sized_margin_points(len(items)),
        weighted=isinstance(scored[0][metric], list | tuple),
        higher_is_better=metric not in LOWER_IS_BETTER if declared is None else declared,
        extracts=any(map(is_unparsed, filtered)),
    )


def _graded_rule(spec: SuiteTask, items: Sequence[Item], judge: Judge | None) -> Rule:
    head_to_head = bool(judge and judge.choice.head_to_head and not items[0].target)
    if head_to_head and spec.floor is not None:
        raise InputError(f"{spec.name} is judged against the incumbent's replies, so it can have no floor.")
    return Rule(
        name=spec.name,
        metric=_choose(spec, "metric", spec.metric, list(items[0].harness_task.higher_is_better())[:1] or ["acc"]),
        filter=_choose(spec, "filter", spec.filter, ["none"]),
        grader=f"{spec.match}-{VERSION}" + (f"-{judge.identity}" if judge else ""),
        items=len(items),
        margin=sized_margin_points(len(items)),
        extracts=spec.match in EXTRACTING,
        head_to_head=head_to_head,
    )


def _own(spec: SuiteTask, item: Item, own: OwnItem, chat: bool) -> Item:
    limit, stop = own.fields.get("max_completion_tokens") or own.fields.get("max_tokens"), own.fields.get("stop")
    given = {"tools": own.tools, "fields": own.fields, "max_gen_toks": limit}
    given["until"] = [stop] if isinstance(stop, str) else stop
    options = {name: value for name, value in given.items() if value}

    def sent(request: Request) -> Request:
        request = replace(request, options={**request.options, **options})
        return _conversing(request, own.messages, chat) if own.messages else request

    beyond = (own.messages, own.tools, own.schema, *filter(None, [own.fields]))
    if any(beyond):
        trials = tuple(tuple(tuple(map(sent, requests)) for requests in trial) for trial in item.trials)
        item = replace(item, trials=trials, beyond_document=beyond)
    return replace(item, question=question_of(spec, own), slices=own.slices, origin=f"{spec.file}, {own.place}")


def _stock(spec: SuiteTask, item: Item) -> Item:
    document, request = item.instances[0].doc, item.requests[0]
    if absent := [name for name in spec.slices or () if name not in document]:
        raise InputError(f"The documents of {spec.name} have no field {absent[0]!r}.", suggest(absent[0], document))
    item = replace(item, slices={name: str(document[name]) for name in spec.slices or ()})
    if not spec.graded:
        return item
    if request.kind != "generate_until" or len(item.trials[0][0]) > 1:
        raise InputError(f"{spec.name} is not scored by one written reply, so it takes no match.")
    target = item.harness_task.doc_to_target(document)
    answers = tuple(
        answer_in_target(spec.match, str(each)) for each in (target if isinstance(target, list) else [target])
    )
    schema = json.dumps(spec.json_schema) if spec.json_schema else ""
    question = Question(request.prompt, answers, schema, demand_of(request.options.get("tools"), {}))
    if flaw := flaw_in(spec.match, question):
        raise InputError(f"{item.id}: {flaw}.")
    return replace(item, question=question)


def _conversing(request: Request, messages: Sequence[Mapping[str, Any]], chat: bool) -> Request:
    """A base model gets it as plain text, unless it has images, for which `Request.needs` must still speak."""
    if chat or any(map(has_image, messages)):
        return replace(request, text="", messages=tuple(messages))
    return replace(request, text=f"{as_transcript(messages)}\n\nAssistant:\n")


def _items(task: Any, repeats: int, chat: bool) -> list[Item]:
    if getattr(task, "UNSAFE_CODE", False):
        raise refusal_of_unsafe(task.task_name)
    if getattr(task, "MULTIMODAL", False):
        raise InputError(
            f"{task.task_name} has images or audio in lm-eval's own form.", "Give them as a file of items."
        )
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
    from lm_eval.models.utils import normalize_gen_kwargs

    text, *rest = instance.args
    if instance.request_type != "generate_until":
        return Request(instance.request_type, text, continuation=rest[0] if rest else "")
    options = dict(normalize_gen_kwargs(rest[0]))
    if CONVERSATION in instance.doc:
        return _conversing(Request("generate_until", options=options), json.loads(instance.doc[CONVERSATION]), as_chat)
    if as_chat:
        return Request("generate_until", messages=tuple(json.loads(text)), options=options)
    return Request("generate_until", text, options=options)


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
