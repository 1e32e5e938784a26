"""A rendering as the checks look at it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from dropgate.template.rendering import Rendering

MARK = "⟦here⟧"
SHOWN = 300


@dataclass(frozen=True)
class RenderedTemplate:
    rendering: Rendering
    needs_tools: bool = False
    stop_ids: frozenset[int] = frozenset()
    vocabulary: int | None = None

    def text(self, conversation: str) -> str:
        return self.rendering.renders[conversation].text

    def error(self, conversation: str) -> str:
        return self.rendering.renders[conversation].error

    def between(self, conversation: str, start: str, end: str | None = None) -> str | None:
        """What the template writes after one sentinel, up to another or to the end. None if one is not there."""
        _, found, rest = self.text(conversation).partition(start)
        if not found or (end and end not in rest):
            return None
        return rest.partition(end)[0] if end else rest

    def shown(self, conversation: str, after: str = "") -> str:
        """The prompt, marked just past `after`, or at its start if that is not in it."""
        text = self.text(conversation)
        place = text.rfind(after) + len(after) if after and after in text else 0
        return marked(text, place)

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        added = self.rendering.tokenizer.added if self.rendering.tokenizer else {}
        return {token: number for token, number in added.items() if token.strip()}

    def controls_in(self, text: str) -> list[str]:
        present = sorted((token for token in self.control_tokens if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []

    @property
    def where(self) -> str:
        """The file to edit."""
        origin = self.rendering.origin
        return "the template" if origin in (None, "--chat-template") else f"the template in {origin}"

    def mend(self, how: str) -> str:
        return f"In {self.where}, {how}; or pass a mended copy with --vllm-arg=--chat-template=FILE."


def shared_start(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """How far two sequences agree."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False)))


def marked(text: str, place: int) -> str:
    before, after = text[:place], text[place:]
    return ("…" * (len(before) > SHOWN) + before[-SHOWN:]) + MARK + after[:SHOWN] + "…" * (len(after) > SHOWN)
