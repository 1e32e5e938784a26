"""Checks on rendered prompts."""

from collections.abc import Iterator

from dropgate.findings import Finding, block
from dropgate.template import conversations as c
from dropgate.template.rendering import Rendering


def check_template(rendering: Rendering) -> Iterator[Finding]:
    if rendering.runaway:
        yield block("template-runaway", f"The chat template was stopped: {rendering.runaway}.")
    elif rendering.tokenizer_error:
        yield block("tokenizer-broken", f"The tokenizer does not load: {rendering.tokenizer_error}.")
    elif rendering.origin:
        render = rendering.renders["follow-up"]
        if render.error:
            yield block("template-error", f"The chat template fails on an ordinary conversation: {render.error}.")
        elif not all(turn in render.text for turn in (c.QUESTION, c.ANSWER, c.FOLLOW_UP)):
            yield block("turn-dropped", "The chat template loses a turn.", evidence=render.text)
