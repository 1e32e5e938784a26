"""The lm-eval task that a suite's `file` entry stands for."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dropgate.config.messages import as_transcript
from dropgate.config.team_items import OwnItem, read_team_items
from dropgate.errors import InputError
from dropgate.evaluation.grading.matches import Question, flaw_in
from dropgate.evaluation.suite import SuiteTask


def items_of(spec: SuiteTask, file: Path) -> list[OwnItem]:
    optional = spec.match in ("json", "judge")
    items = read_team_items(
        file, spec.prompt, spec.answer, slices=spec.slices, needs_answer=not optional, as_json=spec.match == "json"
    )
    for item in items:
        if flaw := flaw_in(spec.match, question_of(spec, item)):
            raise InputError(f"{file}, line {item.line}: {flaw}.")
        if spec.judge and spec.judge.head_to_head and bool(item.answers) != bool(items[0].answers):
            raise InputError(
                f"{file}: of lines {items[0].line} and {item.line}, only one has an answer.",
                "Items with none are judged against the incumbent, so give them a file of their own.",
            )
    return items


def question_of(spec: SuiteTask, item: OwnItem) -> Question:
    schema = item.schema or ("" if spec.json_schema is None else json.dumps(spec.json_schema))
    return Question(as_transcript(item.messages) if item.messages else item.prompt, item.answers, schema)


def harness_config(spec: SuiteTask, items: Sequence[OwnItem], *, chat: bool) -> dict[str, Any]:
    import datasets

    rows = [{"prompt": item.prompt, "answer": " | ".join(item.answers)} for item in items]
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
