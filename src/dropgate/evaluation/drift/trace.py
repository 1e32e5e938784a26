"""A model's next-token distributions on the project's own prose, for measuring drift."""

import asyncio
from collections.abc import Sequence

from dropgate import paths
from dropgate.engine.client.api import Client
from dropgate.engine.server.bench import Bench
from dropgate.evaluation.cache import ResponseCache
from dropgate.gate.drift import TOP, Trace, joined
from dropgate.runtime.values import fingerprint


def passages() -> list[str]:
    return paths.bundled("evals", "tasks", "prose.txt").read_text(encoding="utf-8").splitlines()


def screen_passages() -> list[str]:
    """No task that ships has them, as one has the others."""
    return paths.bundled("quant", "screen.txt").read_text(encoding="utf-8").splitlines()


def stored_trace(evidence: ResponseCache, texts: Sequence[str] = ()) -> Trace | None:
    return evidence.recall(_note_name(texts), Trace)


def take_trace(bench: Bench, evidence: ResponseCache, texts: Sequence[str] = ()) -> Trace:
    async def one(client: Client, passage: str) -> Trace:
        ids = await client.tokenize(passage, special=True)
        return Trace(tokens=tuple(ids[1:]), logprobs=tuple(await client.top_logprobs(ids, TOP)))

    async def work(client: Client) -> Trace:
        return joined(await asyncio.gather(*(one(client, passage) for passage in texts or passages())))

    trace = bench.use(work)
    evidence.keep_note(_note_name(texts), trace.model_dump_json())
    return trace


def _note_name(texts: Sequence[str]) -> str:
    return f"trace {fingerprint(texts or passages(), TOP)}"
