"""Running a tally on the bench, and what is kept of it."""

from collections.abc import Iterator, Mapping, Sequence

from dropgate.engine.bench import Bench
from dropgate.engine.client import Client
from dropgate.engine.server import Launch
from dropgate.evaluation import runner
from dropgate.evaluation.asking import Asker
from dropgate.evaluation.items import PROMPT_TAIL, ItemResult
from dropgate.evaluation.runner import Tally
from dropgate.evaluation.store import Evidence
from dropgate.gate.task import Score
from dropgate.template.rendering import Rendering


def answer(bench: Bench, launch: Launch, rendering: Rendering, tally: Tally, evidence: Evidence) -> None:
    facts = rendering.tokenizer
    prefix_id = next((id_ for id_ in (facts.bos_id, facts.eos_id) if id_ is not None), 0) if facts else 1

    async def work(client: Client) -> None:
        await runner.run(tally, Asker(client, launch.candidate, prefix_id).ask, evidence, 64)

    bench.use(work)


def item_results(tally: Tally, baseline: Mapping[str, Sequence[Score]] | None = None) -> Iterator[ItemResult]:
    for name, index in sorted(tally.gate.counted):
        item = tally.workload.tasks[name].items[index]
        yield ItemResult(
            task=name,
            item=item.id,
            document=item.document_hash,
            score=tally.scores[name, index],
            baseline=baseline[name][index].value if baseline else None,
            prompt=item.requests[0].prompt[-PROMPT_TAIL:],
            target=item.target[:PROMPT_TAIL],
            replies={request.key: tally.replies[request.key] for request in item.requests},
        )
