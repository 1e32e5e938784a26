"""An item's options: how they are listed in its prompt, and which of them its answer names."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, cast

from dropgate.config.rows import decoded
from dropgate.errors import InputError

LETTERS = "ABCDEFGHIJ"
LABEL = re.compile(r"\(?([A-Ja-j])[.):]\s+")
WAYS = ("label", "letter", "text", "labelled text", "from 0", "from 1")
"""In which an answer may name its option."""


@dataclass(frozen=True)
class Choices:
    texts: Sequence[str]
    labels: Sequence[str] = LETTERS
    """By which the file's answers may name them."""
    are_strings: bool = True
    """In the file, where they might have been numbers."""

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
        names: Sequence[str]
        if way == "text":
            names = self.texts
        elif way == "labelled text":
            names = [f"{label} {text}" for label, text in zip(self.labels, self.texts, strict=False)]
        elif way.startswith("from"):
            names = [str(number) for number, _ in enumerate(self.texts, start=int(way[-1]))]
        else:
            names = list((self.labels if way == "label" else LETTERS)[: len(self.texts)])
        if answer in names:
            return names.index(answer)
        bare = re.sub(r"^\(?(\w)[.):](?=\s|$)|^(?i:option|choice)[_ -]?(\w)$", r"\1\2", answer)
        spelt = {each.casefold() for each in (answer, bare, answer.removesuffix(".0"))}
        return next((n for n, name in enumerate(names) if name.casefold() in spelt), None)

    def answers_for(self, place: int, match: str, way: str) -> tuple[str, ...]:
        text = self.texts[place]
        if match not in ("choice", "contains", "exact") or len(self.texts) > len(LETTERS):
            return (text,)
        letter = LETTERS[place]
        if match != "exact":
            return (letter,)
        # The prompt lists them by letter, so a reply may give either or both. An option may read as another's letter.
        others = {name.casefold() for n, own in enumerate(self.texts) if n != place for name in (LETTERS[n], own)}
        first, second = (text, letter) if "text" in way else (letter, text)
        marked = [form + rest for rest in (f" {text}", "") for form in (f"{letter}.", f"{letter})", f"({letter})")]
        return first, *[second] * (second.casefold() not in others), *(each for each in marked if each != f"{letter}.")


def is_empty(cell: Any) -> bool:
    """As a free-text row's choices are, in a file that has both kinds."""
    value = decoded(cell)
    return value in ([], {}) or (isinstance(value, dict) and value.get("text") == [])


def read_choices(cell: Any, where: str) -> Choices:
    """A list, lines or `a|b`; letters with their texts; or `label` and `text` lists, as on the hub."""
    value, labels = decoded(cell), None
    if isinstance(value, str):
        value = re.split(
            r"\s*[\n|]\s*|[,;]?\s+(?=\(?[B-J][.)]\s)" if LABEL.match(value) else r"\s*[\n|]\s*", value.strip()
        )
    elif isinstance(value, dict) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label")
    elif isinstance(value, dict) and all(len(key) == 1 or key.isdecimal() for key in value):
        value, labels = list(value.values()), list(value)
    if not isinstance(value, list) or len(value) < 2 or any(isinstance(each, dict | list | None) for each in value):
        fix = 'Write them as ["red", "blue"] or as red|blue. If they are not options, list the column under ignore.'
        raise InputError(f"{where}: the choices are not a list of two or more texts.", fix)
    texts = [" ".join(str(each).split()) for each in value]
    if "".join(label[1].upper() if (label := LABEL.match(text)) else "?" for text in texts) == LETTERS[: len(texts)]:
        texts = [LABEL.sub("", text, count=1) for text in texts]
    named = [str(each) for each in labels] if isinstance(labels, list) else LETTERS
    return Choices(texts, named, all(isinstance(each, str) for each in value))


def way_of_naming(answered: Sequence[tuple[str, Choices, str]], types: Collection[type]) -> tuple[str, list[int]]:
    """How a file's answers name their options, and the place of each. Each comes with where it stands. `types` are the
    answers' own, if the file is JSON."""

    def places(way: str) -> Iterator[int | None]:
        return (choices.place(answer, way) for _, choices, answer in answered)

    has_labels = any(choices.labels is not LETTERS for _, choices, _ in answered)
    fitting: dict[str, list[int]] = {}
    for way in WAYS:
        if way in ("letter", "from 0", "from 1") and "label" in fitting and (has_labels or way == "letter"):
            continue  # The file's own labels say how it counts.
        found = cast("list[int]", list(takewhile(lambda place: place is not None, places(way))))
        if len(found) == len(answered):
            fitting[way] = found
    if not fitting:
        return "text", [_named_in_words(*row) for row in answered]
    if "text" in fitting and "label" not in fitting and all(choices.are_strings for _, choices, _ in answered):
        if {*types} == {str}:
            return "text", fitting["text"]
        if {*types} == {int} and "from 0" in fitting and "from 1" not in fitting:
            return "from 0", fitting["from 0"]
    (way, found), *others = fitting.items()
    for other, rivals in others:
        for (where, choices, answer), one, another in zip(answered, found, rivals, strict=True):
            if choices.texts[one] != choices.texts[another]:
                raise _two_readings(where, answer, choices, {way: one, other: another})
    return way, found


def _named_in_words(where: str, choices: Choices, answer: str) -> int:
    """In a file that mixes letters and texts. A number could count from 0 or 1, so it cannot be among them."""
    places = {way: place for way in WAYS[:4] if (place := choices.place(answer, way)) is not None}
    if not places:
        message = f"{where}: the answer {answer[:60]!r} is not the letter or text of one of its choices."
        raise InputError(message, "Give each answer as its option's letter or text, or give them all as numbers.")
    if len({choices.texts[place] for place in places.values()}) > 1:
        raise _two_readings(where, answer, choices, places)
    return next(iter(places.values()))


def _two_readings(where: str, answer: str, choices: Choices, places: Mapping[str, int]) -> InputError:
    means = " or ".join(repr(choices.texts[place][:60]) for place in places.values())
    ways = " or ".join(way if way.startswith("from") else f"by {way}" for way in places)
    first, fix = next(iter(places.values())), "Give each answer as its option's text, in a JSON string."
    if len(choices.texts) <= len(choices.labels):
        fix = (
            f"Give each answer as its option's label and text, as in '{choices.labels[first]}. {choices.texts[first]}'."
        )
    return InputError(f"{where}: the answer {answer[:60]!r} may mean {means}, as the choices are named {ways}.", fix)
