"""Keeps the engine fed with a workload's requests until the gate has its answer."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from dropgate.errors import EngineLostError, OverBudgetError, RequestError, RequestRefusedError, TooLongError
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.runner.flight import Ask, Flight, replies_among
from dropgate.evaluation.runner.window import Window, reach
from dropgate.evaluation.scorers.scoring import Item
from dropgate.gate.order import Step
from dropgate.gate.suite import Gate
from dropgate.gate.task import UNASKED, Score
from dropgate.runtime import progress

Enough = Callable[[], bool]
"""Whether to stop asking, though the gate is not settled."""
NOT_THE_ITEMS = (401, 403, 404, 429)
"""Statuses that the key, the address or the rate is refused with."""


class Tally:
    """A workload's progress: the replies so far, the items that they complete, and the gate that those feed."""

    def __init__(
        self, workload: Workload, gate: Gate, replies: dict[str, Reply], known: Mapping[Step, Score] | None = None
    ) -> None:
        """`known` are scores that these replies have been given already."""
        self._known = known or {}
        self.workload = workload
        self.gate = gate
        self.replies = replies
        self.scores: dict[Step, Score] = {}
        self._waiting: dict[str, list[Step]] = defaultdict(list)
        for step in gate.order:
            for key in {request.key for request in self._requests(step)} - replies.keys():
                self._waiting[key].append(step)
        self._score(gate.order)

    def missing(self) -> Iterator[Request]:
        return (request for _, request in self.missing_at().values())

    def missing_at(self) -> dict[str, tuple[int, Request]]:
        """By key and in the gate's order, each with its place there. A request that items share is asked once."""
        found: dict[str, tuple[int, Request]] = {}
        for place, step in enumerate(self.gate.order):
            for request in self._requests(step):
                if request.key not in self.replies:
                    found.setdefault(request.key, (place, request))
        return found

    def add(self, request: Request, reply: Reply) -> None:
        self.add_all([(request, reply)])

    def add_all(self, answered: Iterable[tuple[Request, Reply]]) -> None:
        steps: list[Step] = []
        for request, reply in answered:
            self.replies[request.key] = reply
            steps += self._waiting.pop(request.key, ())
        self._score(dict.fromkeys(steps))

    def scores_by_task(self) -> dict[str, list[Score]]:
        return {
            rule.name: [self.scores.get((rule.name, index), UNASKED) for index in range(rule.items)]
            for rule in self.workload.rules
        }

    def text_of(self, name: str, index: int) -> str:
        """An item's first reply; empty if it has none."""
        reply = self.replies.get(self._requests((name, index))[0].key)
        return reply.text if reply else ""

    def item_of(self, request: Request) -> Item:
        """Of one that has no reply yet."""
        name, index = self._waiting[request.key][0]
        return self.workload.tasks[name].items[index]

    def _requests(self, step: Step) -> list[Request]:
        return self.workload.tasks[step[0]].items[step[1]].requests

    def _score(self, steps: Iterable[Step]) -> None:
        """A judge is asked about several items at once, a little ahead of the gate."""
        tasks = self.workload.tasks
        ready = [step for step in steps if all(request.key in self.replies for request in self._requests(step))]
        at_once = min((task.judge.choice.concurrency for task in tasks.values() if task.judge), default=1)

        def score(step: Step) -> Score:
            return self._known.get(step) or tasks[step[0]].score(step[1], self.replies)

        with ThreadPoolExecutor(at_once) as pool:
            for start in range(0, len(ready), at_once):
                batch = [] if self.gate.settled else ready[start : start + at_once]
                judged = {step: pool.submit(score, step) for step in batch if tasks[step[0]].judge}
                for step in batch:
                    self.scores[step] = judged[step].result() if step in judged else score(step)
                    self.gate.add(*step, self.scores[step])


def never() -> bool:
    return False


async def run(
    tally: Tally, ask: Ask, cache: ResponseCache, concurrency: int, until_s: float = math.inf, enough: Enough = never
) -> None:
    """One queue for all tasks, so the engine never drains between them. A failed request raises; it is never scored.

    `until_s`, on the monotonic clock, is looked at only once another item counts, so a run that is resumed always
    gets further.
    """

    async def naming_the_item(request: Request) -> Reply:
        try:
            return await ask(request)
        except RequestError as error:
            item, refused = tally.item_of(request), isinstance(error, RequestRefusedError) and error
            if isinstance(error, TooLongError) or (refused and refused.is_about_length):
                raise error.about(str(item), item.if_too_long) from error
            its_own = item.origin and not (refused and refused.status in NOT_THE_ITEMS)
            raise error.about(str(item), "If only that item fails, mend or remove it." if its_own else "") from error

    counted = tally.gate.items_counted
    remaining = len(tally.gate.order) - len(tally.scores)
    with cache.writer() as writer, progress.bar("evaluating", remaining, "items") as advance:
        flight = Flight(Window(tally.missing_at(), concurrency), naming_the_item, writer)
        try:
            while not (tally.gate.settled or enough()):
                if time.monotonic() > until_s and tally.gate.items_counted > counted:
                    raise OverBudgetError(
                        f"{tally.gate.items_counted:,} of {len(tally.gate.order):,} items were answered."
                    )
                flight.send_up_to(reach(tally.gate))
                results = [await flight.arrived.get(), *flight.waiting()]
                before = len(tally.scores)
                # Scoring may run code or ask a judge, and must not hold up the requests.
                await asyncio.to_thread(tally.add_all, replies_among(results))
                advance(len(tally.scores) - before)
                if not tally.gate.settled and (error := next((r for r in results if isinstance(r, Exception)), None)):
                    raise error
        except (EngineLostError, RequestRefusedError):
            await flight.stop()  # And a restarted engine is not asked again for what has arrived.
            await asyncio.to_thread(tally.add_all, replies_among(flight.waiting()))
            raise
        finally:
            await flight.stop()
