"""The requests that are with the engine."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from dropgate.evaluation.cache import ReplyWriter
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.runner.window import Window

Ask = Callable[[Request], Awaitable[Reply]]
Arrival = tuple[Request, Reply] | Exception


class Flight:
    """A reply is stored, and makes room for another request, as soon as it comes. After a failure none is sent."""

    def __init__(self, window: Window, ask: Ask, writer: ReplyWriter) -> None:
        self._window, self._ask, self._writer = window, ask, writer
        self._tasks: set[asyncio.Task[Reply]] = set()
        self._landed: list[Arrival] = []
        self._reach = 0.0
        self._sending = True
        self.arrived: asyncio.Queue[Arrival] = asyncio.Queue()

    def send_up_to(self, items: float) -> None:
        self._reach = items
        while self._sending and (request := self._window.take(len(self._tasks), items)):
            self._tasks.add(task := asyncio.ensure_future(self._ask(request)))
            task.add_done_callback(partial(self._land, request))

    def waiting(self) -> list[Arrival]:
        return [self.arrived.get_nowait() for _ in range(self.arrived.qsize())]

    async def stop(self) -> None:
        self._sending = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._store()

    def _land(self, request: Request, task: asyncio.Task[Reply]) -> None:
        self._tasks.remove(task)
        if task.cancelled():
            return
        if not self._landed:  # Those that come together share a transaction.
            asyncio.get_running_loop().call_soon(self._store)
        try:
            self._window.heard(reply := task.result())
            self._landed.append((request, reply))
        except Exception as error:
            self._landed.append(error)

    def _store(self) -> None:
        landed, self._landed = self._landed, []
        try:
            if replies := replies_among(landed):
                self._writer.keep((request.key, reply) for request, reply in replies)
        except Exception as error:
            landed = [error]
        for each in landed:
            self._sending &= not isinstance(each, Exception)
            self.arrived.put_nowait(each)
        self.send_up_to(self._reach)


def replies_among(results: list[Arrival]) -> list[tuple[Request, Reply]]:
    return [result for result in results if not isinstance(result, Exception)]
