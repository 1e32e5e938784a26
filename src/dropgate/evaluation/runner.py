"""Keeps the engine fed with a workload's requests until the gate has its answer."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

from dropgate import progress
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.store import Evidence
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

    def _requests(self, step: Step) -> list[Request]:
        return self.workload.tasks[step[0]].items[step[1]].requests

    def _score_if_complete(self, step: Step) -> None:
        if not self.gate.settled and all(request.key in self.replies for request in self._requests(step)):
            self.scores[step] = self.workload.tasks[step[0]].score(step[1], self.replies)
            self.gate.add(*step, self.scores[step])


async def run(tally: Tally, ask: Ask, evidence: Evidence, concurrency: int) -> None:
    """One queue for all tasks, so the engine never drains between them. A failed request raises; it is never scored."""
    requests = tally.missing()
    in_flight: dict[asyncio.Future[Reply], Request] = {}
    arrived: asyncio.Queue[asyncio.Future[Reply]] = asyncio.Queue()
    remaining = len(tally.gate.order) - len(tally.scores)
    with evidence.writer() as writer, progress.bar("evaluating", remaining, "items") as advance:
        try:
            while not tally.gate.settled:
                while len(in_flight) < concurrency and (request := next(requests, None)):
                    future = asyncio.ensure_future(ask(request))
                    future.add_done_callback(arrived.put_nowait)
                    in_flight[future] = request
                done = await arrived.get()
                request, reply = in_flight.pop(done), done.result()
                writer.keep([(request.key, reply)])
                before = len(tally.scores)
                tally.add(request, reply)
                advance(len(tally.scores) - before)
        finally:
            for pending in in_flight:
                pending.cancel()
            late = await asyncio.gather(*in_flight, return_exceptions=True)
            finished = [
                (r, reply) for r, reply in zip(in_flight.values(), late, strict=True) if isinstance(reply, Reply)
            ]
            writer.keep((request.key, reply) for request, reply in finished)
            for request, reply in finished:
                tally.add(request, reply)
