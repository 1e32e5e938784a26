"""The candidate as the probes see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dropgate.config.site import Needs
from dropgate.engine.candidate import Candidate
from dropgate.engine.client.api import Client
from dropgate.engine.client.responses import Completion, Json
from dropgate.findings import hold
from dropgate.template.rendering import Rendering

FIXED_TEXT = "The train left the station at noon, and by evening it had reached the coast, where the line ends."
STILL_REASONING = hold(
    "cut-while-reasoning",
    "It was still reasoning when its tokens ran out.",
    "Raise the slot's sampling.thinking_tokens, and its needs.context to hold them.",
    halts=True,
)


@dataclass(frozen=True)
class Subject:
    candidate: Candidate
    rendering: Rendering
    needs: Needs
    native: bool = False
    """vLLM writes the prompts itself, so the rendering says nothing of them."""
    waived: frozenset[str] = frozenset()

    def options(self, max_tokens: int) -> dict[str, Any]:
        return self.candidate.sampling.for_request() | {"max_tokens": max_tokens}

    async def ask(self, client: Client, messages: Sequence[Json], answer_tokens: int, **options: Any) -> Completion:
        """With room to think, as far as the context allows."""
        prompt = await client.tokenize_chat(messages, tools=options.get("tools"))
        room = self.candidate.context_tokens - len(prompt) - 8
        budget = max(min(answer_tokens + self.candidate.sampling.thinking_tokens, room), 1)
        reply = await client.chat(messages, **self.options(budget), **options)
        # vLLM reports `tool_calls` for a reply that holds a call, even when the limit ended it.
        return reply.model_copy(update={"finish_reason": "length"}) if reply.tokens >= budget else reply
