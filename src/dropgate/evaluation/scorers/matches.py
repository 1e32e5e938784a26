"""The ways to mark a reply against an expected answer, in one table."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import jsonschema
import regex

from dropgate.engine.client.replies import is_degenerate, split_thinking
from dropgate.engine.client.responses import Completion
from dropgate.errors import InputError
from dropgate.evaluation.scorers import choices, mathematics, mentions, numbers, structured, words
from dropgate.evaluation.scorers.statements import boxes

VERSION = 3
"""Raise it when any reply would be marked differently. Scores of two versions are not compared."""
PATTERN_LIMIT_S = 10
Demand = Literal["", "json", "tools"]
"""What a request itself asks of the reply: JSON by its format, or a call where it offers tools."""


@dataclass(frozen=True)
class Question:
    """What an item's replies are marked against."""

    prompt: str
    answers: tuple[str, ...] = ()
    """Any of them is right."""
    schema: str = ""
    demand: Demand = ""
    decimal_comma: bool = False
    """The file writes its numbers so, and a reply may too."""


Match = Callable[[Question, str], bool | None]
"""Of a reply: right, wrong, or None when it gives no answer."""


def _number(answer: str, reply: str) -> bool | None:
    said, wanted = numbers.given(reply), numbers.as_number(answer)
    if isinstance(said, str):
        return mathematics.same_value(str(wanted), f"\\boxed{{{said}}}")
    return None if said is None else said == wanted


def _choice(question: Question, reply: str) -> bool | None:
    letter = choices.chosen(reply, choices.options_in(question.prompt))
    return None if letter is None else letter in map(_letter, question.answers)


def _contains(question: Question, reply: str) -> bool:
    """An answer that is one of the prompt's options may be given by its letter or by its text."""
    options, answers = choices.options_in(question.prompt), question.answers
    letters = {each for each in answers if re.fullmatch("[A-J]", each)}
    letters |= {letter for letter, text in options.items() if len(options) > 1 and text in map(words.plain, answers)}
    if letters and (letter := choices.chosen(reply, options)):
        return letter in letters
    if letters and letters <= options.keys():
        given = [letter for letter, text in options.items() if mentions.gives([text], reply, question.prompt)]
        # One option may be a part of another.
        longest = [a for a in given if not any(a != b and options[a] in options[b] for b in given)]
        return bool(longest) and {*longest} <= letters
    if letters and not any(re.search(rf"\b{re.escape(each)}\b", reply) for each in answers):  # "a" is a word.
        return False
    return mentions.gives(answers, reply, question.prompt)


def _json(question: Question, reply: str, *, imitates_call: bool = False) -> bool | None:
    """Where the request asks for JSON or a call, a reply without one is of no use to a client, whatever it says."""

    def fits(answer: str, reply: str) -> bool | None:
        needs_call = question.demand == "tools" and structured.describes_call(answer, question.schema)
        if needs_call and (imitates_call or not structured.calls_in(reply)):
            return False
        return structured.fits(answer, reply, question.schema)

    right = _any_of(fits)(Question("", question.answers or ("",)), reply)
    return bool(right) if question.demand else right


def _pattern(answer: str, reply: str) -> bool:
    try:
        return regex.search(answer, reply.strip(), timeout=PATTERN_LIMIT_S) is not None
    except TimeoutError:
        raise InputError(f"The pattern {answer!r} takes over {PATTERN_LIMIT_S} s on a reply.", "Simplify it.") from None


def _any_of(test: Callable[[str, str], bool | None]) -> Match:
    def match(question: Question, reply: str) -> bool | None:
        marks = [test(answer, reply) for answer in question.answers]
        return None if set(marks) == {None} else any(marks)

    return match


MATCHES: Mapping[str, Match] = {
    "exact": _any_of(words.is_exactly),
    "contains": _contains,
    "regex": _any_of(_pattern),
    "number": _any_of(_number),
    "math": _any_of(mathematics.is_equal),
    "choice": _choice,
    "json": _json,
}
EXTRACTING = ("number", "math", "choice", "json")


def answer_part(reply: str) -> str:
    """A model that was not known to think may do so all the same."""
    return split_thinking(Completion(text=reply, finish_reason=""))[1]


def mark(match: str, question: Question, reply: str, *, imitates_call: bool = False) -> bool | None:
    said = answer_part(reply)
    if match == "json":
        return _json(question, said, imitates_call=imitates_call)
    if question.decimal_comma and match in ("number", "math") and MATCHES[match](question, numbers.with_points(said)):
        return True
    return MATCHES[match](question, said)


def unread_shares(unparsed: Sequence[str], replies: int) -> tuple[float, float]:
    """The share of replies with no answer found, and of those that might yet hold one."""
    return len(unparsed) / replies, sum(bool(text.strip()) and not is_degenerate(text) for text in unparsed) / replies


def answer_in_target(match: str, target: str) -> str:
    """An lm-eval task's target may be a whole worked solution."""
    if match == "number" and (said := numbers.given(target)) is not None:
        return str(said)
    if match == "math" and (boxed := list(boxes(target))):
        return str(boxed[-1].value)
    return target.strip()


def flaw_in(match: str, question: Question) -> str:
    """Why no reply could be marked against it; empty if one can."""
    for answer in question.answers:
        if match == "number" and numbers.as_number(answer) is None:
            return f"the answer {answer!r} is not a number. Write numbers as 1234.5, or use match: math"
        if match == "choice" and _letter(answer) is None:
            return f"the answer {answer!r} is not a letter from A to J"
        try:
            if match == "regex":
                regex.compile(answer)
            if match == "json":
                json.loads(answer)
        except (regex.error, ValueError, RecursionError) as error:
            return f"the answer {answer[:80]!r} is not {'JSON' if match == 'json' else 'a pattern'} ({error})"
    try:
        if match == "json" and question.schema:
            structured.validator(question.schema)
    except (jsonschema.SchemaError, ValueError, TypeError, RecursionError) as error:
        return f"the schema is not a JSON schema ({getattr(error, 'message', error)})"
    return (
        "" if question.answers or match == "judge" or (match == "json" and question.schema) else "the answer is empty"
    )


def _letter(answer: str) -> str | None:
    found = re.fullmatch(r"\(?([A-J])[.)]?", answer.strip().upper())
    return found[1] if found else None
