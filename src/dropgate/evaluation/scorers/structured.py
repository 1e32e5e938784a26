"""Answers that are JSON, tool calls among them."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import jsonschema
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from dropgate.errors import InputError
from dropgate.evaluation.scorers.statements import ADMISSION

DECODER = json.JSONDecoder(parse_constant=int)
"""JSON has no NaN, and `int` refuses it."""
MOST_TRIES = 200
"""Of brackets that might begin a value, so that a reply of nothing but brackets is soon done with."""


def fits(answer: str, reply: str, schema: str = "") -> bool | None:
    """`answer` holds the fields that must be equal, and either it or `schema` may be empty."""
    wanted = json.loads(answer) if answer else [] if json.loads(schema).get("type") == "array" else {}
    if not (values := _values_in(reply, list if isinstance(wanted, list) else dict)):
        return None
    try:
        return (not answer or _has(values[-1], wanted)) and (not schema or validator(schema).is_valid(values[-1]))
    except Unresolvable as error:
        raise InputError(f"The schema refers to {error.ref}, which it does not hold.", "Put it under $defs.") from None
    except RecursionError:
        return False


def describes_call(answer: str, schema: str) -> bool:
    """By the answer's fields, or else the schema's. After a tool's result, the answer may be other JSON."""
    if not answer:
        return '"arguments"' in schema
    each = _listed(json.loads(answer))
    return bool(each) and all(isinstance(call, dict) and call and call.keys() <= {"name", "arguments"} for call in each)


def only_looks_like_call(answer: str, tools: Collection[str]) -> bool:
    """Such as {"name": "Bob"}, where no tool is named Bob."""
    return any(
        isinstance(each, dict) and each.keys() == {"name"} and str(each["name"]) not in tools
        for value in _parsed(answer)
        for each in _listed(value)
    )


def without_envelope(answer: str) -> str:
    """A call that is copied from OpenAI's reply stands under `function`, beside an id that no other reply will have."""

    def bare(value: Any) -> Any:
        if isinstance(value, list):
            return [bare(each) for each in value]
        if isinstance(value, dict) and isinstance(calls := value.get("tool_calls"), list) and calls:
            return bare(calls if len(calls) > 1 else calls[0])
        wrapped = isinstance(value, dict) and value.keys() <= {"id", "index", "type", "function"}
        return value["function"] if wrapped and isinstance(value.get("function"), dict) else value

    return next((json.dumps(bare(value)) for value in _parsed(answer) if bare(value) != value), answer)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def validator(schema: str) -> Validator:
    """With an empty registry, it fetches nothing."""
    document = json.loads(schema)
    if not isinstance(document, dict):
        raise ValueError("it is not an object")
    kind = jsonschema.validators.validator_for(document)
    kind.check_schema(document)
    return kind(document, registry=Registry())


def _values_in(reply: str, kind: type) -> list[Any]:
    """The reply's tool calls, or the reply itself, or its code blocks, or else what stands in its prose."""
    if calls := calls_in(reply):
        return [calls if len(calls) > 1 or kind is list else calls[0]]
    fences = re.findall(r"```\w*\n(.*?)```", reply, re.DOTALL)
    for texts in ([reply], [] if ADMISSION.search(reply.rpartition("```")[2]) else fences):
        if values := [value for text in texts for value in _parsed(text)]:
            return values
    values, position = [], 0
    for _ in range(MOST_TRIES):
        if not (opening := re.compile(r"[{\[]").search(reply, position)):
            break
        try:
            value, position = DECODER.raw_decode(reply, opening.start())
            values.append(value)
        except ValueError:
            position = _past_broken(reply, opening.start())
        except RecursionError:
            break
    alike = [value for value in values if isinstance(value, kind)]
    return [value for value in alike if value] or alike


def _past_broken(reply: str, start: int) -> int:
    """A whole part of a broken value is no answer. A bracket of the prose is only stepped over."""
    depth = 0
    if not re.compile(r'[{\[]\s*["{\[]').match(reply, start):
        return start + 1
    for bracket in re.compile(r"[{}\[\]]").finditer(reply, start):
        if not (depth := depth + (1 if bracket[0] in "{[" else -1)):
            return bracket.end()
    return len(reply)


def calls_in(reply: str) -> list[dict[str, Any]]:
    """A stored reply has its calls one a line, with the arguments as text."""
    lines = [next(iter(_parsed(line)), None) for line in reply.split("\n")] if reply.startswith('{"name"') else [None]
    calls = [line for line in lines if isinstance(line, dict) and isinstance(line.get("arguments"), str)]
    decoded = [call | {"arguments": next(iter(_parsed(call["arguments"])), None)} for call in calls]
    return decoded if len(calls) == len(lines) else []


def _parsed(text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return [DECODER.decode(text)]
    return []


def _field(value: dict[str, Any], key: str) -> Any:
    """OpenAI writes a call's arguments as JSON within a text."""
    is_text = key == "arguments" and isinstance(value[key], str)
    return next(iter(_parsed(value[key])), value[key]) if is_text else value[key]


def _has(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(
            key in value and _has(_field(value, key), _field(wanted, key)) for key in wanted
        )
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_has, value, wanted))
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)
