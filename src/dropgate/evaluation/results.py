"""Running a tally on the bench, and what is kept of it."""

import math
import resource
from collections.abc import Iterator, Mapping, Sequence

from dropgate.engine.client.api import Client
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.flips import question_of
from dropgate.evaluation.items import PROMPT_TAIL, ItemResult
from dropgate.evaluation.runner import loop
from dropgate.evaluation.runner.loop import Enough, Tally, never
from dropgate.evaluation.runner.sender import Sender
from dropgate.evaluation.size import Size
from dropgate.gate.slices import SlicedItem, with_slices
from dropgate.gate.task import Score, TaskResult
from dropgate.template.rendering import Rendering

QUEUED = 1.25
SPARE_FILES = 128
"""Each request in flight takes a socket."""


def answer(
    bench: Bench, launch: Launch, rendering: Rendering, tally: Tally, evidence: ResponseCache, enough: Enough = never
) -> None:
    facts = rendering.tokenizer
    prefix_id = next((id_ for id_ in (facts.bos_id, facts.eos_id) if id_ is not None), 0) if facts else 1

    async def work(client: Client) -> None:
        ask = Sender(client, launch.candidate, prefix_id).ask
        await loop.run(
            tally, ask, evidence, concurrency(launch, bench.figures, tally.workload.size), bench.budget_ends_s, enough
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


def item_results(tally: Tally, baseline: Mapping[str, Sequence[Score]] | None = None) -> Iterator[ItemResult]:
    for name, index in sorted(tally.gate.counted):
        task = tally.workload.tasks[name]
        item, marks = task.items[index], task.marks(index, tally.replies) if task.judge else ()
        yield ItemResult(
            task=name,
            item=item.id,
            document=item.document_hash,
            score=tally.scores[name, index],
            baseline=baseline[name][index].value if baseline and name in baseline else None,
            prompt=item.requests[0].prompt[-PROMPT_TAIL:],
            asked="" if (asked := question_of(item.requests[0])) == item.requests[0].prompt[-PROMPT_TAIL:] else asked,
            target=item.target[:PROMPT_TAIL],
            replies={request.key: tally.replies[request.key] for request in item.requests},
            slices=dict(item.slices),
            answers=item.question.answers
            if item.question and item.question.answers != (item.target[:PROMPT_TAIL],)
            else (),
            json_schema=item.question.schema if item.question else "",
            demand=item.question.demand if item.question else "",
            decimal_comma=bool(item.question and item.question.decimal_comma),
            verdicts=tuple(reason for mark in marks for reason in mark.reasons),
        )


def task_results(tally: Tally, baseline: Mapping[str, Sequence[Score]] | None = None) -> list[TaskResult]:
    """The gate's, broken down by slice."""
    rows: dict[str, list[SlicedItem]] = {name: [] for name in tally.workload.tasks}
    for name, index in tally.gate.counted:
        theirs = baseline[name][index] if baseline and name in baseline else None
        rows[name].append((tally.workload.tasks[name].items[index].slices, tally.scores[name, index], theirs))
    return [with_slices(result, rows[result.name]) for result in tally.gate.results()]
