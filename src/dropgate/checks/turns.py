"""Does what people write reach the model, and is the model then asked to answer?"""

import re
from collections.abc import Iterator

from dropgate.findings import Finding, block, warn
from dropgate.template import conversations as c
from dropgate.template.facts import RenderedTemplate, marked, shared_start
from dropgate.template.thinking import CLOSING, OPENING

ROLE = re.compile(r"assistant|model|bot|response|gpt|\bai\b|助手", re.IGNORECASE)
THINKING = re.compile(rf"{OPENING.pattern}|{CLOSING.pattern}|\s+", re.IGNORECASE)
PART_REPR = re.compile(r"""['"]type['"]: ?['"]text['"]""")
DATE = re.compile(r"(today|current date|date is)[^\n]{0,24}\b20\d\d", re.IGNORECASE)
ESSENTIAL = ("user", "follow-up", "many turns", "long", "foreign")


def renders(facts: RenderedTemplate) -> Iterator[Finding]:
    if name := next((name for name in ESSENTIAL if facts.error(name)), None):
        message = f"The chat template fails on an ordinary conversation ({name}): {facts.error(name)}."
        yield block("template-error", message, facts.mend("mend that"))


def limits(facts: RenderedTemplate) -> Iterator[Finding]:
    if facts.rendering.tools_only:
        message = "The template renders only when it is given tools."
        yield warn("tools-only-template", message, "Ship it under the name tool_use, beside a default template.")
    shapes = {
        "system": "a system message",
        "later system": "a system message after the first turn",
        "two user turns": "two user turns in a row",
        "empty": "an empty turn",
    }
    failing = [name for name in shapes if facts.error(name) and not (name == "later system" and facts.error("system"))]
    for name in failing:
        fix = "Clients must not send that; such requests get an error."
        if facts.rendering.renders[name].deliberate:
            yield warn("template-refuses", f"The template refuses {shapes[name]} ({facts.error(name)}).", fix)
        else:
            yield warn("template-crashes", f"The template crashes on {shapes[name]} ({facts.error(name)}).", fix)


def system_arrives(facts: RenderedTemplate) -> Iterator[Finding]:
    for name in ("system", "system and follow-up"):
        if not facts.error(name) and c.SYSTEM not in facts.text(name):
            message = f"The system message ({c.SYSTEM!r}) is silently left out of the prompt."
            yield block("system-dropped", message, facts.mend("render the system role"), facts.shown(name))
            return
    if not facts.error("later system") and c.LATER_SYSTEM not in facts.text("later system"):
        message = "A system message after the first turn is silently left out."
        yield warn("later-system-dropped", message, "Send system text first.", facts.shown("later system", c.ANSWER))


def turns_arrive(facts: RenderedTemplate) -> Iterator[Finding]:
    expected = {"user": (c.QUESTION,), "follow-up": (c.QUESTION, c.ANSWER, c.FOLLOW_UP), "many turns": c.TURNS}
    if not facts.error("system and follow-up"):
        expected["system and follow-up"] = expected["follow-up"]
    for name, turns in expected.items():
        text = facts.text(name)
        for index, turn in enumerate(turns):
            before = turns[index - 1] if index else ""
            count = text.count(turn)
            if count != 1 or text.find(turn) < text.find(before):
                fault = "is left out" if count == 0 else f"appears {count} times" if count > 1 else "is out of order"
                message = (
                    f"Turn {index + 1} of {len(turns)} ({'assistant' if index % 2 else 'user'}, {turn!r}) {fault}."
                )
                fix = facts.mend("render each user and assistant turn once, in order")
                yield block("turn-dropped", message, fix, facts.shown(name, before))
                return


def content_unchanged(facts: RenderedTemplate) -> Iterator[Finding]:
    for name, content, what in (("long", c.LONG_TEXT, "A long message"), ("foreign", c.FOREIGN, "Non-ASCII or markup")):
        text = facts.text(name)
        if c.QUESTION in facts.text("user") and content not in text:
            start = max(text.find(content[:2]), 0)
            same = shared_start(text[start:], content)
            fix = facts.mend("print the content as it is")
            yield block(
                "content-altered", f"{what} does not reach the prompt as it was sent.", fix, marked(text, start + same)
            )


def parts_arrive(facts: RenderedTemplate) -> Iterator[Finding]:
    """Only in the format that vLLM detects: it joins parts into a string for templates that do not loop over them."""
    if facts.rendering.content_format == "string":
        return
    wanted = {"parts": (c.QUESTION, c.SECOND_PART, c.ANSWER, c.FOLLOW_UP), "system parts": (c.QUESTION,)}
    fix = "If the template takes strings, pass --vllm-arg=--chat-template-content-format=string. Else handle lists."
    for name, sentinels in wanted.items():
        text = facts.text(name)
        if facts.rendering.renders[name].deliberate:
            continue
        if repr_ := PART_REPR.search(text):
            yield block(
                "parts-mishandled",
                "A list of content parts is printed as Python text.",
                fix,
                marked(text, repr_.start()),
            )
        elif facts.error(name):
            yield block("parts-mishandled", f"vLLM sends content as lists, and {facts.error(name)}.", fix)
        elif lost := [sentinel for sentinel in sentinels if sentinel not in text]:
            yield block(
                "parts-mishandled", f"The content part {lost[0]!r} is left out.", fix, facts.shown(name, c.QUESTION)
            )
        else:
            continue
        return


def generation_prompt(facts: RenderedTemplate) -> Iterator[Finding]:
    """The prompt must end with the header that stands before an answer in a finished conversation."""
    header, ending = facts.between("follow-up", c.QUESTION, c.ANSWER), facts.between("user", c.QUESTION)
    without = facts.between("user, no generation prompt", c.QUESTION)
    if header is None or ending is None:
        return
    flag_adds_nothing = without is not None and without.startswith(ending)
    opens_answer = THINKING.sub("", ending).startswith(THINKING.sub("", header)) or ROLE.search(ending)
    if not opens_answer and (flag_adds_nothing or ROLE.search(header)):
        yield block(
            "no-generation-prompt",
            f"The prompt does not open the assistant's turn: it ends in {ending!r}, and answers follow {header!r}.",
            facts.mend("write that header when add_generation_prompt is set"),
            marked(facts.text("user"), len(facts.text("user"))),
        )
    elif without == ending and ROLE.search(ending):
        message = "The assistant's header is written even when add_generation_prompt is off."
        yield warn("generation-prompt-always", message, "Serving works; scoring and fine-tuning get a stray header.")


def copies_agree(facts: RenderedTemplate) -> Iterator[Finding]:
    for origin, prompt in facts.rendering.disagreeing_copies.items():
        message = f"The template in {origin} renders differently from the one in {facts.rendering.origin}, which wins."
        yield warn("template-copies-disagree", message, "Keep one copy.", prompt[:600])


def date_free(facts: RenderedTemplate) -> Iterator[Finding]:
    fix = "Fix the date with --default-chat-template-kwargs, where the template has a variable for it."
    if facts.rendering.reads_clock:
        yield warn("date-in-prompt", "The prompt holds today's date, so answers can change from day to day.", fix)
    elif date := DATE.search(facts.text("user")):
        yield warn(
            "date-in-prompt", "The prompt holds a date that will go stale.", fix, marked(date.string, date.start())
        )
