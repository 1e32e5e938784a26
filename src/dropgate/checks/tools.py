"""Does the template show the model its tools, its calls and their results? These block only where tools are needed."""

import re
from collections.abc import Iterator

from dropgate.checks import calls
from dropgate.checks.tokens import add_stop, closes_with_stop
from dropgate.findings import Finding, block, note, some, warn
from dropgate.template import conversations as c
from dropgate.template.facts import RenderedTemplate, marked

ENCODED_TWICE = re.compile(rf'\\"{c.PARAMETER}\\"')
PYTHON_REPR = re.compile(rf"\{{'{c.PARAMETER}': '{c.ARGUMENT}'\}}")


def tools(facts: RenderedTemplate) -> Iterator[Finding]:
    flaws = list(_definitions(facts)) or [
        *(list(_history(facts)) or [finding for check in calls.CHECKS for finding in check(facts)]),
        *_call_stops(facts),
        *_schemas(facts),
        *_other_callers(facts),
    ]
    if facts.needs_tools:
        yield from flaws
    elif blocking := [flaw for flaw in flaws if flaw.ends_run]:
        yield note(blocking[0].code, f"Tool calling will not work. {blocking[0].message}")


def _definitions(facts: RenderedTemplate) -> Iterator[Finding]:
    if not facts.rendering.tool_template:
        message = "vLLM skips the processor's template when a request has tools, and there is no other."
        yield block("no-chat-template", message, "Save the template as chat_template.jinja.")
        return
    for name in ("tools", *(() if facts.error("system") else ("tools and system",))):
        if facts.error(name):
            yield block(
                "tools-ignored",
                f"The template fails when it is given tools: {facts.error(name)}.",
                facts.mend("mend that"),
            )
            return
        if c.TOOL not in facts.text(name):
            with_system = " when there is a system message" * (name != "tools")
            fix = facts.mend("render the `tools` variable")
            yield block("tools-ignored", f"The tools are left out of the prompt{with_system}.", fix, facts.shown(name))
            return


def _history(facts: RenderedTemplate) -> Iterator[Finding]:
    text, error = facts.text("tool result"), facts.error("tool result")
    as_dict = facts.mend("take the arguments as a mapping and print them with tojson")
    if error:
        yield block("tool-arguments", f"The template fails on a past tool call: {error}.", as_dict)
    elif lost := [what for what, sentinel in (("call", c.ARGUMENT), ("result", c.RESULT)) if sentinel not in text]:
        fix = facts.mend("render tool_calls and the tool role")
        yield block(
            "tool-history-dropped", f"A past tool {lost[0]} is left out.", fix, facts.shown("tool result", c.QUESTION)
        )
    elif flaw := ENCODED_TWICE.search(text, text.find(c.QUESTION)) or PYTHON_REPR.search(text):
        yield block(
            "tool-arguments", "A past call's arguments are not printed as JSON.", as_dict, marked(text, flaw.start())
        )


def _call_stops(facts: RenderedTemplate) -> Iterator[Finding]:
    gap = facts.between("tool result", c.ARGUMENT, c.RESULT)
    if gap is not None and closes_with_stop(facts, gap, facts.between("tool call", c.ARGUMENT)) is False:
        ending = facts.controls_in(facts.between("tool call", c.ARGUMENT) or "") or facts.controls_in(gap)
        message = f"A tool call ends in {ending[-1]}, which is not a stop token, so the model would run on past it."
        yield block("tool-end-not-stop", message, add_stop(facts, ending[-1]), facts.shown("tool result", c.ARGUMENT))


def _schemas(facts: RenderedTemplate) -> Iterator[Finding]:
    if failing := [name for name in c.CONVERSATIONS if name.startswith("schema") and facts.error(name)]:
        message = f"The template fails on an ordinary tool {some(failing, 5)} ({facts.error(failing[0])})."
        yield warn("tool-schema", message, "Clients must keep to plain types with descriptions.")


def _other_callers(facts: RenderedTemplate) -> Iterator[Finding]:
    """vLLM parses arguments and replaces null content first. Other servers and training code may not."""
    if facts.error("tool result"):
        return
    if facts.error("string arguments") or ENCODED_TWICE.search(facts.text("string arguments")):
        yield note("tool-arguments-as-text", "Arguments given as a JSON string are mishandled; vLLM sends a mapping.")
    if facts.error("null content") or facts.text("null content").count("None") > facts.text("tool result").count(
        "None"
    ):
        problem = facts.error("null content") or "it prints None"
        yield warn(
            "null-content", f"A tool call with null content is mishandled ({problem}).", "vLLM sends it as empty."
        )
