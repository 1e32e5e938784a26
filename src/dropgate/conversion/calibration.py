"""The conversations that a conversion is calibrated on."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from dropgate import paths
from dropgate.config.files import open_text, suggest
from dropgate.config.site import CalibrationChoice
from dropgate.errors import InputError, TransientError
from dropgate.evaluation.own_items import json_lines
from dropgate.values import GIB

Conversation = list[dict[str, str]]
FALLBACK = "dropgate's small built-in set"
MAX_FILE_BYTES = 4 * GIB
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}
SHARED_WORDS = (4, 8)
"""A run of 8 words in common is an overlap. So is a whole turn of 4 to 7."""


@dataclass(frozen=True)
class Calibration:
    name: str
    conversations: list[Conversation]
    max_tokens: int
    dropped: int = 0
    """For overlapping what is evaluated."""


def load_calibration(choice: CalibrationChoice, evaluated: Iterable[str]) -> Calibration:
    name = str(choice.dataset or choice.file or FALLBACK)
    pool = _from_hub(choice) if choice.dataset else read_conversations(choice.file, choice.column)
    pool = random.Random(0).sample(pool, min(len(pool), 2 * choice.samples))
    tainted = _overlapping(pool, evaluated)
    clean = [conversation for index, conversation in enumerate(pool) if index not in tainted]
    if not clean:
        raise InputError(f"{name} holds no conversation that is not also in the suite.", "Calibrate on other data.")
    return Calibration(name, clean[: choice.samples], choice.max_tokens, len(tainted))


def read_conversations(path: Path | None, column: str | None = None) -> list[Conversation]:
    path = path or paths.bundled("quant", "calibration.jsonl")
    with open_text(path, limit_bytes=MAX_FILE_BYTES) as lines:
        return [_conversation(row, column, f"{path}, line {line}") for line, row in json_lines(path, lines)]


def _from_hub(choice: CalibrationChoice) -> list[Conversation]:
    import datasets

    try:
        stream = datasets.load_dataset(choice.dataset, split=choice.split, revision=choice.revision, streaming=True)
        rows = list(islice(stream, 2 * choice.samples))
    except (ValueError, FileNotFoundError) as error:
        raise InputError(f"The calibration data set {choice.dataset} cannot be used: {error}") from error
    except OSError as error:
        raise TransientError(f"The calibration data set {choice.dataset} could not be fetched: {error}") from error
    return [_conversation(row, choice.column, f"{choice.dataset}, row {n}") for n, row in enumerate(rows)]


def _conversation(row: Mapping[str, Any], column: str | None, where: str) -> Conversation:
    """OpenAI's messages, ShareGPT's conversations, or plain text as one user turn."""
    fields = {str(name).lower(): value for name, value in row.items()}
    names = [column.lower()] if column else ["messages", "conversations", "text", "prompt"]
    turns = next((fields[name] for name in names if fields.get(name)), None)
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f"{where}: there is no text or list of turns under {' or '.join(names)}.", "Set calibration.column."
        )
    conversation = []
    for turn in turns:
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if not (isinstance(role, str) and isinstance(content, str)):
            raise InputError(f"{where}: every turn needs a role, and content that is text.")
        if role.strip().lower() not in ROLES:
            raise InputError(f"{where}: {role[:40]!r} is not a role.", suggest(role, set(ROLES.values())))
        conversation.append({"role": ROLES[role.strip().lower()], "content": content})
    return conversation


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def _overlapping(pool: list[Conversation], evaluated: Iterable[str]) -> set[int]:
    owners: dict[tuple[str, ...], set[int]] = defaultdict(set)
    least, most = SHARED_WORDS
    for index, conversation in enumerate(pool):
        for words in (_words(turn["content"]) for turn in conversation if turn["role"] != "system"):
            for start in range(max(len(words) - most, 0) + 1 if len(words) >= least else 0):
                owners[words[start : start + most]].add(index)
    sizes = {len(run) for run in owners}
    found: set[int] = set()
    for words in map(_words, evaluated):
        for run in {words[start : start + size] for size in sizes for start in range(len(words))} & owners.keys():
            found |= owners[run]
    return found
