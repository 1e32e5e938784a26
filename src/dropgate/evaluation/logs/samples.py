"""Item scores from the files that `lm_eval --log_samples` writes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dropgate.config.files import open_text, suggest
from dropgate.config.rows import Row, json_rows
from dropgate.errors import InputError
from dropgate.evaluation.items import ItemResult
from dropgate.evaluation.logs.results_file import Results, read_results
from dropgate.evaluation.scorers.metrics import LIKELIHOOD, LOWER_IS_BETTER, is_unparsed, value_and_weight
from dropgate.gate.task import Score
from dropgate.runtime.values import fingerprint

FILE_NAME = re.compile(r"samples_(.+?)(_\d{4}-\d\d-\d\dT[\d.-]+)?\.jsonl")
NOT_METRICS = ("doc_id", "target", "doc", "arguments", "resps", "filtered_resps")
PLACEHOLDER = -1
BY_LENGTH = "score_at_length"
PROMPTS_KEPT = 5
DEEPEST_GROUP = 8


@dataclass
class Side:
    """One task, as one of two sides answered it."""

    metric: str
    filter: str = ""
    higher_is_better: bool = True
    relative: bool = False
    margin: float | None = None
    items: int | None = None
    """Of the whole task, if a run stopped before it had answered them all."""
    scores: dict[str, Score] = field(default_factory=dict)
    documents: dict[str, str] = field(default_factory=dict)
    grader: str = ""
    """Of a run: dropgate's, or lm-eval's filter."""
    stored: dict[str, ItemResult] = field(default_factory=dict)
    asking: dict[str, object] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    """Of a few items."""
    others: list["Side"] = field(default_factory=list)
    """The same replies under lm-eval's other filters."""
    lengths: dict[str, str] = field(default_factory=dict)
    """Of RULER's items."""


def read_samples(path: Path, metric: str | None, filter_name: str | None) -> dict[str, Side]:
    """In a folder, the newest file of each task. The tasks of a group count as one, if they are scored alike."""
    if path.is_file():
        named = FILE_NAME.fullmatch(path.name)
        task, stamp = named.groups("") if named else (path.stem, "")
        its_own = read_results(path.parent, stamp).get(stamp) if stamp else None
        return _by_length({task: _read_file(path, task, its_own or Results(), metric, filter_name)})
    files = {
        match[1]: (file, match[2] or "")
        for file in sorted(path.rglob("samples_*.jsonl"))
        if (match := FILE_NAME.fullmatch(file.name))
    }
    if not files:
        raise InputError(f"{path} holds no samples_*.jsonl.", "Run lm_eval with --log_samples and --output_path.")
    if len(folders := {file.parent for file in path.rglob("samples_*.jsonl")}) > 1:
        raise InputError(f"{path} holds samples in several folders, as of several models.", "Name one of them.")
    results = read_results(folders.pop())
    newest = [*results.values(), Results()][len(results) - 1]
    sides = {
        task: _read_file(file, task, results.get(at, newest), metric, filter_name) for task, (file, at) in files.items()
    }
    children = {group: tasks for each in results.values() for group, tasks in each.group_subtasks.items() if tasks}
    inner = {task for tasks in children.values() for task in tasks}
    grouped: dict[str, Side] = {}
    for name in (name for name in dict.fromkeys([*children, *sides]) if name not in inner):
        grouped |= _grouped(name, children, sides, DEEPEST_GROUP)
    return _by_length(grouped or sides)


def _by_length(sides: Mapping[str, Side]) -> dict[str, Side]:
    """A gain on short texts must not hide a loss on long ones."""
    parted = {}
    for name, side in sides.items():
        lengths = sorted(set(side.lengths.values()), key=int)
        for length in lengths if len(lengths) > 1 else ():
            scores = {item: score for item, score in side.scores.items() if side.lengths.get(item) == length}
            parted[f"{name} at {length}"] = replace(side, scores=scores, others=[])
        parted |= {name: side} if len(lengths) < 2 else {}
    return parted


def _tasks_under(name: str, children: Mapping[str, list[str]], sides: Mapping[str, Side], depth: int) -> list[str]:
    if name in sides or not depth:
        return [name] * (name in sides)
    return [task for child in children.get(name, ()) for task in _tasks_under(child, children, sides, depth - 1)]


def _grouped(name: str, children: Mapping[str, list[str]], sides: Mapping[str, Side], depth: int) -> dict[str, Side]:
    """A group of mixed metrics falls into its parts."""
    members = {task: sides[task] for task in _tasks_under(name, children, sides, depth)}
    if name in sides or not members:
        return members
    if len({(side.metric, side.higher_is_better) for side in members.values()}) > 1:
        return {n: side for child in children[name] for n, side in _grouped(child, children, sides, depth - 1).items()}
    filtered = [{each.filter: each for each in side.others} for side in members.values()]
    shared = [each for each in filtered[0] if all(each in others for others in filtered)]
    others = [_merged({task: each[name] for task, each in zip(members, filtered, strict=True)}) for name in shared]
    return {name: replace(_merged(members), others=others)}


def _merged(members: Mapping[str, Side]) -> Side:
    whole = replace(next(iter(members.values())), scores={}, documents={}, prompts={}, asking={}, others=[], lengths={})
    for task, side in members.items():
        whole.scores |= {f"{task}/{item}": score for item, score in side.scores.items()}
        whole.documents |= {f"{task}/{item}": document for item, document in side.documents.items()}
        whole.lengths |= {f"{task}/{item}": length for item, length in side.lengths.items()}
        whole.prompts |= {f"{task}/{item}": prompt for item, prompt in side.prompts.items()}
        whole.asking |= {key: value for key, value in side.asking.items() if key != "examples"}
        whole.asking |= {f"examples of {task}": side.asking["examples"]} if "examples" in side.asking else {}
    return whole


def _rows(path: Path) -> Iterator[Row]:
    with open_text(path) as lines:
        yield from json_rows(path, lines)


def _read_file(path: Path, task: str, results: Results, metric: str | None, filter_name: str | None) -> Side:
    by_filter: dict[str, Side] = {}
    unusable: dict[str, str] = {}
    asked_for = metric
    for place, row in _rows(path):
        if "doc_id" not in row:
            raise InputError(f"{path}, {place}: there is no doc_id, so this is not one of lm-eval's sample files.")
        if length := "" if asked_for else _length_of(row):
            metric, row = BY_LENGTH, row | {BY_LENGTH: row[length]}
        if metric is None or (metric not in row and not by_filter and not metric.isdigit()):
            usable = _metrics_of(row)
            if metric or not usable:
                raise InputError(
                    f"{path} has no metric {metric or 'that scores each item'}.", suggest(metric or "", usable)
                )
            metric = usable[0]
        name, item = str(row.get("filter", "none")), str(row["doc_id"])
        if name not in by_filter:
            declared = results.higher_is_better.get(task, {}).get(metric)
            higher = metric not in LOWER_IS_BETTER if declared is None else declared
            by_filter[name] = Side(metric, name, higher, relative=metric == LIKELIHOOD, asking=results.asking(task))
        if item in (side := by_filter[name]).scores:
            raise InputError(f"{path}, {place}: document {item} is there twice under one filter.")
        if metric.isdigit() and row.get(metric, PLACEHOLDER) == PLACEHOLDER:
            continue
        if (pair := value_and_weight(metric, raw := row.get(metric))) is None or not math.isfinite(pair[0]):
            unusable.setdefault(name, f"{path}, {place}: {metric} is {raw!r}, which is not a score of that item.")
            continue
        empty = _is_empty(row.get("resps"))
        unparsed = is_unparsed(filtered := row.get("filtered_resps")) or _is_empty(filtered)
        side.scores[item] = Score(*pair, empty=empty, unparsed=unparsed or empty, in_doubt=unparsed and not empty)
        side.lengths |= {item: length} if length else {}
        side.documents[item] = fingerprint(row.get("doc", row.get("doc_hash")))
        if len(side.prompts) < PROMPTS_KEPT or item == "0":
            side.prompts |= {item: prompt} if (prompt := _prompt_of(row.get("arguments"))) else {}
    if metric is None or not by_filter:
        raise InputError(f"{path} holds no samples.")
    chosen = filter_name or ("strict-match" if "strict-match" in by_filter else min(by_filter))
    if chosen not in by_filter:
        raise InputError(f"{path} has no filter {chosen!r}.", suggest(chosen, by_filter))
    if chosen in unusable or not by_filter[chosen].scores:
        raise InputError(unusable.get(chosen, f"{path}: {metric} holds only placeholders."))
    others = [side for name, side in sorted(by_filter.items()) if name != chosen and name not in unusable]
    return replace(by_filter[chosen], others=[] if filter_name else others)


def _length_of(row: Mapping[str, Any]) -> str:
    """RULER has a metric for each context length, and gives an item -1 under all but its own."""
    names = _metrics_of(row)
    real = [name for name in names if row[name] != PLACEHOLDER]
    return real[0] if names and all(map(str.isdigit, names)) and len(real) == 1 else ""


def _is_empty(replies: object) -> bool:
    while isinstance(replies, list) and len(replies) == 1:
        replies = replies[0]
    return isinstance(replies, str) and not replies.strip()


def _prompt_of(arguments: object) -> str:
    while isinstance(arguments, dict | list) and arguments:
        arguments = next(iter(arguments.values() if isinstance(arguments, dict) else arguments))
    return arguments if isinstance(arguments, str) else ""


def _metrics_of(row: Mapping[str, Any]) -> list[str]:
    listed = row.get("metrics")
    names = map(str, listed) if isinstance(listed, list) else (name for name in row if name not in NOT_METRICS)
    return [name for name in names if value_and_weight(name, row.get(name))]
