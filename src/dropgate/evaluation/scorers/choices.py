"""The option that a reply chooses."""

import re
from collections.abc import Iterator, Mapping

from dropgate.evaluation.scorers.statements import (
    ADMISSION,
    NOT_MEANT,
    Force,
    Statement,
    boxes,
    cues,
    found,
    standing,
    without_markup,
)
from dropgate.evaluation.scorers.words import plain

OPTION = re.compile(r"^[ \t*-]{0,4}\(?([A-J])[.):\]]\**[ \t]+(\S.*)$", re.MULTILINE)
FILLER = (
    r"(?i:(?:therefore|thus|then|clearly|actually|indeed|most likely|likely|probably|still|the|option|choice|letter)"
    r"[,:]? ){0,4}"
)
LEADING = re.compile(
    rf"[\s$\"'\u201c}}]{{0,6}}{FILLER}"
    r"(?:[(\[]\s?(?P<bracketed>[A-J]|[b-j]|a(?!\)[\s\S]{0,300}\(b\)))\s?[)\]]"
    # A and I are words too, and any of them may be a symbol in a formula.
    r"|\(?(?P<bare>[A-J](?=[.,;:!)$\"\u201d\u3002](?!\w)|[\u4e00-\u9fff\uff0c]|[ \t]*(?:\n|$)"
    r"| [-\u2013\u2014(]| (?:because|since|as|or|and)\b|/[A-J]\b)"
    r"|[B-HJ](?= [^\W\d])|[a-j](?=[.)]?[ \t]*(?:\n|$))))"
)
ANOTHER = re.compile(r"\)?(?:,? (?:or|and|and/or) |, ?|/)(?:option )?(?:\([A-J]\)|[A-J]\b(?! [a-z]|'))(?! is\b)")
OR_ANOTHER = re.compile(r"[.)]? [^.\n()]{1,60} or (?:\([A-J]\)|[A-J][.)] )")
IMPLYING = re.compile(
    r"(?:\b(?:is|be|it's|choose|select|pick|go with|I think|I'd say"
    r"|corresponds to|matches|closest to)|\b(?:option|choice) ?(?=:))"
    r"(?=[:\s$*_]{1,8}(?:[Oo]ption |[Cc]hoice )?\**\(?[A-J]\b)"
)
NAMED = re.compile(r"\b(?:correct|right|best|closest)\b[^.\n]{0,12}\b(?:option|choice|letter)\W{0,3}$", re.IGNORECASE)
CALLED_RIGHT = re.compile(
    r"(?:\(|[Oo]ption |[Cc]hoice |\*\*|^)([A-J])[)*]{0,3} is "
    r"(?:the )?(?:(?:most )?(?:correct|right|best|closest)|answer)\b",
    re.MULTILINE,
)
MENTION = re.compile(
    r"\b(?:[Oo]ption|[Cc]hoice) \(?(?P<option>[A-J])\b"
    r"|(?<!\w)\((?P<bracketed>[A-H])\)|\b(?P<listed>[A-J])[.)] "
)
AGAINST = re.compile(r"\b(?:not|no|if|or|and|incorrect|wrong|eliminat\w+|rules? out)\b|n't", re.IGNORECASE)
DISMISSED = re.compile(r"[^.\n]{0,40}\b(?:is|are)(?:n't| not| incorrect| wrong)\b")


def options_in(prompt: str) -> dict[str, str]:
    """The last list in it, since examples come before the question."""
    options: dict[str, str] = {}
    for letter, text in OPTION.findall(prompt):
        options = ({} if letter == "A" else options) | {letter: _bare(text)}
    return options


def chosen(reply: str, options: Mapping[str, str]) -> str | None:
    reply = reply.replace("\r\n", "\n")
    stated = standing(reply, _statements(reply, options))
    return stated.value if stated else _only_one_named(reply, options)


def _only_one_named(reply: str, options: Mapping[str, str]) -> str | None:
    """A reply that speaks of one option alone, and not against it, has chosen that."""
    if len(bold := {_with_text(each[1], options) for each in found(r"\*\*([^*\n]{1,300})\*\*", reply)} - {None}) == 1:
        return bold.pop()
    text = without_markup(reply)
    named = [
        m for m in found(MENTION, text) if not m["listed"] or _goes_on_with(text[m.end() :], options.get(m["listed"]))
    ]
    letters = {mention["option"] or mention["bracketed"] or mention["listed"] for mention in named}
    around = " ".join(text[max(mention.start() - 30, 0) : mention.end() + 30] for mention in named)
    return letters.pop() if len(letters) == 1 and not AGAINST.search(around) else None


def _goes_on_with(text: str, option: str | None) -> bool:
    return bool(option and _bare(text[:600]).startswith(option[:20]))


def _statements(reply: str, options: Mapping[str, str]) -> Iterator[Statement[str]]:
    whole = Statement(0, 0, Force.IMPLIED, "" if len(OPTION.findall(reply)) > 1 else reply.strip()[:600])
    for each in (whole, *boxes(reply), *cues(reply), *_implied(reply)):
        if _begins_a_list(text := without_markup(each.value or "")):
            continue
        if lead := LEADING.match(text):
            hedged = ANOTHER.match(text, lead.end()) or OR_ANOTHER.match(text, lead.end())
            if each.force > Force.IMPLIED or not DISMISSED.match(text, lead.end() + 1, lead.end() + 14):
                letter = None if hedged else (lead["bracketed"] or lead["bare"]).upper()
                yield Statement(each.start, each.end, each.force, letter)
        elif (
            letter := _with_text(text.partition("\n")[0], options)
            or (each.force > Force.IMPLIED and _with_text(re.split(r"[,.;] | because | since ", text)[0], options))
            or None
        ):
            yield Statement(each.start, each.end, each.force, letter)
    for called in found(CALLED_RIGHT, reply):
        yield Statement(called.start(), called.end(), Force.IMPLIED, called[1])


def _implied(reply: str) -> Iterator[Statement[str]]:
    for verb in found(IMPLYING, reply):
        following = reply[verb.end() : verb.end() + 600].lstrip(": \n")
        if not NOT_MEANT.search(reply[max(verb.start() - 60, 0) : verb.start()].removesuffix("answer ")):
            named = NAMED.search(reply[max(verb.start() - 40, 0) : verb.start()] + verb[0].removesuffix("is"))
            yield Statement(verb.start(), verb.end(), Force.STATED if named else Force.IMPLIED, following)
    for admission in found(ADMISSION, reply)[-1:]:  # "It is A. Wait, no. Venus is hotter. B."
        if last := re.compile(r"(?<=[.,:] )\**\(?([A-J])\)?\**\.?\s*$").search(reply, admission.end()):
            yield Statement(last.start(), last.end(), Force.IMPLIED, last[1])
    # An option's line counts when it stands alone, and not as one of a list that the reply goes through.
    lines = list(re.finditer(r"^[ *]{0,4}\(?([A-J])(?:[.)]|\**$).*$", reply, re.MULTILINE))
    if len({line[1] for line in lines}) == 1:
        yield Statement(lines[-1].start(), lines[-1].end(), Force.IMPLIED, lines[-1][0].strip())
    bold = list(re.finditer(r"\*\*(?:[Oo]ption )?\(?([A-J])(?:[.):][^*\n]{0,300})?\*\*", reply))
    if len({each[1] for each in bold}) == 1:
        yield Statement(bold[-1].start(), bold[-1].end(), Force.IMPLIED, bold[-1][1])


def _begins_a_list(text: str) -> bool:
    lines = [line for line in text.split("\n") if line.strip()][:2]
    return len(lines) == 2 and all(map(OPTION.match, lines))


def _with_text(said: str, options: Mapping[str, str]) -> str | None:
    letters = [letter for letter, text in options.items() if text and text == _bare(said)]
    return letters[0] if len(letters) == 1 else None


def _bare(text: str) -> str:
    return plain(text.replace("$", ""))
