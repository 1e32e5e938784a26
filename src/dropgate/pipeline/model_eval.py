"""The one way to evaluate a model: look in the response cache, start its server if anything is missing, ask, and store.

The candidate, the incumbent, a conversion's source, a rehearsal's two sides and a remote server all go through here.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from pydantic import BaseModel

from dropgate.engine.client.api import Client
from dropgate.engine.server.bench import LOG_NAME, Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import BootRefusedError, FilesChangedError
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.drift.trace import take_trace, trace_name
from dropgate.evaluation.runner import session
from dropgate.evaluation.runner.loop import Enough, Tally, never
from dropgate.gate.drift import Trace
from dropgate.gate.suite import Gate
from dropgate.pipeline.shared_replies import fetch_replies
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.template.rendering import Rendering

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
Work = Callable[[Client], Awaitable[T]]
Sharing = Callable[[Tally, ResponseCache], AbstractContextManager[None]]


class Server(Protocol):
    def start(self) -> None:
        """Unless it is running."""

    def use(self, work: Work[T]) -> T: ...

    def answer(self, tally: Tally, cache: ResponseCache, enough: Enough) -> None: ...


class Bootable(NamedTuple):
    launch: Launch
    rendering: Rendering = Rendering()


@dataclass
class OnBench:
    """A model that this run boots itself. Its files are looked for only when it has to be booted."""

    bench: Bench
    log_name: str
    places: Sequence[Callable[[], Bootable | None]]
    """In turn, until one has files that are still those which were judged."""
    notice: str = ""
    booted: Bootable | None = None

    def start(self) -> None:
        if self.booted and self.bench.serves(self.booted.launch):
            return
        if self.notice:
            progress.say(self.notice)
        for place in self.places:
            try:
                if found := place():
                    self._boot(found)
                    return
            except FilesChangedError:
                if place is self.places[-1]:
                    raise

    def use(self, work: Work[T]) -> T:
        return self.bench.use(work)

    def answer(self, tally: Tally, cache: ResponseCache, enough: Enough) -> None:
        if self.booted is None:
            raise ValueError("it has not been started")
        session.answer(self.bench, *self.booted, tally, cache, enough)

    def _boot(self, found: Bootable) -> None:
        if not self.bench.serves(found.launch) and (refusal := self.bench.boot(found.launch, self.log_name)):
            raise BootRefusedError(refusal.message, refusal.fix)
        self.booted = found


def look_up(cache: ResponseCache, workload: Workload, gate: Gate | None = None, runs: Registry | None = None) -> Tally:
    """With the replies that this host has, and those of earlier `runs` on any host."""
    tally = Tally(workload, gate or Gate(workload.rules, seed=workload.seed), cache.replies())
    if runs:
        fetch_replies(runs, tally, cache)
    return tally


@dataclass
class ModelEval:
    cache: ResponseCache
    server: Server
    sharing: Sharing | None = None
    """In a fleet, exchanges replies with other hosts while they are gathered."""
    asked: bool = False
    """The cache did not have everything."""

    def answer(self, tally: Tally, enough: Enough = never) -> None:
        """Until the tally's gate is settled, or there is `enough`."""
        if not (tally.gate.settled or enough()):
            self._start()
            with self.sharing(tally, self.cache) if self.sharing else nullcontext():
                self.server.answer(tally, self.cache, enough)

    def ask(self, work: Work[T]) -> T:
        self._start()
        return self.server.use(work)

    def obtain(self, name: str, kind: type[M], work: Work[M]) -> M:
        """What the cache has under that name, or else what `work` finds, which is then kept."""
        if (found := self.cache.recall(name, kind)) is None:
            self.cache.keep_note(name, (found := self.ask(work)).model_dump_json())
        return found

    def trace(self, texts: Sequence[str] = ()) -> Trace:
        return self.obtain(trace_name(texts), Trace, partial(take_trace, texts=texts))

    def cached_trace(self, texts: Sequence[str] = ()) -> Trace | None:
        return self.cache.recall(trace_name(texts), Trace)

    def _start(self) -> None:
        self.server.start()
        self.asked = True


def on_bench(
    bench: Bench, model: Bootable, log_name: str = LOG_NAME, notice: str = "", *, key_suffix: str = ""
) -> ModelEval:
    """Of a model whose files are at hand."""
    cache = ResponseCache(cache_key(model.launch.candidate, model.launch.machine) + key_suffix)
    return ModelEval(cache, OnBench(bench, log_name, [lambda: model], notice))
