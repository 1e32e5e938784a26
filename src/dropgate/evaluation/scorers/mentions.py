"""Whether a reply gives an answer that stands in it: it may also deny it, take it back, or offer it among others."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

import regex

from dropgate.evaluation.scorers.statements import AT_EITHER_END, Force, Statement, without_markup
from dropgate.evaluation.scorers.words import folded, stated_answers

Span = tuple[int, int]
NEAR = 120
"""The characters on either side of a mention that are read."""
SPACED = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}]]"
"""A letter of a script whose words end at a space."""
NUMBER = r"[$€£]?-?\d[\d,]*(?:\.\d+)?"
OPENS, CLOSES = r"[\"'$€£(]{0,2}$", r"[\"')%]{0,2}"
FILLER = (
    r"(?: (?:the|an?|in|at|all|on|to|as|be|been|equals?|quite|very|too|exactly|really|actually|truly|entirely|overly"
    r"|particularly|especially|necessarily|generally|usually|typically|considered|deemed|classified|regarded|marked"
    r"|flagged|labell?ed|counts?|qualify|seems?|appears?|(?:look|sound|seem)s?(?: like)?|likely"
    r"|(?:call|consider|classify|label|mark|flag) (?:it|this)|(?<=really )that|(?<=all )that)){0,4} "
)
DENIED = re.compile(
    r"(?:\b(?:not|never|neither|nor|cannot|hardly|far from|no longer|rather than|instead of|unlike|nicht|pas"
    r"|(?<!none )(?<!no )(?<!no one )(?<!nothing )other than)|n't)"
    rf"(?: (?:think|believe|say)(?: that)? (?:it's|it is|this is|that's|that is|the answer is))?{FILLER}{OPENS}"
    r"|\b(?:wrong|incorrect) answer(?: is| would be)?:? $"
)
REFUTED = re.compile(rf"\b(?:it|that|answer|result)(?: is not|'s not| isn't| can't be| cannot be){FILLER}{OPENS}")
DISMISSED = re.compile(
    rf"{CLOSES}(?:\?\s(?:no|nope)\b| (?:is|was)(?:(?:n't| not) the (?:correct |right )?| the (?:wrong|incorrect) )"
    r"(?:answer|result)\b)"
)
FAULTED = re.compile(
    rf"{CLOSES} (?:is|was|would be)(?: wrong| incorrect| a mistake|(?:n't| not) (?:correct\b|right\b(?! [a-z])|it\b))"
)
A_THING = re.compile(r"\b(?:the|your|my|our|their|its|his|her) (?:(?!answer|option|choice|guess|label|result)\w+ )?$")
"""Of which a fault is news, as in "your password is incorrect"."""
NOT_THE_ONE = re.compile(
    rf"{CLOSES} (?:is|was|are)(?:n't| not)"
    r"(?: the\b(?! only)(?![^.!?\n]*\bbut (?:it|is)\b)|[^.;!?\n]*[.;,] (?!it )\w+(?: \w+)? (?:is|was)(?:[.!]|$))"
)
"""As in "Sydney is not the capital", and "Sydney is not a capital; Canberra is"."""
ASKS_FOR_A_FAULT = re.compile(
    r"\b(?:which|what|who|where|find|identify|name|pick|select)\b(?:(?!\bdo not|\bdon't)[^.?!\n]){0,120}?"
    r"(?:\b(?:not|except|false|wrong|incorrect|mistake|error)\b|n't)"
)
SUPPOSED = re.compile(
    r"\b(?:(?:many|some|people|you|one|might|may) (?:\w+ )?(?:think|say|believe|assume|guess|expect)"
    r"|I (?:\w+ )?thought|(?:at first|initially|originally),? I|I (?:first|initially|originally)"
    r"|my (?:first|initial) \w+|seem(?:s|ed)?|looks like)\b[^.,;:!?\n]{0,30}$",
    re.IGNORECASE,
)
BUT = re.compile(r"[^.!?\n]{0,40}(?:\bbut\b|[.;] however\b)")
OPERATOR = r" ?[-+*/x\u00d7\u00f7] ?| (?:plus|minus|times|divided by) "
WORKED = re.compile(rf"%?\)?(?:(?:{OPERATOR})\(?{NUMBER}\)?){{0,8}}(?: ?=| is| equals| makes) ?{NUMBER}")
OPERAND = re.compile(rf"[\d)%](?:{OPERATOR})\(?[$€£]?$")
GOES_ON = re.compile(rf"%?\)?(?:{OPERATOR})")
OR = r",? or (?:maybe |perhaps |possibly )?"
HEDGE = r"(?:(?:could|might|may) be|either|maybe|perhaps|possibly)"
MAYBE = rf"(?:(?:it is|it's|the answer is|probably|(?:it )?{HEDGE}):? )"
SHORT = r"[^\s.,;:!?]+(?: [^\s.,;:!?]+)?"
ENDS = r"(?:[.!?](?!\d)|\n|$)"
PAUSE = r"[^\d.!?\n]{0,30}?[.!?,;\n\u2014-]+\s?"
HESITATES = r"(?:(?:but|however|hmm|oh|oops|sorry|wait|actually|no)\W{1,3})"
IS_WRONG = r"(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right)"
TAKEN_BACK = re.compile(
    rf"{PAUSE}{HESITATES}{{0,3}}(?:scratch that|correction:|my mistake|i was wrong|i made an? (?:mistake|error)"
    rf"|i meant?\b|make that|(?:wait|oops)\W{{1,3}}(?:no\b|{IS_WRONG})|no\W{{1,3}}wait\b)"
)
CORRECT_ONE = r"the (?:correct|right) (?:result|value|total|sum|number|figure|one|label|category) is"


def _replacement(marks: str, other: str, *, alone: bool) -> str:
    """As in "actually, it is 11". Only some answers can follow such a mark `alone`."""
    lead = rf"(?:(?:{marks})\W{{1,3}}){{1,3}}(?:it is|it's|it should be|the answer is){'?' * alone}"
    return rf"{PAUSE}(?:{lead}|{HESITATES}{{1,3}}{CORRECT_ONE}) ?(?:actually |really )?{other}{ENDS}"


BY_A_NUMBER = re.compile(
    _replacement("but|wait|sorry|oops|no|actually|rather", NUMBER, alone=True)
    + rf"|{PAUSE}{HESITATES}{{0,3}}(?:{IS_WRONG}|{CORRECT_ONE} {NUMBER}{ENDS})"
)
BY_A_WORD = re.compile(
    _replacement("wait|sorry|oops|no|actually", SHORT, alone=False)
    + rf"|{PAUSE}(?:{HESITATES}{{1,3}}{IS_WRONG}|{IS_WRONG}\W{{1,3}}(?:it is|it's) {SHORT}{ENDS})"
)
VERDICTS = ("yes", "no", "true", "false", "correct", "incorrect", "right", "wrong")
BY_A_VERDICT = re.compile(_replacement("wait|sorry|oops|actually", f"(?:{'|'.join(VERDICTS)})", alone=True))
"""After "no", both "that is wrong" and "actually, it is blue" go on to explain it."""
NAMES_NOTHING = re.compile(
    r"(?:[a-j]|yes|no|true|false)\W*$|.*:$|(?:correct|right|simple|clear|obvious|helpful|useful|easy|based|found|given"
    r"|straightforward|short|complicated|complex|nuanced|tricky|surprising|(?:the )?following"
    r"|accurate|not|as|in|from|above|below|that|this|here|quite|very|fairly|pretty|rather|well)\b"
)
OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
CURRENCIES = {"$": r"\$|\busd|\bdollars?", "€": r"€|\beur|\beuros?", "£": r"£|\bgbp|\bpounds?"}


def gives(answers: Sequence[str], reply: str, prompt: str = "") -> bool:
    """Any of them. The last mention that takes a stand decides."""
    wanted = [each for each in map(folded, answers) if each]
    text, spans = _mentions(wanted, reply)
    if not spans or _states_another(answers, reply, asked := folded(prompt[-600:])):
        return False
    for start, end in reversed(spans):
        before, after = text[max(start - NEAR, 0) : start], text[end : end + NEAR]
        if (stand := _stand(before, text[start:end], after, wanted, asked)) is not None:
            opposite = re.match(rf"\W*{OPPOSITES.get(text[start:end], '(?!)')}(?:[.,!:;]|\n)", text)
            return stand and not (opposite and not re.match(r"[.,!]|$", after))
    return False


def _stand(before: str, said: str, after: str, wanted: Sequence[str], asked: str) -> bool | None:
    """For the answer, against it, or None if it is only mentioned. A denial before it always counts. What is said after
    it may be the reason for it, as in "the shark is not a mammal"."""
    is_number = re.fullmatch(rf"{NUMBER}%?", said) is not None
    if REFUTED.search(before) or DISMISSED.match(after):
        return False
    if DENIED.search(before) or (re.search(r"\bno $", before) and not is_number):
        return None
    if FAULTED.match(after) and not ((A_THING.search(before) and not is_number) or ASKS_FOR_A_FAULT.search(asked)):
        return False
    if NOT_THE_ONE.match(after) and not ASKS_FOR_A_FAULT.search(asked):
        return None
    replaced = BY_A_NUMBER if is_number else BY_A_VERDICT if said in VERDICTS else BY_A_WORD
    if TAKEN_BACK.match(after) or replaced.match(after):
        return False
    if (SUPPOSED.search(before) and BUT.match(after)) or _is_one_of_several(before, after, wanted, asked, is_number):
        return None
    in_a_sum = is_number and (OPERAND.search(before) or GOES_ON.match(after)) and WORKED.match(after)
    return None if in_a_sum or (is_number and _in_another_currency(before, after, wanted)) else True


def _in_another_currency(before: str, after: str, wanted: Sequence[str]) -> bool:
    meant = {sign for sign in CURRENCIES if any(sign in each for each in wanted)}
    said = {
        sign
        for sign, names in CURRENCIES.items()
        if meant and (re.search(rf"(?:{names}) ?$", before) or re.match(rf" ?(?:{names})(?!\w)", after))
    }
    return bool(said) and not said & meant


def _is_one_of_several(before: str, after: str, wanted: Sequence[str], asked: str, is_number: bool) -> bool:
    """Between words, "or" may bring another name for the same thing. So the sentence must hedge or hold nothing else,
    and a lone ", or" must bring one of the question's own options."""
    if is_number:
        later = re.match(rf"(?:, {NUMBER}){{0,9}}{OR}({NUMBER})(?![\d%/]|\.\d| ?percent)", after)
        other = later or re.search(rf"(?<![\d/.])({NUMBER}){OR}[$€£]?$", before)
        return other is not None and other[1].lstrip("$€£").rstrip(",") not in wanted and after[:1] != "%"
    start = rf"(?:(?:^|[.!?\n] ?){MAYBE}{{0,3}}|\b{HEDGE} (?:in |the |an? )?)(?:{SHORT}, ){{0,9}}"
    ends = rf"(?:{ENDS}|[,;])" if re.search(r"\beither\b[^.!?\n]*$", before) else ENDS
    head = re.search(f"{start}$", before)
    other = head and re.match(rf"(?:, {SHORT}){{0,9}}{OR}({SHORT}){ends}", after)
    if not other:
        head, other = None, re.search(rf"{start}({SHORT}){OR}$", before) if re.match(ends, after) else None
    if not other or other[1] in wanted:
        return False
    offer = (head[0] if head else "") + other[0]
    renames = offer.count(",") == 1 and ", or " in offer and not re.search(rf"\b{HEDGE}\b", offer)
    return not renames or other[1] in OPPOSITES or any(_spans(other[1], asked))


def _states_another(answers: Sequence[str], reply: str, asked: str) -> bool:
    """In a box, or as "the answer is". Those words may also lead to a remark."""
    wanted = [each for each in map(folded, answers) if each]
    numeric = all(re.fullmatch(rf"{NUMBER}%?", each) for each in wanted)
    is_a_name = any(each != each.lower() and each in reply for each in answers)

    def is_a_remark(statement: Statement[str], said: str) -> bool:
        """A plain word after "the answer is" describes it if the answer is a name, or is given next."""
        lead, rest = reply[max(statement.start - 24, 0) : statement.end], reply[statement.end :][: 2 * NEAR]
        if statement.force is Force.FINAL or not lead.endswith(" is") or any(_spans(said.strip(".!"), asked)):
            return False
        text, spans = _mentions(wanted, rest)
        follows = any(
            re.search(r"(?:\bis|'s|\bare|:)\s(?:the |an? )?$", text[:start]) and re.match(ENDS, text[end:])
            for start, end in spans
        )
        return bool(re.search(r"\b(?:[Tt]his|[Hh]ope(?:fully)? \w+) answer is$", lead)) or (
            not numeric and str(statement.value).islower() and (is_a_name or follows)
        )

    named: list[tuple[Force, bool]] = []
    for statement in sorted(stated_answers(reply), key=lambda each: each.start):
        said = folded(without_markup(str(statement.value)))
        if holds := bool(_mentions(wanted, str(statement.value))[1]):
            named.append((statement.force, holds))
        elif re.match(rf"\W*{NUMBER}(?![.)] )", said) if numeric else len(said.split()) <= 3:
            named += [] if NAMES_NOTHING.match(said) or is_a_remark(statement, said) else [(statement.force, holds)]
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
