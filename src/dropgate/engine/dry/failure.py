"""Telling a refusal that vLLM makes on purpose from whatever else can go wrong without a GPU."""

import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

OF_THE_STAND_IN = re.compile(
    r"\bmeta (tensor|device|kernel)|device meta|'Meta'|\bcu[A-Z]\w+|CUDA (error|driver)|NVIDIA driver|NVML|No CUDA"
    r"|libcuda|nvcc|Mock|SimpleNamespace|placeholder|failed to be inspected|not installed|[Oo]ffline|trust_remote_code"
)
NEVER_ON_PURPOSE = (ImportError, AttributeError, NameError, MemoryError, RecursionError)


class UsageError(Exception):
    """vLLM's parser has refused a flag."""


class _FromAnotherStage(Exception):
    pass


def describe(error: BaseException, step: str) -> dict[str, Any]:
    found = error.args[0] if isinstance(error, _FromAnotherStage) else _described(error)
    return {**found, "step": step}


def wrap(function: Callable[..., Any], values: Any) -> tuple[Any, Any]:
    """For another process, which a traceback cannot reach."""
    try:
        return function(*values), None
    except Exception as error:
        return None, _described(error)


def unwrap(sent: tuple[Any, Any]) -> Any:
    if sent[1]:
        raise _FromAnotherStage(sent[1])
    return sent[0]


def _described(error: BaseException) -> dict[str, Any]:
    if isinstance(error, UsageError):
        return {"log": str(error), "on_purpose": True}
    return {"log": "".join(traceback.format_exception(error))[-20_000:], "on_purpose": all(map(_meant, _chain(error)))}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _meant(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    ours = bool(frames) and Path(frames[-1].filename).parent == Path(__file__).parent
    # Every torch call passes through one of our modes, so a mismatch of shapes comes out there.
    ours = ours and not (frames[-1].name.startswith("__torch_") and isinstance(error, RuntimeError | IndexError))
    return not (ours or isinstance(error, NEVER_ON_PURPOSE) or OF_THE_STAND_IN.search(str(error)))
