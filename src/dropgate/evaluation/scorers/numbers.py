"""The number that a reply gives: the boxed or stated one, else the last."""

import re
from collections.abc import Iterator
from fractions import Fraction
from unicodedata import normalize

from dropgate.evaluation.scorers.statements import (
    ADMISSION,
    CORRECTION,
    DOUBT,
    Force,
    Statement,
    boxes,
    cues,
    first_sentence,
    found,
    standing,
    without_markup,
)

NUMBER = re.compile(
    r"(?<![A-Za-z\d_.^])(?P<minus>(?<![)%])-[$€£]?)?"
    r"(?:(?P<grouped>[1-9]\d{0,2}(?:[, ]\d{3}){1,9}(?!\d)(?:\.\d{1,30})?)"
    r"|(?P<comma>(?<!\d,)\d{1,9},\d{1,2}(?!,?\d))"
    r"|(?P<digits>\d{1,60}(?:\.\d{1,30})?|\.\d{1,30}))"
    r"(?:/(?P<over>[1-9]\d{0,30})(?![/\d])"
    r"|(?:[eE]| ?[x*\u00d7] ?10\^)(?P<power>[-+]?\d{1,2})(?!\d)"
    r"| (?P<scale>thousand|million|billion)\b)?"
)
SCALES = {"thousand": 3, "million": 6, "billion": 9}
WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
WORDS += "thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty".split()  # noqa: SIM905
LEAD = re.compile(r"(?:[\s$€£~\u2248\"']|about|approximately|roughly|exactly|actually|therefore|thus|[a-z] ?=){0,8}")
FORMULA = re.compile(r"[\\<>\u2264\u2265\u03c0\u221a]|\d(?:[!^]|[xyn]\b)")
GOES_ON = re.compile(
    r"(?: ?[a-z%]{1,12})? ?(?:[-+*/=x\u00d7\u00f7]|\\times|\\cdot|\\div) ?[$(]?\d"
    r"|\^|! ?=| ?(?:\\sqrt|\\pi|[\u03c0\u221a])"
)
ANOTHER = re.compile(r",? or (?:maybe |perhaps |possibly )?\$?")
REDOES = re.compile(r"\bre-?(?:calcul|comput|do)", re.IGNORECASE)
REMARK = re.compile(
    r"\n\W{0,6}(?:(?:Verification|Check|Double-check|Note)\W{0,3}[:\n]"
    r"|(?:To|Let's|Let me) (?:verify|double-check|check))"
)
ASIDE = re.compile(r"(?<=[\w%.] )\([^()]{0,300}\)(?=[.\s]*$)| for (?:the|all|these|those) \d+ [a-z ]{1,30}(?=[.\s]*$)")
PRICE_FOR = re.compile(r"([$€£][\d.,]{1,20}) for \d+ [a-z ]{1,30}(?=[.\s]*$)")
DENIED = re.compile(r"\b(?:not|n't|rather than|instead of) [$€£]?$")
CONCLUDES = re.compile(
    r"\b(?:so|therefore|thus|hence|total|altogether|in all|finally|leaves|leaving)\b|=", re.IGNORECASE
)
RAISED = str.maketrans("\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b", "0123456789-")
Said = Fraction | str
"""Text is LaTeX that has to be worked out."""


def as_number(text: str) -> Fraction | None:
    """Of text that is a number and nothing else."""
    number = NUMBER.fullmatch(_typed(text).strip().strip("$€£% "))
    return _value(number) if number else None


def with_points(reply: str) -> str:
    """Read as by one who writes 1.234,5."""
    numeral = r"(?<![\d.,])(?:[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?|\d+,\d+)(?![.,]?\d)"
    return re.sub(numeral, lambda each: each[0].replace(".", "").replace(",", "."), reply.replace("{,}", ","))


def given(reply: str) -> Said | None:
    if (stated := standing(reply, _statements(reply))) is None:
        return _unstated(before_remarks(reply))
    rest = reply[stated.end : stated.end + 2000]
    if correction := ADMISSION.search(rest) or DOUBT.search(rest):
        after = rest[correction.end() :]
        if (at_once := re.match(r"\W{0,3}(?:it is|it's|it should be|make that) ", after)) and (
            value := _leading(_typed(after[at_once.end() :]))
        ) is not None:
            return value
        # A check that comes out the same is no correction.
        confirmed = any(_value(number) == stated.value for number in NUMBER.finditer(_typed(after)))
        if correction.re is ADMISSION or (REDOES.search(rest) and not confirmed):
            return stated.value if (value := _unstated(after)) is None else value
    return stated.value


def _statements(reply: str) -> Iterator[Statement[Said]]:
    for box in boxes(reply):
        text = _typed(str(box.value)).rpartition("=")[2]
        alone = len(numbers := list(NUMBER.finditer(text))) == 1 and not FORMULA.search(text)
        if alone or re.search(r"\d", text):
            several = None if " or " in text else box.value
            yield Statement(box.start, box.end, box.force, _value(numbers[0]) if alone else several)
    for mark in found(r"(?m)^#### ?(\S+) *$", reply):  # GSM8K's examples end so.
        if (value := as_number(mark[1])) is not None:
            yield Statement(mark.start(), mark.end(), Force.FINAL, value)
    for cue in cues(reply):
        sentence, rest = first_sentence(re.sub(r"^(?:\\[\[(]|[$\s])+", "", str(cue.value)))
        text = _typed(sentence)
        if "\\boxed" in sentence or (re.fullmatch(r"\W*1[.)]", sentence) and re.search(r"\n\W*2[.)] ", rest)):
            continue
        # "Answer:" may also head the working.
        heads = cue.force is Force.STATED and reply[cue.end - 1] in ":r"
        heads = heads and bool(re.search(r"\d", rest.split("\n\n")[0]) or (cue.start <= 4 and rest.strip()))
        if heads and len(text.split()) > 4 and CONCLUDES.search(rest.split("\n\n")[0]):
            continue
        if (value := _leading(text)) is not None:
            first = NUMBER.search(text)
            more = first and ANOTHER.match(text, first.end())
            hedged = more and _leading(text[more.end() :]) not in (None, value)
            yield Statement(cue.start, cue.end, cue.force, None if hedged else value)
        elif (
            "=" not in text
            and FORMULA.search(text)
            and re.search(r"\d", text)
            and not re.search(r"(?<![\\a-z])[a-z]{3}", text)
        ):
            yield Statement(cue.start, cue.end, cue.force, sentence.strip(" $*.").removesuffix("\\)"))
        elif not heads and (value := _unstated(sentence)) is not None:
            yield Statement(cue.start, cue.end, cue.force, value)


def _leading(text: str) -> Fraction | None:
    start = lead.end() if (lead := LEAD.match(text)) else 0
    if number := NUMBER.match(text, start):
        return None if GOES_ON.match(text, number.end()) else _value(number)
    word = re.match(r"([a-z]+)(?:[.,!]|$)", text[start:].lower())
    return Fraction(WORDS.index(word[1])) if word and word[1] in WORDS else None


def before_remarks(reply: str) -> str:
    """Without a closing check or note, or the explanation of a bare number."""
    first, _, rest = reply.strip().partition("\n")
    if as_number(first.rstrip(". \r")) is not None and re.match(
        r"\s*\W{0,4}(?:Explanation|Because|Here|Working)", rest
    ):
        return first
    if re.fullmatch(r"\*\*[^*]+\*\*", first.strip()) and as_number(first) is not None and not CORRECTION.search(rest):
        return first
    remark = next(reversed(found(REMARK, reply)), None)
    if remark and re.search(r"\d", reply[: remark.start()]):
        tail = reply[remark.start() :].strip()
        if "\n\n" not in tail.partition("\n")[2].strip() and not CORRECTION.search(tail):
            return reply[: remark.start()]
    return reply


def _unstated(reply: str) -> Fraction | None:
    """The last in bold, unless the working goes on after it. Else the last that is neither denied nor an aside."""
    for bold in reversed(found(r"\*\*([^*\n]{1,200})\*\*", reply)):
        heading = re.match(r"(?:Step|Part|Case|Day|Week|Year) \d|\d+[.)] |.*:$", bold[1])
        if not heading and len(numbers := list(NUMBER.finditer(_typed(bold[1])))) == 1:
            rest = re.sub(r"\([^()]{0,300}\)", "", reply[bold.end() :])
            if not (re.search(r"\d", rest) and (CONCLUDES.search(rest) or CORRECTION.search(rest))):
                return _value(numbers[0])
            break
    text = _typed(reply)
    for part in (PRICE_FOR.sub(r"\1", ASIDE.sub("", text)), text):
        for number in reversed(found(NUMBER, part)):
            if not DENIED.search(part[max(number.start() - 16, 0) : number.start()]):
                return _value(number)
    return _leading(text.strip())


def _typed(text: str) -> str:
    """As a number would be typed on a plain keyboard."""
    text = re.sub("[\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b]+", lambda run: "^" + run[0].translate(RAISED), text)
    text = re.sub(r"(?<=\d)(?:\{,\}|,?\\[,!;: ] ?|[\u00a0\u2009\u202f'\u2019])(?=\d{3}(?!\d))", ",", text)
    text = re.sub(
        "[\u00bc-\u00be\u2153-\u215e]", lambda part: " " + normalize("NFKC", part[0]).replace("\u2044", "/"), text
    )
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", re.sub("[\u2212\u2013]", "-", text))
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(
        r"(?<![\d./,])(\d{1,9}) {1,2}(\d{1,2})/(\d{1,3})\b",
        lambda mixed: f"{int(mixed[1]) * int(mixed[3]) + int(mixed[2])}/{mixed[3]}",
        text,
    )
    text = re.sub(r"\^\{(-?\d+)\}", r"^\1", re.sub(r"\\times(?= ?10\^)", "x", text))
    return without_markup(re.sub(r"\\[,!;: ]|\^\{?\\circ\}?", " ", text))


def _value(number: re.Match[str]) -> Fraction:
    digits = re.sub("[, ]", "", number["grouped"] or "") or (number["comma"] or number["digits"]).replace(",", ".")
    power = int(number["power"] or SCALES.get(number["scale"], 0))
    return (-1 if number["minus"] else 1) * Fraction(digits) * Fraction(10) ** power / int(number["over"] or 1)
