"""The checks on a template and its tokenizer, in one table."""

from collections.abc import Callable, Iterator

from dropgate.findings import Finding, block, warn
from dropgate.template import token_checks, tool_checks, turn_checks
from dropgate.template.facts import Facts, marked
from dropgate.template.parsers import opens_thinking

Check = Callable[[Facts], Iterator[Finding]]


def open_think_tag(facts: Facts) -> Iterator[Finding]:
    prompt = facts.text("user")
    if opens_thinking(prompt):
        message = "The prompt ends in an open think tag, so replies hold only the closing one."
        fix = "Serve it with a --reasoning-parser that expects that; a triage picks one and proves it."
        yield warn("think-tag-open", message, fix, marked(prompt[-200:], len(prompt[-200:])))


TOKENIZER_CHECKS: tuple[Check, ...] = (token_checks.tokenizer_sound, token_checks.ids_in_range)
CHAT_CHECKS: tuple[Check, ...] = (
    turn_checks.parts_arrive,
    turn_checks.system_arrives,
    turn_checks.turns_arrive,
    turn_checks.content_unchanged,
    turn_checks.generation_prompt,
    turn_checks.limits,
    turn_checks.copies_agree,
    turn_checks.date_free,
    token_checks.one_bos,
    token_checks.turn_stops,
    token_checks.markers_are_tokens,
    tool_checks.tools,
    open_think_tag,
)


def check_template(facts: Facts, *, chat: bool = True) -> list[Finding]:
    rendering = facts.rendering
    if rendering.runaway:
        return [block("template-runaway", f"The chat template was stopped: {rendering.runaway}.", "Do not serve it.")]
    if rendering.tokenizer_error:
        fix = "Restore the tokenizer's files from the original model."
        return [block("tokenizer-broken", f"The tokenizer does not load: {rendering.tokenizer_error}.", fix)]
    findings = [finding for check in TOKENIZER_CHECKS for finding in check(facts)]
    if not chat:
        return findings
    if rendering.origin is None:
        fix = "Pass one with --vllm-arg=--chat-template=FILE. For a base model, pass --base."
        return [*findings, block("no-chat-template", "There is no chat template, so vLLM would refuse to chat.", fix)]
    # When ordinary conversations do not render, every other check would only repeat that.
    return findings + (
        list(turn_checks.renders(facts)) or [finding for check in CHAT_CHECKS for finding in check(facts)]
    )
