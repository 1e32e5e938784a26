"""A model's next-token distributions on the project's own prose, for measuring drift."""

import asyncio
from collections.abc import Sequence

from dropgate import paths
from dropgate.engine.client.api import Client
from dropgate.gate.drift import TOP, Trace, joined
from dropgate.runtime.values import fingerprint


def passages() -> list[str]:
    return paths.bundled("evals", "tasks", "prose.txt").read_text(encoding="utf-8").splitlines()


def screen_passages() -> list[str]:
    """No task that ships has them, as one has the others."""
    return paths.bundled("quant", "screen.txt").read_text(encoding="utf-8").splitlines()


def trace_name(texts: Sequence[str] = ()) -> str:
    """In the response cache."""
    return f"trace {fingerprint(texts or passages(), TOP)}"


async def take_trace(client: Client, texts: Sequence[str] = ()) -> Trace:
    async def one(passage: str) -> Trace:
        ids = await client.tokenize(passage, special=True)
        return Trace(tokens=tuple(ids[1:]), logprobs=tuple(await client.top_logprobs(ids, TOP)))

    return joined(await asyncio.gather(*map(one, texts or passages())))
