"""The conversations that a conversion is calibrated on."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from dropgate import paths
from dropgate.config.conversations import Conversation, conversation_of, read_conversations
from dropgate.config.site import CalibrationChoice
from dropgate.errors import InputError, TransientError
from dropgate.runtime import progress
from dropgate.runtime.damage import read_stored
from dropgate.runtime.values import Frozen, fingerprint

FALLBACK = "dropgate's small built-in set"
PUBLIC = {"dataset": "HuggingFaceH4/ultrachat_200k", "split": "train_sft", "revision": None, "column": None}
"""UltraChat (Ding et al., 2023; MIT licence), on which llm-compressor's own examples calibrate."""
SHARED_WORDS = (4, 8)
"""A run of 8 words in common is an overlap. So is a whole turn of 4 to 7."""


@dataclass(frozen=True)
class Calibration:
    name: str
    conversations: list[Conversation]
    max_tokens: int
    dropped: int = 0
    """For overlapping what is evaluated."""
    built_in: bool = False


class Pool(Frozen):
    """Conversations that were fetched or written, as they are kept."""

    format: Literal[1] = 1
    conversations: list[Conversation]


def load_calibration(choice: CalibrationChoice, evaluated: Iterable[str]) -> Calibration:
    pool = _from_hub(choice) if choice.dataset else read_conversations(choice.file, choice.column)
    return drawn_from(pool, str(choice.dataset or choice.file or FALLBACK), choice, evaluated)


def drawn_from(pool: list[Conversation], name: str, choice: CalibrationChoice, evaluated: Iterable[str]) -> Calibration:
    pool = random.Random(0).sample(pool, min(len(pool), 2 * choice.samples))
    tainted = overlapping(pool, evaluated)
    clean = [conversation for index, conversation in enumerate(pool) if index not in tainted]
    if not clean:
        raise InputError(f"{name} holds no conversation that is not also in the suite.", "Calibrate on other data.")
    return Calibration(name, clean[: choice.samples], choice.max_tokens, len(tainted), name == FALLBACK)


def public_pool(choice: CalibrationChoice) -> list[Conversation] | None:
    """Fetched once, so that a later outage does not change what conversions are made from. None if it cannot be."""
    public = choice.model_copy(update=PUBLIC)
    kept = paths.cache("calibration") / f"{fingerprint(PUBLIC, choice.samples)[:24]}.json"
    if stored := read_stored(kept, Pool):
        return stored.conversations
    try:
        pool = _from_hub(public)
    except (InputError, TransientError) as error:
        progress.say(error.message[:300])
        return None
    paths.write_atomically(kept, Pool(conversations=pool).model_dump_json())
    return pool


def _from_hub(choice: CalibrationChoice) -> list[Conversation]:
    import datasets

    try:
        stream = datasets.load_dataset(choice.dataset, split=choice.split, revision=choice.revision, streaming=True)
        rows = list(islice(stream, 2 * choice.samples))
    except (ValueError, FileNotFoundError) as error:
        raise InputError(f"The calibration data set {choice.dataset} cannot be used: {error}") from error
    except OSError as error:
        raise TransientError(f"The calibration data set {choice.dataset} could not be fetched: {error}") from error
    return [conversation_of(row, choice.column, f"{choice.dataset}, row {n}") for n, row in enumerate(rows)]


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def overlapping(pool: list[Conversation], evaluated: Iterable[str]) -> set[int]:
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
