"""Work on several files at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def side_by_side(work: Callable[[K], T], keys: Iterable[K]) -> dict[K, T]:
    """A daemon thread each, not a pool: Ctrl-C must not wait for gigabytes. The first failure is raised when all have
    ended. `work` limits how many are busy at once."""

    def run(key: K, done: Future[T]) -> None:
        try:
            done.set_result(work(key))
        except Exception as error:
            done.set_exception(error)

    results: dict[K, Future[T]] = {key: Future() for key in keys}
    for key, done in results.items():
        Thread(target=run, args=(key, done), daemon=True).start()
    for done in results.values():
        done.exception()
    return {key: done.result() for key, done in results.items()}
