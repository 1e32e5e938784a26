"""Questions put to the live engine, before any suite."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from dropgate.engine.candidate import Candidate
from dropgate.engine.client import Client
from dropgate.findings import Finding, block
from dropgate.template.conversations import CONVERSATIONS, user
from dropgate.template.rendering import Rendering

PROBES_FORMAT = 1
SHORT_PROMPTS = ("Say hello.", "What is 2 + 2? Be brief.", "Name one colour.", "Is ice cold? Answer yes or no.")


@dataclass(frozen=True)
class Subject:
    candidate: Candidate
    rendering: Rendering

    def options(self, max_tokens: int) -> dict[str, Any]:
        sampling = self.candidate.sampling
        return sampling.model_dump(exclude={"thinking_tokens"}) | {"max_tokens": max_tokens}


async def served_ids(client: Client, subject: Subject) -> list[Finding]:
    for name in ("user", "follow-up", "many turns"):
        served = await client.tokenize_chat(CONVERSATIONS[name].messages)
        if tuple(served) != subject.rendering.renders[name].ids:
            return [block("served-ids-differ", "vLLM and transformers tokenize a conversation differently.")]
    return []


async def replies_stop(client: Client, subject: Subject) -> list[Finding]:
    replies = await asyncio.gather(*(client.chat([user(prompt)], **subject.options(64)) for prompt in SHORT_PROMPTS))
    if all(reply.finish_reason == "length" for reply in replies):
        return [block("never-stops", "No reply ended by itself.", evidence=replies[0].text)]
    return []


PROBES: tuple[Callable[[Client, Subject], Awaitable[list[Finding]]], ...] = (served_ids, replies_stop)


async def run_probes(client: Client, subject: Subject) -> tuple[Finding, ...]:
    results = await asyncio.gather(*(probe(client, subject) for probe in PROBES if subject.candidate.chat))
    return tuple(finding for findings in results for finding in findings)
