"""Stages that are begun before their flow is, while its servers start."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from inspect import unwrap
from threading import Thread
from typing import Any, ParamSpec, TypeVar

from dropgate.findings import Staged

P = ParamSpec("P")
T = TypeVar("T")
Begun = Future[tuple[tuple[object, ...], Staged[Any] | Exception]]
"""The arguments that a stage was given, and what came of it."""
_begun: dict[str, Begun] = {}


def may_be_begun(stage: Callable[P, Staged[T]]) -> Callable[P, Staged[T]]:
    """Its first call waits for a head start, and takes the result or the failure if the arguments were the same."""

    @wraps(stage)
    def taken_over(*args: P.args, **kwargs: P.kwargs) -> Staged[T]:
        if (begun := _begun.pop(stage.__name__, None)) and begun.result()[0] == args:
            if isinstance(result := begun.result()[1], Exception):
                raise result
            return result
        return stage(*args, **kwargs)

    return taken_over


def found_a_fault(stage: str) -> bool:
    """So far."""
    if not ((begun := _begun.get(stage)) and begun.done()):
        return False
    return isinstance(result := begun.result()[1], Exception) or any(finding.ends_run for finding in result.findings)


def begin(first: Callable[..., Staged[Any]], argument: object, then: Callable[..., Staged[Any]], other: object) -> None:
    """On a thread: `first(argument)`, and `then(its value, other)`."""

    def attempt(stage: Callable[..., Staged[Any]], *args: object) -> tuple[tuple[object, ...], Staged[Any] | Exception]:
        try:
            return args, unwrap(stage)(*args)
        except Exception as error:
            return args, error

    def both(one: Begun, two: Begun) -> None:
        one.set_result(done := attempt(first, argument))
        two.set_result(((), done[1]) if isinstance(done[1], Exception) else attempt(then, done[1].value, other))

    _begun.update({first.__name__: Future(), then.__name__: Future()})
    Thread(target=both, args=(_begun[first.__name__], _begun[then.__name__]), daemon=True).start()
