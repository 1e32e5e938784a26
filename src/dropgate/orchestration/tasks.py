"""A stage as a Prefect task, which is tried again after a transient fault."""

from collections.abc import Callable
from typing import Any, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from dropgate.errors import TransientError
from dropgate.runtime import progress

T = TypeVar("T")
RETRY_DELAYS_S: list[float] = [1, 5]


def as_task(name: str, work: Callable[[], T]) -> T:
    # Arguments and result stay in closures: Prefect would otherwise walk through every tensor and item in them.
    def stage() -> Callable[[], T]:
        result = work()
        return lambda: result

    runnable = Task(
        stage,
        name=name,
        retries=len(RETRY_DELAYS_S),
        retry_delay_seconds=RETRY_DELAYS_S,
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    return runnable()()


def _is_transient(_task: Any, _run: Any, state: State[Any]) -> bool:
    error = state.result(raise_on_failure=False)
    if isinstance(error, TransientError):
        progress.say(f"{error.message} Trying again.")
    return isinstance(error, TransientError)
