"""Whether a reply gives an answer that stands in it: it may also deny it, take it back, or offer it among others."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

import regex

from dropgate.evaluation.scorers.statements import AT_EITHER_END, Force, without_markup
from dropgate.evaluation.scorers.words import folded, stated_answers

Span = tuple[int, int]
NEAR = 120
"""The characters on either side of a mention that are read."""
SPACED = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}]]"
"""A letter of a script whose words end at a space."""
NUMBER = r"[$€£]?-?\d[\d,]*(?:\.\d+)?"
OPENS, CLOSES = r"[\"'$€£(]{0,2}$", r"[\"')%]{0,2}"
FILLER = r"(?: (?:the|an?|in|at|on|to|be|been|equals?|exactly|really|actually|quite)){0,3} "
DENIED = re.compile(
    r"(?:\b(?:not|never|neither|nor|cannot|no longer|(?:rather|other) than|instead of|unlike|nicht|pas)|n't)"
    rf"(?: (?:think|believe|say)(?: that)? (?:it's|it is|the answer is))?{FILLER}{OPENS}"
    r"|\b(?:wrong|incorrect) answer(?: is| would be)?:? $"
)
REFUTED = re.compile(rf"\b(?:it|that|answer|result)(?: is not|'s not| isn't| can't be| cannot be){FILLER}{OPENS}")
NEGATED = re.compile(rf"{CLOSES} (?:is|was|are)(?:n't| not)(?! only| just)\b(?![^.!?\n]*\bbut (?:it|is)\b)")
DISMISSED = re.compile(
    rf"{CLOSES}(?: (?:is|was|would be) (?:wrong|incorrect|a mistake)|\?\s(?:no|nope)\b"
    r"| (?:is|was)(?:n't| not) (?:correct|right\b(?! [a-z])|the (?:answer|correct|right|result)))"
)
SUPPOSED = re.compile(
    r"\b(?:(?:many|some|people|you|one|might|may) (?:\w+ )?(?:think|say|believe|assume|guess|expect)"
    r"|I (?:\w+ )?thought|seem(?:s|ed)?|looks like)\b[^.,;:!?\n]{0,30}$",
    re.IGNORECASE,
)
BUT = re.compile(r"[^.!?\n]{0,40}(?:\bbut\b|[.;] however\b)")
OPERATOR = r" ?[-+*/x\u00d7\u00f7] ?| (?:plus|minus|times|divided by) "
WORKED = re.compile(rf"%?\)?(?:(?:{OPERATOR})\(?{NUMBER}\)?){{0,8}}(?: ?=| is| equals| makes) ?{NUMBER}")
OPERAND = re.compile(rf"[\d)%](?:{OPERATOR})\(?[$€£]?$")
GOES_ON = re.compile(rf"%?\)?(?:{OPERATOR})")
OR = r",? or (?:maybe |perhaps |possibly )?"
MAYBE = r"(?:(?:it is|it's|the answer is|(?:it )?(?:could|might|may) be|either|maybe|perhaps|probably|possibly):? )"
SHORT = r"[^\s.,;:!?]+(?: [^\s.,;:!?]+)?"
ENDS = r"(?:[.!?](?!\d)|\n|$)"
TAKEN_BACK = re.compile(
    r"[^\d.!?\n]{0,30}?[.!?,;\n\u2014-]+\s?(?:(?:but|hmm|oh|oops|sorry|wait|actually|no)\W{1,3}){0,3}"
    r"(?:scratch that|correction:|my mistake|i was wrong|i made an? (?:mistake|error)|i meant?\b|make that"
    r"|(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right)|wait\W{1,3}no\b|no\W{1,3}wait\b)"
)
REPLACED = (
    r"[^\d.!?\n]{{0,30}}?[.!?,;\n\u2014-]+\s?(?:(?:{marks})\W{{1,3}}){{1,3}}"
    r"(?:it is|it's|it should be|the answer is){optional} ?(?:actually |really )?{other}" + ENDS
)
BY_A_NUMBER = re.compile(REPLACED.format(marks="but|wait|sorry|oops|no|actually|rather", optional="?", other=NUMBER))
BY_A_WORD = re.compile(REPLACED.format(marks="wait|sorry|oops|no|actually", optional="", other=SHORT))
NAMES_NOTHING = re.compile(
    r"(?:[a-j]|yes|no|true|false)\W*$|(?:correct|right|simple|clear|obvious|helpful|useful|easy|based|found|given"
    r"|accurate|not|as|in|from|above|below|that|this|here|quite|very|well)\b"
)
OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
ASKS_FOR_NEGATIVE = re.compile(r"(?:\b(?:not|never|except|false|wrong|incorrect|avoid)\b|n't)[^.?!\n]{0,200}\?[^?]*$")


def gives(answers: Sequence[str], reply: str, prompt: str = "") -> bool:
    """Any of them. The last mention that takes a stand decides."""
    wanted = [each for each in map(folded, answers) if each]
    text, spans = _mentions(wanted, reply)
    if not spans or _states_another(wanted, reply):
        return False
    may_deny = ASKS_FOR_NEGATIVE.search(folded(prompt[-600:])) is not None
    for start, end in reversed(spans):
        before, after = text[max(start - NEAR, 0) : start], text[end : end + NEAR]
        if (stand := _stand(before, text[start:end], after, wanted, may_deny=may_deny)) is not None:
            opposite = re.match(rf"\W*{OPPOSITES.get(text[start:end], '(?!)')}(?:[.,!:;]|\n)", text)
            return stand and not (opposite and not re.match(r"[.,!]|$", after))
    return False


def _stand(before: str, said: str, after: str, wanted: Sequence[str], *, may_deny: bool) -> bool | None:
    """For the answer, against it, or None if it is only mentioned."""
    is_number = re.fullmatch(rf"{NUMBER}%?", said) is not None
    if not may_deny:
        if REFUTED.search(before) or DISMISSED.match(after):
            return False
        if DENIED.search(before) or NEGATED.match(after) or (re.search(r"\bno $", before) and not is_number):
            return None
    if TAKEN_BACK.match(after) or (BY_A_NUMBER if is_number else BY_A_WORD).match(after):
        return False
    if (SUPPOSED.search(before) and BUT.match(after)) or _is_one_of_several(before, after, wanted, is_number):
        return None
    in_a_sum = is_number and (OPERAND.search(before) or GOES_ON.match(after)) and WORKED.match(after)
    return None if in_a_sum else True


def _is_one_of_several(before: str, after: str, wanted: Sequence[str], is_number: bool) -> bool:
    """Between words, "or" may bring another name for the same thing, so the sentence must hold nothing else."""
    if is_number:
        later = re.match(rf"(?:, {NUMBER}){{0,9}}{OR}({NUMBER})(?![\d%/]|\.\d| ?percent)", after)
        other = later or re.search(rf"(?<![\d/.])({NUMBER}){OR}[$€£]?$", before)
        return other is not None and other[1].lstrip("$€£").rstrip(",") not in wanted and after[:1] != "%"
    start = rf"(?:^|[.!?\n] ?){MAYBE}{{0,3}}(?:{SHORT}, ){{0,9}}"
    later = re.search(f"{start}$", before) and re.match(rf"(?:, {SHORT}){{0,9}}{OR}({SHORT}){ENDS}", after)
    other = later or (re.match(ENDS, after) and re.search(rf"{start}({SHORT}){OR}$", before))
    return bool(other and other[1] not in wanted)


def _states_another(wanted: Sequence[str], reply: str) -> bool:
    """In a box, or as "the answer is". Those words may also lead to a remark."""
    numeric = all(re.fullmatch(rf"{NUMBER}%?", each) for each in wanted)
    named: list[tuple[Force, bool]] = []
    for statement in sorted(stated_answers(reply), key=lambda each: each.start):
        said = folded(without_markup(str(statement.value)))
        if holds := bool(_mentions(wanted, str(statement.value))[1]):
            named.append((statement.force, holds))
        elif re.match(rf"\W*{NUMBER}(?![.)] )", said) if numeric else len(said.split()) <= 3:
            named += [] if NAMES_NOTHING.match(said) else [(statement.force, holds)]
    finals = [holds for force, holds in named if force is Force.FINAL]
    return bool(named) and not any(finals[-1:] or (holds for _, holds in named))


def _mentions(wanted: Sequence[str], reply: str) -> tuple[str, list[Span]]:
    """The reply in the form in which it has them, with its line breaks, and their places."""
    bare = without_markup(reply)
    for form in dict.fromkeys((re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", bare), bare, reply)):
        text = "\n".join(filter(None, map(folded, form.splitlines())))
        spans = sorted(span for each in wanted for span in _spans(each, text.replace("\n", " ")))
        if spans:
            return text, spans[:AT_EITHER_END] + spans[AT_EITHER_END:][-AT_EITHER_END:]
    return "", []


def _spans(wanted: str, text: str) -> Iterator[Span]:
    """As whole words, and a number as a whole number. Only the edges are patterns, which are few: to compile one for
    each answer costs a millisecond."""
    before = rf"(?<!{SPACED}|\bnon-)" * _is_spaced(wanted[:1]) + r"(?<!\d[.,/]|(?<!\w)-)" * wanted[:1].isdigit()
    after = rf"(?!{SPACED}|'t\b|\+\+|#)" * _is_spaced(wanted[-1:])
    if regex.fullmatch(r"-?[\d,]*\.?\d+", wanted):  # A unit may follow, and zeros that change nothing.
        after = ("0*+" if "." in wanted else r"(?:\.0+(?!\d))?+") + r"(?!\d|[.,/]0*[1-9]|,000|(?:st|nd|rd|th)\b)"
    start = text.find(wanted)
    while start >= 0:
        if _edge(before).match(text, start) and (end := _edge(after).match(text, start + len(wanted))):
            yield start, end.end()
        start = text.find(wanted, start + 1)


@cache
def _edge(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.V1)


def _is_spaced(character: str) -> bool:
    return _edge(SPACED).match(character) is not None
