"""Answers that are words: how they are compared, and whether the reply is one."""

import unicodedata
from dataclasses import replace

import regex

from dropgate.evaluation.scorers.statements import (
    ADMISSION,
    Statement,
    boxes,
    cues,
    first_sentence,
    standing,
    without_markup,
)

ALIKE = str.maketrans(
    "\u2018\u2019\u02bc\u201c\u201d\u201e\u00ab\u00bb\u2010\u2011\u2013\u2212", "'" * 3 + '"' * 5 + "-" * 4
)
FENCED = regex.compile(r"\s*```(?:[\w+-]*\n)?(.*?)```\s*", regex.DOTALL)


def folded(text: str) -> str:
    """An accent may be one character or two, a space may be of the kind that does not break, and a quote may curl."""
    text = regex.sub(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070-\u2079])", "^", text)
    return " ".join(unicodedata.normalize("NFKC", text).translate(ALIKE).casefold().split())


def plain(text: str) -> str:
    fenced = FENCED.fullmatch(text)
    return _unquoted(without_markup(fenced[1] if fenced else text)) or folded(text)


def _unquoted(text: str) -> str:
    words = folded(text)
    for _ in range(2):
        words = regex.sub(r"^\${1,2} ?([^$]+?) ?\${1,2}$", r"\1", words.strip("\"'` "))
        words = words[:-1] if words.endswith((".", "!", "\u3002")) else words
    return words


def is_exactly(answer: str, reply: str) -> bool:
    stated = standing(reply, stated_answers(reply))
    headline = regex.match(r"\s*(\*\*[^*\n]+\*\*)(?:\.?\r?\n| [-\u2013\u2014] )", reply)
    said = stated.value if stated else headline and headline[1]
    texts = [reply, *([said] if said and not ADMISSION.search(reply, stated.end if stated else 0) else [])]
    # Stars and underscores in an answer are its own, unless they are a whole pair of bold.
    wanted = _unquoted(regex.sub(r"^\*\*(.+)\*\*$", r"\1", answer)) or folded(answer)
    return any(wanted in (plain(text), _unquoted(text), _unquoted(text.strip("*")), folded(text)) for text in texts)


def stated_answers(reply: str) -> list[Statement[str]]:
    lines = [replace(cue, value=_stated(str(cue.value))) for cue in cues(reply)]
    return [each for each in (*boxes(reply), *lines) if each.value]


def _stated(text: str) -> str:
    bold = regex.match(r"(\*\*[^*\n]+\*\*)(?! (?:or|and)\b)", text)
    return bold[1] if bold else "" if text.startswith(("\\boxed", "$\\boxed")) else first_sentence(text)[0]
