"""Finds and loads lm-eval's tasks. It is imported late, since most runs end before they need a suite."""

import copy
import functools
import io
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from dropgate import paths
from dropgate.config.files import suggest
from dropgate.config.items.reader import OwnItem
from dropgate.errors import DropgateError, InputError, TransientError
from dropgate.evaluation.dataset.own_task import harness_config
from dropgate.evaluation.suite import SuiteTask

STOCK_TASKS = Path(str(distribution("lm_eval").locate_file("lm_eval/tasks")))
FEWSHOT_SEED = 1234
TEMPLATES_KEPT = 4096
log = logging.getLogger(__name__)


@functools.cache
def import_harness() -> None:
    """lm-eval compiles a task's template anew for each use on each document, and that is most of its time."""
    import lm_eval.tasks
    import lm_eval.utils

    lm_eval.utils.env.from_string = functools.lru_cache(TEMPLATES_KEPT)(lm_eval.utils.env.from_string)


def load_tasks(
    spec: SuiteTask, include: Sequence[Path], metadata: Mapping[str, Any], *, chat: bool, items: Sequence[OwnItem] = ()
) -> list[Any]:
    """The lm-eval tasks behind a task, group, tag or file, with their data fetched. `items`: the file's."""
    from lm_eval.tasks._factory import TaskFactory
    from lm_eval.tasks._index import TaskIndex

    import_harness()
    name = spec.name
    config = harness_config(spec, items, chat=chat) if spec.file else None
    own = config and TaskIndex.entry_from_config(config)
    index = {name: own} if own else _index_for(name, include)
    if (index[name].cfg or {}).get("unsafe_code"):  # Before it is built: such tasks run code when they are imported.
        raise refusal_of_unsafe(name)
    with harness_errors(name):
        # The seeds that the lm_eval command sets, so that the prompts are the same.
        random.seed(0)
        np.random.seed(1234)
        built = TaskFactory(meta=dict(metadata)).build(
            index[name], overrides=copy.deepcopy(spec.config), registry=index
        )
        tasks = built if isinstance(built, list) else built.get_all_tasks() if hasattr(built, "add") else [built]
        for task in tasks:
            task.set_fewshot_seed(seed=FEWSHOT_SEED)
    return list(tasks)


def refusal_of_unsafe(name: str) -> InputError:
    return InputError(f"lm-eval's {name} runs generated code outside any sandbox.", "Use the task code_humaneval.")


@contextmanager
def harness_errors(name: str) -> Iterator[None]:
    """Keeps lm-eval's prints and progress bars off the terminal, and says whose fault a failure is."""
    noise = io.StringIO()
    try:
        with redirect_stdout(noise), redirect_stderr(noise):
            yield
    except DropgateError:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        origin = type(error).__module__.partition(".")[0]
        if (
            isinstance(error, ConnectionError | TimeoutError)
            or "Hub" in said
            or "nltk" in said.lower()
            or origin in ("huggingface_hub", "httpx2", "requests")
        ):
            raise TransientError(f"The data of task {name} could not be fetched ({said}).") from error
        raise InputError(f"lm-eval cannot use the task {name}: {said}") from error
    finally:
        log.debug("lm-eval on %s: %s", name, noise.getvalue())


def _index_for(name: str, include: Sequence[Path]) -> dict[str, Any]:
    """Indexing all of lm-eval takes many seconds, so the folders that the name suggests are tried first."""
    from lm_eval.tasks import TaskManager

    for folder in include:
        if not folder.is_dir():
            raise InputError(f"The suite includes {folder}, which is not a folder.")
    own = [paths.bundled("evals", "tasks"), *include]
    likely = [folder for folder in sorted(STOCK_TASKS.iterdir()) if folder.is_dir() and name.startswith(folder.name)]
    index: dict[str, Any] = TaskManager(include_path=[*likely, *own], include_defaults=False).task_index
    if not _is_complete(name, index):
        index = TaskManager(include_path=own).task_index
    if name not in index:
        raise InputError(f"lm-eval has no task {name!r}.", suggest(name, index))
    return index


def _is_complete(member: Any, index: Mapping[str, Any]) -> bool:
    if isinstance(member, list):
        return all(_is_complete(child, index) for child in member)
    if isinstance(member, dict):
        return _is_complete(member.get("task") or member.get("group"), index)
    if member not in index:
        return False
    children = (index[member].cfg or {}).get("task")
    return not isinstance(children, list) or _is_complete(children, index)
