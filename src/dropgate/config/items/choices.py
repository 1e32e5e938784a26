"""An item's options: how they are listed in its prompt, and which of them its answer names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dropgate.config.rows import decoded
from dropgate.errors import InputError

LETTERS = "ABCDEFGHIJ"
LABEL = re.compile(r"\(?([A-Ja-j])[.):]\s+")


@dataclass(frozen=True)
class Choices:
    texts: Sequence[str]
    labels: Sequence[str] = LETTERS
    """By which the file's answers may name them."""

    def listed_in(self, prompt: str) -> str:
        """The prompt with them, unless it has them already."""
        pairs = list(zip(LETTERS, self.texts, strict=False))
        if len(self.texts) > len(LETTERS):
            lines = [] if all(text in prompt for text in self.texts) else [f"- {text}" for text in self.texts]
        elif all(any(f"{letter}{mark} {text}" in prompt for mark in ".):") for letter, text in pairs):
            lines = []
        else:
            lines = [f"{letter}. {text}" for letter, text in pairs]
        return "\n".join([prompt, *lines])

    def place(self, answer: str, way: str) -> int | None:
        names = {
            "label": self.labels[: len(self.texts)],
            "text": self.texts,
            "labelled text": [f"{label} {text}" for label, text in zip(self.labels, self.texts, strict=False)],
            "from 0": [str(number) for number in range(len(self.texts))],
            "from 1": [str(number + 1) for number in range(len(self.texts))],
        }[way]
        spelt = (answer, re.sub(r"^\(?(\w)[.):](?=\s|$)", r"\1", answer), answer.removesuffix(".0"))
        exact = (n for n, name in enumerate(names) if name == answer)
        loose = (n for n, name in enumerate(names) if name.casefold() in map(str.casefold, spelt))
        return next(exact, next(loose, None))

    def answer_for(self, place: int, match: str, way: str) -> str:
        by_letter = match in ("choice", "contains") or (match == "exact" and way != "text")
        return LETTERS[place] if by_letter and len(self.texts) <= len(LETTERS) else self.texts[place]


def read_choices(cell: Any, where: str) -> Choices:
    """A list, lines or `a|b`; letters with their texts; or `label` and `text` lists, as on the hub."""
    value, labels = decoded(cell), None
    if isinstance(value, str):
        value = re.split(
            r"\s*[\n|]\s*|[,;]?\s+(?=\(?[B-J][.)]\s)" if LABEL.match(value) else r"\s*[\n|]\s*", value.strip()
        )
    elif isinstance(value, dict) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label")
    elif isinstance(value, dict) and all(len(key) == 1 for key in value):
        value, labels = list(value.values()), list(value)
    if not isinstance(value, list) or len(value) < 2 or any(isinstance(each, dict | list | None) for each in value):
        fix = 'Write them as ["red", "blue"] or as red|blue. If they are not options, list the column under ignore.'
        raise InputError(f"{where}: the choices are not a list of two or more texts.", fix)
    texts = [" ".join(str(each).split()) for each in value]
    if "".join(label[1].upper() if (label := LABEL.match(text)) else "?" for text in texts) == LETTERS[: len(texts)]:
        texts = [LABEL.sub("", text, count=1) for text in texts]
    return Choices(texts, [str(each) for each in labels] if isinstance(labels, list) else LETTERS)


def way_of_naming(answered: Sequence[tuple[str, Choices, str]]) -> str:
    """How a file's answers name their options. Each comes with where it stands."""

    def misses(way: str) -> list[tuple[str, str]]:
        return [(where, answer) for where, choices, answer in answered if choices.place(answer, way) is None]

    missed = {way: misses(way) for way in ("label", "text", "labelled text", "from 0", "from 1")}
    way = min(missed, key=lambda way: len(missed[way]))
    fix = "Give each answer as its option's letter or text."
    if missed[way]:
        raise InputError(f"{missed[way][0][0]}: the answer {missed[way][0][1][:60]!r} is not one of its choices.", fix)
    if way == "from 0" and not missed["from 1"]:
        raise InputError(f"{answered[0][0]}: the answers may count the choices from 0 or from 1.", fix)
    return way
