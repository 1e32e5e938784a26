"""The files that a suite's lm-eval tasks are made of, found without lm-eval, which takes seconds to import."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from dropgate import paths
from dropgate.evaluation.suite import Suite

DATA_KEYS = ("dataset_path", "data_dir", "data_files")


def task_files(suite: Suite) -> list[Path]:
    """Each task's YAML file, and what those name in turn: other YAML files, Python and data. An included folder may
    hold much else, even the home, so a file counts only if it is named."""
    stock = [paths.bundled("evals", "tasks")] if any(task.file is None for task in suite.tasks) else []
    found = [path for folder in (*stock, *suite.include) for path in sorted(folder.rglob("*.y*ml")) if _is_task(path)]
    found += [path for task in suite.tasks for path in _named_in(task.config, Path())]
    for path in found:  # It grows.
        if named := dict.fromkeys(_named_by(path)):
            known = set(found)
            found += [each for each in named if each not in known]
    return found


def _is_task(path: Path) -> bool:
    document = _document(path)
    return isinstance(document, dict) and bool(document.keys() & {"task", "group"})


def _document(path: Path) -> object:
    with suppress(yaml.YAMLError, OSError, RecursionError):  # lm-eval says what is wrong, if the task is used.
        return yaml.load(path.read_bytes(), yaml.BaseLoader)
    return None


def _named_by(path: Path) -> Iterator[Path]:
    if path.suffix == ".py":
        code = path.read_text(encoding="utf-8", errors="replace")
        names = re.findall(r"""["']([^"'\n]+\.\w+)["']""", code)
        names += [f"{module}.py" for module in re.findall(r"\b(?:from|import) \.?(\w+)", code)]
        yield from (path.parent / name for name in names if _is_file(path.parent / name))
    elif path.suffix in (".yaml", ".yml", ""):  # lm-eval's templates have no suffix.
        yield from _named_in(_document(path), path.parent)


def _named_in(value: object, folder: Path, *, data: bool = False) -> Iterator[Path]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _named_in(inner, folder, data=data or key in DATA_KEYS)
    elif isinstance(value, list):
        for inner in value:
            yield from _named_in(inner, folder, data=data)
    elif isinstance(value, str) and data:  # datasets reads patterns and folders, from the working directory.
        for match in sorted(glob.glob(value, recursive=True)):  # noqa: PTH207 (neither takes hidden files)
            inside = sorted(glob.glob(f"{glob.escape(match)}/**", recursive=True))  # noqa: PTH207
            yield from filter(_is_file, map(Path, (match, *inside)))
    elif isinstance(value, str):
        module = value.rpartition(".")[0].replace(".", "/")  # Of a `!function`.
        yield from filter(_is_file, (folder / value, folder / f"{module}.py"))


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on an overlong name)
