"""Reading a model's reply."""

import re
import zlib

from dropgate.engine.client.responses import Completion
from dropgate.template.thinking import CLOSING, OPENING

TAIL_CHARACTERS = 2000


def split_thinking(completion: Completion) -> tuple[str, str]:
    """The thinking and the answer: as the server's parser split them, else at the markers."""
    text = completion.text
    if completion.reasoning:
        return completion.reasoning, text.lstrip()
    closings, opening = list(CLOSING.finditer(text)), OPENING.search(text)
    # A <reasoning> section in the middle of an answer is a form that the prompt asked for.
    a_section = (
        opening and text[: opening.start()].strip() and not re.search(r"think(?!ing)", opening[0], re.IGNORECASE)
    )
    if closings and not a_section:
        return text[: closings[-1].start()], text[closings[-1].end() :].lstrip()
    return (text, "") if OPENING.match(text.lstrip()) else ("", text)


def is_degenerate(text: str) -> bool:
    """Ends in a loop. Prose compresses to about half its size; a loop to almost nothing."""
    tail = text[-TAIL_CHARACTERS:].encode("utf-8", "replace")
    return len(tail) >= 24 and len(zlib.compress(tail)) - 11 < 0.12 * len(tail)
