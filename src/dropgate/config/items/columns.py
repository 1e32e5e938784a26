"""What each column of a file of items is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dropgate.config.items.request_fields import FIELD_NAMES
from dropgate.config.rows import Row, Table, decoded, no_column

INSTRUCTION_NAMES = ("instruction", "instructions")
CONTEXT_NAMES = ("context", "contexts", "passage")
PROMPT_NAMES = ("prompt", "question", "input")
SYSTEM_NAMES = ("system", "system_prompt", "system prompt")
CHOICES_NAMES = ("choices", "options")
ANSWER_NAMES = ("answer", "target", "expected", "answers")
SLICE_NAMES = ("slice", "language", "customer")
ONE_OPTION = re.compile(r"(?:option|choice)[_ -]?([a-j]|\d\d?)|([a-j])")


@dataclass(frozen=True)
class Naming:
    """What a task says of its file's columns, in lower case."""

    prompt: Sequence[str] = ()
    answer: str | None = None
    slices: Sequence[str] = ()
    ignore: Sequence[str] = ()

    @property
    def prompts(self) -> Sequence[str]:
        """Of which a file must have one."""
        return self.prompt or ("messages", *PROMPT_NAMES, *INSTRUCTION_NAMES)

    @property
    def answers(self) -> Sequence[str]:
        return (self.answer,) if self.answer else ANSWER_NAMES


@dataclass(frozen=True)
class Columns:
    system: Sequence[str]
    asked: Sequence[str]
    """In the order in which they are sent."""
    choices: Sequence[str]
    """One that lists them, or one for each."""
    answers: Sequence[str]
    request: Sequence[str]
    tools: Sequence[str]
    schema: Sequence[str]
    slices: Sequence[str]

    @property
    def used(self) -> list[str]:
        return list({name: None for names in vars(self).values() for name in names})


def choose_columns(table: Table, naming: Naming, *, needs_answer: bool, as_json: bool) -> Columns:
    named = {*naming.prompt, naming.answer, *naming.slices}

    def present(*names: str) -> list[str]:
        return [name for name in names if name in table.columns and name not in naming.ignore]

    def free(*names: str) -> list[str]:
        """A column that the task names has no other meaning."""
        return [name for name in present(*names) if name not in named]

    if absent := [name for name in (*naming.prompt, naming.answer) if name and name not in table.columns]:
        raise no_column(table, absent[:1], "Correct the task's prompt or answer key.")
    if not present(*naming.prompts):
        raise no_column(table, ("messages", *PROMPT_NAMES), "Name the column with the task's prompt key.")
    if not (answers := present(*naming.answers)) and needs_answer:
        fix = "Name it with the task's answer key. Items with no answers need match: judge, or json with a schema."
        raise no_column(table, ANSWER_NAMES, fix)
    asked = [*free(*INSTRUCTION_NAMES, *CONTEXT_NAMES), *(naming.prompt or present("messages", *PROMPT_NAMES))]
    return Columns(
        system=free(*SYSTEM_NAMES),
        asked=_without_repeats(table, asked),
        choices=free(*CHOICES_NAMES)[:1] or _one_for_each(table, free(*table.columns), answers),
        answers=answers,
        request=free(*FIELD_NAMES),
        tools=[name for name in free("tools") if any(offers_tools(table.cell(row, name)) for row in table.rows)],
        schema=free("schema") * as_json,
        slices=present(*dict.fromkeys((*(naming.slices or SLICE_NAMES), "slice", "slices"))),
    )


def offers_tools(cell: Any) -> bool:
    """A spreadsheet's column of that name may be a person's notes."""
    return bool(cell) and (not isinstance(cell, str) or cell.lstrip().startswith("["))


def _without_repeats(table: Table, names: list[str]) -> list[str]:
    """An export may hold both a finished prompt and the parts that it was made from."""

    def text(row: Row, name: str) -> str:
        cell = table.cell(row, name)
        turns = decoded(cell) if name == "messages" else cell
        parts = turns if isinstance(turns, list) else ["" if cell is None else cell]
        return " ".join(" ".join(str(p.get("content") if isinstance(p, dict) else p) for p in parts).split())

    def different(names: Sequence[str]) -> int:
        return len(set(zip(*(texts[name] for name in names), strict=True)))

    texts = {name: [text(row, name) for row in table.rows] for name in names if len(names) > 1}
    for name in reversed(texts):
        others = [other for other in names if other != name]
        within = all(any(own in texts[other][n] for other in others) for n, own in enumerate(texts[name]))
        if others and within and name != "messages" and different(others) == different(names):
            names = others
    return names


def label_of(name: str) -> str:
    """Of a column that holds one option. Empty for any other."""
    match = ONE_OPTION.fullmatch(name)
    return (match[1] or match[2]).upper() if match else ""


def _one_for_each(table: Table, names: Sequence[str], answers: Sequence[str]) -> list[str]:
    """`option_a`, `choice 1` and so on; or `a`, `b` and so on, where most answers name one of them."""
    options = [name for name in names if label_of(name)]
    options = [name for name in options if len(name) > 1] or options
    options.sort(key=lambda name: label_of(name).zfill(2))
    labels = [label_of(name) for name in options]
    runs = ([*"ABCDEFGHIJ"], [*map(str, range(100))], [*map(str, range(1, 100))])
    if len(options) < 2 or not any(labels == run[: len(labels)] for run in runs):
        return []

    def names_one(row: Row, answer: str) -> bool:
        cells = [str(row.cells.get(name)).strip().lower() for name in options]
        are_operands = len(cells) == 2 and all(re.fullmatch(r"-?[\d.,]+", cell) for cell in cells)
        is_place = answer.removesuffix(".0") in runs[1][: len(cells) + 1]
        letter = re.match(r"\(?([a-j])(?:[.):]|$)", answer)
        return bool(letter and letter[1] in options) or (not are_operands and (answer in cells or is_place))

    if len(options[0]) > 1:
        return options
    given = [(row, cell) for row in table.rows for name in answers if (cell := table.cell(row, name)) is not None]
    return options if sum(names_one(row, str(cell).strip().lower()) for row, cell in given) > len(given) / 2 else []
