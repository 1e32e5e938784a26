"""Running a tally on the engine that the bench has booted."""

import math
import resource

from dropgate.engine.client.api import Client
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.runner import loop
from dropgate.evaluation.runner.loop import Enough, Tally, never
from dropgate.evaluation.runner.sender import Sender
from dropgate.evaluation.size import Size
from dropgate.template.rendering import Rendering

QUEUED = 1.25
SPARE_FILES = 128
"""Each request in flight takes a socket."""


def answer(
    bench: Bench, launch: Launch, rendering: Rendering, tally: Tally, cache: ResponseCache, enough: Enough = never
) -> None:
    facts = rendering.tokenizer
    prefix_id = next((id_ for id_ in (facts.bos_id, facts.eos_id) if id_ is not None), 0) if facts else 1

    async def work(client: Client) -> None:
        ask = Sender(client, launch.candidate, prefix_id).ask
        await loop.run(
            tally,
            ask,
            cache,
            concurrency(launch, bench.figures, tally.workload.size),
            bench.lease.budget_ends_s,
            enough,
        )

    bench.use(work)


def concurrency(launch: Launch, figures: BootFigures, size: Size) -> int:
    """As many requests as the engine can run at once, and some more in its queue, so that no step lacks work."""
    sequences = launch.plan.sequences if launch.plan else launch.placement.count("--max-num-seqs") or 128
    # Most replies end well before their limit.
    reply_tokens = size.reply_tokens + size.requests * launch.candidate.sampling.thinking_tokens
    typical_tokens = max((size.prompt_tokens + reply_tokens / 4) / max(size.requests, 1), 1)
    room = figures.kv_tokens / typical_tokens if figures.kv_tokens else sequences
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(min(math.ceil(QUEUED * min(sequences, room)), open_files - SPARE_FILES), 2)
