"""Keeps the engine fed with a workload's requests until the gate has its answer."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

from dropgate import progress
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.store import Evidence, ReplyWriter
from dropgate.evaluation.workload import Workload
from dropgate.gate.suite import Gate
from dropgate.gate.task import Score

Ask = Callable[[Request], Awaitable[Reply]]
Step = tuple[str, int]


class Tally:
    """A workload's progress: the replies so far, the items that they complete, and the gate that those feed."""

    def __init__(self, workload: Workload, gate: Gate, replies: dict[str, Reply]) -> None:
        self.workload = workload
        self.gate = gate
        self.replies = replies
        self.scores: dict[Step, Score] = {}
        self._waiting: dict[str, list[Step]] = defaultdict(list)
        for step in gate.order:
            for key in {request.key for request in self._requests(step)} - replies.keys():
                self._waiting[key].append(step)
            self._score_if_complete(step)

    def missing(self) -> Iterator[Request]:
        """In the gate's order. A request that several items share is asked once."""
        handed_out = set()
        for step in self.gate.order:
            for request in self._requests(step):
                if request.key not in self.replies and request.key not in handed_out:
                    handed_out.add(request.key)
                    yield request

    def add(self, request: Request, reply: Reply) -> None:
        self.replies[request.key] = reply
        for step in self._waiting.pop(request.key, ()):
            self._score_if_complete(step)

    def scores_by_task(self) -> dict[str, list[Score]]:
        """Of a workload that was answered whole."""
        return {
            rule.name: [self.scores[rule.name, index] for index in range(rule.items)] for rule in self.workload.rules
        }

    def _requests(self, step: Step) -> list[Request]:
        return self.workload.tasks[step[0]].items[step[1]].requests

    def _score_if_complete(self, step: Step) -> None:
        if not self.gate.settled and all(request.key in self.replies for request in self._requests(step)):
            self.scores[step] = self.workload.tasks[step[0]].score(step[1], self.replies)
            self.gate.add(*step, self.scores[step])


async def run(tally: Tally, ask: Ask, evidence: Evidence, concurrency: int) -> None:
    """One queue for all tasks, so the engine never drains between them. A failed request raises; it is never scored.

    It starts with a quarter of the requests in flight and adds one with each reply, so that a badly broken model is
    judged on a small first batch.
    """
    requests = tally.missing()
    arrived: asyncio.Queue[tuple[Request, Reply] | Exception] = asyncio.Queue()
    workers: list[asyncio.Task[None]] = []

    async def work(writer: ReplyWriter) -> None:
        try:
            for request in requests:
                reply = await ask(request)
                writer.keep([(request.key, reply)])
                arrived.put_nowait((request, reply))
                if len(workers) < concurrency:
                    workers.append(asyncio.create_task(work(writer)))
        except Exception as error:
            arrived.put_nowait(error)

    remaining = len(tally.gate.order) - len(tally.scores)
    with evidence.writer() as writer, progress.bar("evaluating", remaining, "items") as advance:
        workers += [asyncio.create_task(work(writer)) for _ in range(max(concurrency // 4, 1))]
        try:
            while not tally.gate.settled:
                if isinstance(result := await arrived.get(), Exception):
                    raise result
                before = len(tally.scores)
                await asyncio.to_thread(tally.add, *result)  # Scoring may run code, and must not hold up the workers.
                advance(len(tally.scores) - before)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            while not arrived.empty():  # So that a restarted engine is not asked these again.
                if not isinstance(result := arrived.get_nowait(), Exception):
                    tally.add(*result)
