"""A request as lm-eval asks it and the reply as it is stored. Neither depends on a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from dropgate.config.messages import has_image, text_of
from dropgate.runtime.values import Frozen, fingerprint

REQUEST_FORMAT = 1
"""Raise it when the way of asking changes, so that older replies are not reused."""


@dataclass(frozen=True)
class Request:
    kind: Literal["generate_until", "loglikelihood", "loglikelihood_rolling"]
    text: str = ""
    messages: tuple[Mapping[str, Any], ...] = ()
    """In place of `text`, for a chat model."""
    continuation: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    repeat: int = 0

    @cached_property
    def key(self) -> str:
        parts = (self.kind, self.text, self.messages, self.continuation, self.options, self.repeat)
        return fingerprint(REQUEST_FORMAT, *parts)[:32]

    @property
    def prompt(self) -> str:
        return "\n".join(map(text_of, self.messages)) or self.text + self.continuation

    @property
    def needs(self) -> set[str]:
        """What a model must be served with to take it, by the names of a slot's needs."""
        has = {"tools": self.options.get("tools"), "images": any(map(has_image, self.messages))}
        return {need for need, present in has.items() if present}


class Reply(Frozen):
    text: str = ""
    """The answer, without any thinking."""
    cut: Literal["", "answer", "thinking"] = ""
    """Where the token limit fell, if it did."""
    tokens: int = 0
    logprob: float = 0.0
    greedy: bool = False
    model: str = ""
    """As a remote server named it."""
    imitates_call: bool = False
    """Calls are stored as `text`. This is text that the model wrote, and might be taken for one."""
