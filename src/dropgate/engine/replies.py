"""Reading a model's reply."""

import zlib

from dropgate.engine.client import Completion

THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
TAIL_CHARACTERS = 2000


def split_thinking(completion: Completion) -> tuple[str, str]:
    """The thinking and the answer: as the server's parser split them, else at the tags."""
    text = completion.text
    if completion.reasoning:
        return completion.reasoning, text.lstrip()
    for opening, closing in THINK_TAGS:
        if closing in text:
            thinking, _, answer = text.rpartition(closing)
            return thinking, answer.lstrip()
        if text.lstrip().startswith(opening):
            return text, ""
    return "", text


def is_degenerate(text: str) -> bool:
    """Ends in a loop. Prose compresses to about half its size; a loop to almost nothing."""
    tail = text[-TAIL_CHARACTERS:].encode("utf-8", "replace")
    return len(tail) >= 24 and len(zlib.compress(tail)) - 11 < 0.12 * len(tail)
