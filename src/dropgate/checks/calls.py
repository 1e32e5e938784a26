"""Does a past tool call reach the model as the model made it, and can it go on from there?"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from dropgate.findings import Finding, block, some, warn
from dropgate.template import conversations as c
from dropgate.template.facts import RenderedTemplate, marked

AS_JSON = re.compile(rf'\{{\s*"{c.PARAMETER}"\s*:\s*"{c.ARGUMENT}"\s*\}}')
VALUES = ("7351", "-2.625", "zqfirst", "8462", "zqinner", "zqdeep")
FALSY = {"false": r"zqno\b(?:(?!zq).){0,200}[Ff]alse", "0": r"zqzero(?:(?!zq).){0,200}\b0\b"}


def typed_arguments(facts: RenderedTemplate) -> Iterator[Finding]:
    """A template that writes calls as JSON must go on doing so. Other notations are their vendor's own: `True` may
    be meant, and only what is lost counts."""
    name, fix = "typed arguments", facts.mend("print the arguments with tojson")
    text = facts.between(name, c.QUESTION) or ""
    lost = [value for value in VALUES if value not in text]
    lost += [value for value, pattern in FALSY.items() if not re.search(pattern, text, re.DOTALL)]
    if facts.error(name):
        yield block(
            "tool-arguments", f"The template fails on arguments that are not strings: {facts.error(name)}.", fix
        )
    elif lost:
        yield block("tool-arguments", f"A past call loses the values {some(lost)}.", fix, facts.shown(name, c.ARGUMENT))
    elif absent := [f"{key} ({json.dumps(value)})" for key, value in c.TYPED.items() if key not in text]:
        message, shown = f"A past call loses the arguments {some(absent)}.", facts.shown(name, c.ARGUMENT)
        # To leave out a null is nearly to mean it.
        yield (
            warn("tool-arguments", message, fix, shown)
            if absent == ["zqnothing (null)"]
            else block("tool-arguments", message, fix, shown)
        )
    elif _writes_json(facts) and not _holds_json(text, c.TYPED):
        message = "A past call is written as JSON, but its booleans, nulls, numbers or nested values are not."
        yield block("tool-arguments", message, fix, facts.shown(name, c.ARGUMENT))


def quoted_arguments(facts: RenderedTemplate) -> Iterator[Finding]:
    name, value = "quoted arguments", c.QUOTED[c.PARAMETER]
    text, fix = facts.between(name, c.QUESTION) or "", facts.mend("print strings with tojson")
    message = "A string argument with quotes, a backslash and a line break does not survive in a past call."
    if _writes_json(facts):
        if not _holds_json(text, c.QUOTED):
            yield block("tool-arguments", message, fix, facts.error(name) or facts.shown(name, "zqsay"))
        return
    escaped = (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value))
    between_quotes = re.search(rf"""[=:(]\s*["']{re.escape(value)}["']""", text)
    if between_quotes or not (value in text or any(form[1:-1] in text for form in escaped)):
        yield warn("tool-arguments", message, fix, facts.error(name) or facts.shown(name, "zqsay"))


def several_calls(facts: RenderedTemplate) -> Iterator[Finding]:
    wanted = (c.ARGUMENT, c.SECOND_ARGUMENT, c.RESULT, c.SECOND_RESULT)
    fix = "Clients must set parallel_tool_calls to false."
    if error := facts.error("two calls"):
        yield warn("parallel-calls", f"The template fails on two calls in one turn ({error}).", fix)
    elif not all(sentinel in facts.text("two calls") for sentinel in wanted):
        message = "Of two calls in one turn, a call or a result is silently left out."
        yield warn("parallel-calls", message, fix, facts.shown("two calls", c.ARGUMENT))
    name, fix = "a call after a result", facts.mend("render every call and result")
    if error := facts.error(name):
        yield block("tool-history-dropped", f"The template fails on a call that follows a result: {error}.", fix)
    elif not all(sentinel in facts.text(name) for sentinel in wanted):
        message = "Of two calls in a row, a call or a result is left out."
        yield block("tool-history-dropped", message, fix, facts.shown(name, c.QUESTION))


def tools_stay(facts: RenderedTemplate) -> Iterator[Finding]:
    for name in ("tool result", "two calls", "a call after a result", "a question after a result"):
        text = facts.text(name)
        if c.DESCRIPTION in facts.text("tools") and not facts.error(name) and c.DESCRIPTION not in text:
            message = f"The tools are gone from the prompt once a result has come ({name}), so no call can follow."
            yield block(
                "tools-ignored", message, facts.mend("render `tools` whatever the last turn is"), marked(text, 0)
            )
            return


def _writes_json(facts: RenderedTemplate) -> bool:
    return AS_JSON.search(facts.between("tool result", c.QUESTION) or "") is not None


def _holds_json(text: str, arguments: object) -> bool:
    for opening in list(re.finditer(r'\{\s*"zq', text))[:20]:
        with suppress(ValueError, RecursionError):
            found = json.JSONDecoder().raw_decode(text, opening.start())[0]
            if json.dumps(found, sort_keys=True) == json.dumps(arguments, sort_keys=True):
                return True
    return False


CHECKS = (typed_arguments, quoted_arguments, several_calls, tools_stay)
