"""A team's own items: a prompt or a conversation, the answers that are right, and the slices that it belongs to."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dropgate.config.items.choices import Choices, is_empty, read_choices, way_of_naming
from dropgate.config.items.columns import (
    PROMPT_NAMES,
    SLICE_NAMES,
    Columns,
    Naming,
    choose_columns,
    label_of,
    offers_tools,
)
from dropgate.config.items.numbers import agree, decimal_mark, spellings
from dropgate.config.items.request_fields import checked_fields
from dropgate.config.messages import Turn, checked_tools, checked_turns, text_of
from dropgate.config.rows import Row, Table, decoded, read_table
from dropgate.errors import InputError
from dropgate.findings import some
from dropgate.runtime.values import fingerprint

BOOKKEEPING = re.compile(r"|unnamed: \d+|#|no\.?|(.*[_ ])?(id|uuid|index|idx|row|date|time|timestamp|created|at)")
"""Columns in which a repeated row may well differ."""


@dataclass(frozen=True)
class OwnItem:
    place: str
    prompt: str
    """Of a conversation, its last turn."""
    answers: tuple[str, ...]
    written: tuple[str, ...]
    """The answers as the file has them."""
    messages: Sequence[Turn] = ()
    tools: Sequence[Mapping[str, Any]] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Of its request, such as `response_format`."""
    schema: str = ""
    slices: Mapping[str, str] = field(default_factory=dict)
    choices: Choices | None = None
    decimal_comma: bool = False


@dataclass(frozen=True)
class ItemFile:
    items: Sequence[OwnItem]
    summary: str
    """How the file was read."""


def read_team_items(path: Path, naming: Naming, match: str = "contains", *, needs_answer: bool = True) -> ItemFile:
    table = read_table(path, naming.prompts, naming.answers)
    if not table.rows and (not any(table.columns) or {*naming.prompts} & {*table.columns}):
        raise InputError(f"{path} holds no items.")
    columns = choose_columns(table, naming, needs_answer=needs_answer, as_json=match == "json")
    items = [_item(table, row, columns, naming, match) for row in table.rows]
    if needs_answer and (empty := next((item for item in items if not item.answers), None)):
        raise InputError(f"{path}, {empty.place}: the answer is empty.")
    ignored = [name for name in table.columns if name not in columns.used]
    suspects = [name for name in ignored if name not in naming.ignore and not BOOKKEEPING.fullmatch(name)]
    items = _merged(table, _interpreted(table, items, columns, match), columns, suspects)
    if unused := [name for name in naming.slices if not any(name in item.slices for item in items)]:
        raise InputError(f"{path}: no item has the slice {unused[0]!r}.")
    counts = f"{len(table.rows):,} rows gave {len(items):,} items; {len(table.rows) - len(items):,} repeats were merged"
    used, left = some(columns.used, 30), some(filter(None, ignored), 30) or "none"
    return ItemFile(items, f"{path.name}: {counts}. Columns used: {used}. Ignored: {left}.")


def _item(table: Table, row: Row, columns: Columns, naming: Naming, match: str) -> OwnItem:
    where = table.where(row)

    def filled(names: Sequence[str]) -> dict[str, Any]:
        return {name: cell for name in names if (cell := table.cell(row, name)) is not None} if names else {}

    turns, text = _asked(filled(columns.asked), table.path.parent, where)
    options = {label_of(name): cell for name, cell in filled(columns.choices).items()}
    listed = options.get("", options)
    choices = None if not options or is_empty(listed) else read_choices(listed, where)
    if choices and turns and isinstance(turns[-1]["content"], str):
        turns[-1]["content"] = choices.listed_in(turns[-1]["content"])
    text = text_of(turns[-1]) if turns else choices.listed_in(text) if choices else text
    for name, cell in filled(columns.system).items():
        turns = _with_system(turns or [{"role": "user", "content": text}], _text(cell, name, where), where)
    offered = filled(columns.tools).get("tools")
    tools = checked_tools(_json(offered, "tools", where), where) if offers_tools(offered) else ()
    fields = filled(columns.request)
    if "stop" in columns.request and row.cells.get("stop"):  # A line break is a stop string too.
        fields["stop"] = row.cells["stop"]
    answers = _agreed(table, filled(columns.answers), naming, match, where)
    return OwnItem(
        row.place,
        text,
        answers,
        answers,
        turns,
        tools,
        checked_fields(fields, where, has_tools=bool(tools)) if fields else {},
        json.dumps(_json(schema["schema"], "schema", where)) if (schema := filled(columns.schema)) else "",
        _slices(slices, naming.slices or SLICE_NAMES) if (slices := filled(columns.slices)) else {},
        choices,
    )


def _asked(cells: Mapping[str, Any], folder: Path, where: str) -> tuple[list[Turn], str]:
    """A conversation, or else the text of one turn."""
    if not cells:
        raise InputError(f"{where}: the prompt is empty.")
    if len(cells) == 1 and "messages" not in cells and isinstance(only := decoded(*cells.values()), str):
        return [], only.strip()
    talks = [name for name, cell in cells.items() if name == "messages" or _is_conversation(decoded(cell))]
    text = _joined({name: cell for name, cell in cells.items() if name not in talks[:1]}, where, alone=not talks)
    if not talks:
        return [], text
    turns = _json(cells[talks[0]], talks[0], where)
    if text and _is_conversation(turns):
        if str(turns[-1].get("role")).lower() == "user":
            others = ", ".join(name for name in cells if name != talks[0])
            message = f"{where}: {talks[0]} is a whole conversation, and the row has {others} as well."
            raise InputError(message, f"Put that in the conversation, or give the task `ignore: [{others}]`.")
        turns = [*turns, {"role": "user", "content": text}]
    return checked_turns(turns, folder, where), ""


def _is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(turn, dict) and "role" in turn for turn in cell)


def _with_system(turns: list[Turn], system: str, where: str) -> list[Turn]:
    if turns[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *turns]
    if text_of(turns[0]).strip() != system:
        raise InputError(f"{where}: the row has two different system prompts.", "Keep one of them.")
    return turns


def _joined(cells: Mapping[str, Any], where: str, *, alone: bool) -> str:
    """Retrieved passages come as a list. The question itself does so only where the file is written by columns."""
    only_lists = alone and all(isinstance(cell, list) for cell in cells.values())
    parts = []
    for name, cell in cells.items():
        by_index = isinstance(cell, dict) and all(map(str.isdecimal, cell))
        if by_index or (isinstance(cell, list) and (only_lists or name in PROMPT_NAMES)):
            fix = 'Write one object for each item. With pandas, that is to_json(orient="records").'
            raise InputError(f"{where}: the {name} must be text or a number, and holds a whole column of them.", fix)
        parts += [_text(each, name, where) for each in (cell if isinstance(cell, list) else [cell])]
    return "\n\n".join(parts)


def _text(cell: object, what: str, where: str) -> str:
    if isinstance(cell, dict | list | None) or not str(cell).strip():
        raise InputError(f"{where}: the {what} must be text or a number.")
    return str(cell).strip()


def _json(cell: Any, name: str, where: str) -> Any:
    if isinstance(value := decoded(cell), str):
        raise InputError(f"{where}: the cell {name} is not JSON.")
    return value


def _agreed(table: Table, cells: Mapping[str, Any], naming: Naming, match: str, where: str) -> tuple[str, ...]:
    """One of two columns may be what a model once answered."""
    given = {name: _answers(table, name, cell, naming, match, where) for name, cell in cells.items()}
    if len(given) > 1 and not agree(given.values()):
        fix = f"Say which is right with the task's answer key, as in `answer: {[*given][-1]}`."
        raise InputError(f"{where}: the columns {' and '.join(given)} give different answers.", fix)
    return next(iter(given.values()), ())


def _answers(table: Table, name: str, cell: Any, naming: Naming, match: str, where: str) -> tuple[str, ...]:
    if table.delimiter and name == "answers":
        cell = _json(cell, name, where) if cell.lstrip().startswith("[") else cell.split("|")
    elif table.delimiter and isinstance(value := decoded(cell), dict | list):
        if match == "json":
            return (json.dumps(value) if "'" in cell else cell.strip(),)
        texts = isinstance(value, list) and value and all(isinstance(each, str) for each in value)
        if texts and match in ("contains", "exact") and not naming.answer:
            fix = "If any of them is right, name the column answers. If it is the answer itself, give the task"
            raise InputError(f"{where}: the answer is a list.", f"{fix} `answer: {name}`.")
    is_one = name != "answers" and isinstance(cell, list) and not all(isinstance(each, dict | list) for each in cell)
    return tuple(
        json.dumps(each) if match == "json" and not isinstance(each, str) else _text(each, "answer", where)
        for each in (cell if isinstance(cell, list) and not (match == "json" and is_one) else [cell])
    )


def _interpreted(table: Table, items: Sequence[OwnItem], columns: Columns, match: str) -> list[OwnItem]:
    """What an answer means may show only in the other rows."""
    if match in ("json", "regex"):
        return list(items)
    path = str(table.path)
    placed = [(f"{path}, {item.place}", item, answer) for item in items for answer in item.answers]
    chosen = [(where, item.choices, answer) for where, item, answer in placed if item.choices and match != "judge"]
    typed = [row for row, item in zip(table.rows, items, strict=True) if item.choices and not table.delimiter]
    types = {type(cell) for row in typed for name in columns.answers if (cell := table.cell(row, name)) is not None}
    way, found = way_of_naming(chosen, types) if chosen else ("", [])
    free = ((where, answer) for where, item, answer in placed if not item.choices)
    mark, places = decimal_mark(free, table.delimiter, match), iter(found)

    def meant(item: OwnItem) -> OwnItem:
        answers: tuple[str, ...] = ()
        for each in item.answers:
            choices = item.choices if way else None
            answers += choices.answers_for(next(places), match, way) if choices else spellings(each, mark, match)
        same = answers == item.answers and mark == "."
        return item if same else replace(item, answers=answers, decimal_comma=mark == ",")

    return [meant(item) for item in items]


def _merged(table: Table, items: Sequence[OwnItem], columns: Columns, suspects: Sequence[str]) -> list[OwnItem]:
    """A repeated prompt would count twice. But rows may only seem the same, for want of a column."""
    firsts: dict[tuple[bool, str], tuple[Row, OwnItem]] = {}
    unlike: list[str] = []

    def advice(name: str) -> str:
        return f"If {name} is part of the prompt, give the task `prompt: [{', '.join([*columns.asked, name])}]`."

    for row, item in zip(table.rows, items, strict=True):
        beyond = (item.tools, item.schema, item.fields)
        plain = not (item.messages or any(beyond))
        key = plain, item.prompt if plain else fingerprint(item.messages or item.prompt, *beyond)
        first_row, first = firsts.setdefault(key, (row, item))
        if first is item:
            continue
        differing = [name for name in suspects if row.cells.get(name) != first_row.cells.get(name)]
        unlike += differing[:1]
        if first.answers != item.answers:
            message = f"{table.where(row)}: {first.place} has the same prompt and another answer."
            raise InputError(message, advice(differing[0]) if differing else "")
    if len(unlike) >= len(items) / 2:
        message = f"{table.path}: its {len(items):,} rows hold only {len(firsts):,} different prompt(s), and differ in"
        raise InputError(f"{message} {unlike[0]}.", f"{advice(unlike[0])} If not, give it `ignore: [{unlike[0]}]`.")
    return [item for _, item in firsts.values()]


def _slices(cells: Mapping[str, Any], names: Sequence[str]) -> dict[str, str]:
    """A column may hold several, as an object."""
    nested = {key.casefold(): value for cell in cells.values() if isinstance(cell, dict) for key, value in cell.items()}
    own = {name: cells[name] for name in names if not isinstance(cells.get(name, {}), dict)}
    return {name: text for name, value in (nested | own).items() if value is not None and (text := str(value).strip())}
