"""The lm-eval task that a suite's `file` entry stands for."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dropgate.config.items.columns import Naming
from dropgate.config.items.reader import ItemFile, OwnItem, read_team_items
from dropgate.config.items.request_fields import wants_json
from dropgate.config.messages import as_transcript
from dropgate.errors import InputError
from dropgate.evaluation.scorers.matches import Demand, Question, flaw_in
from dropgate.evaluation.scorers.structured import only_looks_like_call, without_envelope
from dropgate.evaluation.suite import SuiteTask


def items_of(spec: SuiteTask, file: Path) -> ItemFile:
    def lower(names: Iterable[str]) -> list[str]:
        return [name.strip().casefold() for name in names]

    prompt = lower([spec.prompt] if isinstance(spec.prompt, str) else spec.prompt or ())
    naming = Naming(
        prompt, spec.answer and spec.answer.strip().casefold(), lower(spec.slices or ()), lower(spec.ignore)
    )
    read = read_team_items(file, naming, spec.match, needs_answer=spec.match not in ("json", "judge"))
    for item in read.items:
        if flaw := flaw_in(spec.match, question_of(spec, item)):
            raise InputError(f"{file}, {item.place}: {flaw}.")
        if spec.judge and spec.judge.head_to_head and bool(item.answers) != bool(read.items[0].answers):
            raise InputError(
                f"{file}: of {read.items[0].place} and {item.place}, only one has an answer.",
                "Items with none are judged against the incumbent, so give them a file of their own.",
            )
    return read


def question_of(spec: SuiteTask, item: OwnItem) -> Question:
    schema = item.schema or ("" if spec.json_schema is None else json.dumps(spec.json_schema))
    prompt = as_transcript(item.messages) if item.messages else item.prompt
    answers, demand = item.answers, demand_of(item.tools, item.fields)
    if spec.match == "json" and demand == "tools":
        answers, names = (
            tuple(map(without_envelope, answers)),
            {str(tool["function"].get("name")) for tool in item.tools},
        )
        demand = "json" if any(only_looks_like_call(answer, names) for answer in answers) else demand
    return Question(prompt, answers, schema, demand, item.decimal_comma)


def demand_of(tools: object, fields: Mapping[str, Any]) -> Demand:
    return "tools" if tools and fields.get("tool_choice") != "none" else "json" if wants_json(fields) else ""


def harness_config(spec: SuiteTask, items: Sequence[OwnItem], *, chat: bool) -> dict[str, Any]:
    import datasets

    rows = [{"prompt": item.prompt, "answer": " | ".join(item.written)} for item in items]
    return {
        "task": spec.name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [] if chat else ["\n\n"], "do_sample": False, "max_gen_toks": spec.max_tokens},
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
