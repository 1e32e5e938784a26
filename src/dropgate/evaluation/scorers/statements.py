"""Where a reply states its answer, and which of several statements stands."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, TypeVar

T = TypeVar("T")
CUE = re.compile(
    r"(?:\b(?P<final>final\s(?:\w+\s)?)?(?:answer|antwort|réponse|respuesta|risposta|resposta)s?|答案)"
    r"(?:(?: (?:to|for) (?:the|this|your) \w+| here| then| therefore)?,?[*_]{0,3} "
    r"(?P<verb>is|are|(?:would|should|must|will) be|remains|ist|lautet|est|es|è|é)\b"
    r"|[*_\"]{0,3} ?(?:[:=\uff1a是为]|[-\u2013\u2014](?= )|(?=\r?\n)))",
    re.IGNORECASE,
)
ADMISSION = re.compile(
    r"\b(?:oops|sorry(?! for)|my (?:mistake|apolog\w+)|I (?:have |had )?(?:made an? \w*\s?(?:mistake|error)"
    r"|forgot\w*|mis\w+|meant|was wrong)"
    r"|correction:|scratch that|second thought|(?:that|this)(?:'s|\u2019s| is| was) (?:wrong|incorrect|not right)"
    r"|wait\W{1,3}no|no\W{1,3}wait)(?!\w)",
    re.IGNORECASE,
)
DOUBT = re.compile(
    r"(?:^|(?<=[.!?\n*])|\b(?:but|hmm|oh),?) ?(?:wait|actually|no,)(?!\w)|\bre-?(?:check|consider|calcul|comput)\w*",
    re.IGNORECASE,
)
CORRECTION = re.compile(f"{ADMISSION.pattern}|{DOUBT.pattern}", re.IGNORECASE)
NOT_MEANT = re.compile(
    r"(?:\b(?:if|whether|suppose|(?:many|some|people|might|may) (?:\w+ )?(?:think|say|believe|assume))"
    r"\b[^.,;:!?\n]{0,24}"
    r"|\b(?:wrong|incorrect|tempting|naive|common|second[- ]best|next[- ]best) )$",
    re.IGNORECASE,
)
ONLY_SUPPOSED = re.compile(r"(?:^|[.!?\n(])[\s*]*(?:Note: )?(?:If|Had|Otherwise|Without)\b[^.!?\n]*$", re.IGNORECASE)
AN_OBJECT = re.compile(
    r"\b(?:(?:verify|check|confirm|find|get|calculate|compute|determine|evaluate|examine|through)(?:ing)? "
    r"(?:the |this |that |our |my )?|(?:each|every|possible) )$",
    re.IGNORECASE,
)
ANOTHER_QUESTION = re.compile(r"\n[#* ]{0,6}(?:Question|Q|Problem)[ \d]{0,4}:|\ball (?:the )?(?:questions|answers)\b")
AT_EITHER_END = 40
"""So many of a pattern's matches are read. More than that is a loop."""
WORKING_WORDS = 8
"""Fewer words than this before a statement are no argument for it."""
LONGEST_BOX = 2000
JOINED = re.compile(r"[ $\\)]{0,4}(?:,|,? ?(?:or|and))[ $\\(]{0,4}")


class Force(IntEnum):
    IMPLIED = 1
    STATED = 2
    FINAL = 3


@dataclass(frozen=True)
class Statement(Generic[T]):
    start: int
    end: int
    force: Force
    value: T | None
    """None when it offers several answers, which is to give none."""


def found(pattern: re.Pattern[str] | str, reply: str) -> list[re.Match[str]]:
    matches = list(re.finditer(pattern, reply))
    return matches[:AT_EITHER_END] + matches[AT_EITHER_END:][-AT_EITHER_END:]


def cues(reply: str) -> Iterator[Statement[str]]:
    """Each "the answer is" that is meant, with the text that follows it."""
    for cue in found(CUE, reply):
        before = reply[max(cue.start() - 200, 0) : cue.start()]
        supposed = cue["verb"] == "would be" and ONLY_SUPPOSED.search(before)
        if not (supposed or NOT_MEANT.search(before[-60:]) or (not cue["verb"] and AN_OBJECT.search(before[-24:]))):
            following = reply[cue.end() : cue.end() + 600].lstrip(" \t\r\n:\uff1a")
            following = re.sub(r"^[*_]{1,3}[:\s]+", "", following)  # The end of "**Answer:**".
            yield Statement(cue.start(), cue.end(), Force.FINAL if cue["final"] else Force.STATED, following)


def boxes(reply: str) -> Iterator[Statement[str]]:
    """Boxes that are joined by "or", "and" or a comma are one."""
    held: Statement[str] | None = None
    for box in _single_boxes(reply):
        if held and box.value != held.value and JOINED.fullmatch(reply, held.end, max(box.start, held.end)):
            joint = " or " if "or" in reply[held.end : box.start] else ", "
            held = Statement(held.start, box.end, box.force, f"{held.value}{joint}{box.value}")
        else:
            yield from filter(None, [held])
            held = box
    yield from filter(None, [held])


def _single_boxes(reply: str) -> Iterator[Statement[str]]:
    for box in found(r"\\(?:boxed|fbox) ?\{", reply):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", reply[box.end() : box.end() + LONGEST_BOX]):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                if content := reply[box.end() : box.end() + brace.start()].strip():
                    yield Statement(box.start(), box.end() + brace.end(), Force.FINAL, content)
                break
    for tag in found(r"(?:<answer>|<\|begin_of_box\|>)([^<]{1,600})<", reply):
        yield Statement(tag.start(), tag.end(), Force.FINAL, tag[1].strip())


def first_sentence(text: str) -> tuple[str, str]:
    """And the rest."""
    sentence, *rest = re.split(r"(?<=[.?])(?=\s)|(?<=[^\d]!)(?=\s)|(?=\r?\n)", text, maxsplit=1)
    return sentence, "".join(rest)


def standing(reply: str, statements: Iterable[Statement[T]]) -> Statement[T] | None:
    """A later statement replaces an earlier one if it corrects it, is more final, or has working of its own. A bare one
    that contradicts a reasoned answer is the model running on, and so is all that follows a question of its own."""
    held: Statement[T] | None = None
    reasoned = ran_on = False
    position = 0
    for new in sorted(statements, key=lambda each: each.start):
        between, position = reply[position : new.start], max(position, new.end)
        worked = len(re.findall(r"[^\W_]{2,}", between)) >= WORKING_WORDS
        if held is None:
            held, reasoned = new, worked
        elif held.force > Force.IMPLIED and ANOTHER_QUESTION.search(between):
            break
        elif new.value == held.value:
            held, reasoned = max(held, new, key=lambda each: each.force), reasoned or worked
        elif CORRECTION.search(between) or (new.force > held.force and not ran_on):
            held, reasoned, ran_on = new, worked, False
        elif new.force < held.force or ran_on:
            continue
        elif worked or not reasoned or held.value is None or new.force is not Force.STATED:
            held, reasoned = new, worked
        else:
            ran_on = True
    return held


def without_markup(text: str) -> str:
    """Markdown's emphasis and LaTeX's wrappers go, and what they wrap stays."""
    for _ in range(2):
        text = re.sub(r"\\(?:boxed|fbox|mbox|text|textbf|textit|textrm|mathrm|mathbf) ?\{([^{}]{0,600})\}", r"\1", text)
    text = re.sub(r"\\[()\[\]]|\\(?=[$%])", "", text)
    return re.sub(r"(?<![\w*`])[*_`]{1,3}(?=[^\s*_`])|(?<=[^\s*_`])[*_`]{1,3}(?![\w*`])", "", text)
