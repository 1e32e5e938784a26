"""The checks on a template and its tokenizer, in one table."""

from collections.abc import Callable, Iterator

from dropgate.checks import tokens, tools, turns
from dropgate.findings import Finding, block, warn
from dropgate.template.facts import RenderedTemplate, marked
from dropgate.template.parsers import opens_thinking

Check = Callable[[RenderedTemplate], Iterator[Finding]]


def open_think_tag(facts: RenderedTemplate) -> Iterator[Finding]:
    prompt = facts.text("user")
    if opens_thinking(prompt):
        message = "The prompt ends in an open think tag, so replies hold only the closing one."
        fix = "Serve it with a --reasoning-parser that expects that; a triage picks one and proves it."
        yield warn("think-tag-open", message, fix, marked(prompt[-200:], len(prompt[-200:])))


TOKENIZER_CHECKS: tuple[Check, ...] = (tokens.tokenizer_sound, tokens.ids_in_range)
CHAT_CHECKS: tuple[Check, ...] = (
    turns.parts_arrive,
    turns.system_arrives,
    turns.turns_arrive,
    turns.content_unchanged,
    turns.generation_prompt,
    turns.limits,
    turns.copies_agree,
    turns.date_free,
    tokens.one_bos,
    tokens.turn_stops,
    tokens.markers_are_tokens,
    tools.tools,
    open_think_tag,
)


def check_template(facts: RenderedTemplate, *, chat: bool = True) -> list[Finding]:
    rendering = facts.rendering
    if rendering.runaway:
        return [block("template-runaway", f"The chat template was stopped: {rendering.runaway}.", "Do not serve it.")]
    if rendering.config_at_fault:
        message = f"transformers refuses config.json: {rendering.tokenizer_error}."
        return [block("bad-config", message, "Mend that value in config.json, or restore the file.")]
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
    return findings + (list(turns.renders(facts)) or [finding for check in CHAT_CHECKS for finding in check(facts)])
