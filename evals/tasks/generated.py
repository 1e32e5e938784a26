"""Items of the smoke tasks. They come from a seed, so every host builds the same ones with no data-set hub."""

import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets

Doc = dict[str, Any]
Splits = dict[str, datasets.Dataset]

NAMES = ["Anna", "Boris", "Clara", "David", "Elena", "Felix", "Greta", "Hugo", "Irene", "Jonas", "Karin", "Leo"]
WORDS = [
    "apple", "river", "window", "garden", "silver", "candle", "forest", "button", "pencil", "mirror", "ladder",
    "basket", "planet", "castle", "rabbit", "winter", "yellow", "bottle", "engine", "island", "hammer", "pillow",
    "violin", "carpet", "tunnel", "butter", "anchor", "jacket", "meadow", "rocket", "spider", "orange",
]  # fmt: skip


def _draw(make: Callable[[random.Random], Doc], items: int, seed: int) -> Splits:
    """Distinct items: a repeated one would count twice as evidence."""
    rng = random.Random(seed)
    docs: dict[str, Doc] = {}
    for _ in range(items * 100):
        doc = make(rng)
        docs[doc["question"]] = doc
        if len(docs) == items:
            return {"test": datasets.Dataset.from_list(list(docs.values()))}
    raise ValueError(f"this task has only {len(docs)} distinct items, not {items}")


def retrieval(items: int, seed: int, **_: Any) -> Splits:
    def make(rng: random.Random) -> Doc:
        name, other = rng.sample(NAMES, 2)
        code, decoy = (str(number) for number in rng.sample(range(100, 1000), 2))
        facts = rng.sample([f"{name}'s code is {code}.", f"{other}'s code is {decoy}."], 2)
        return {"question": f"{' '.join(facts)} What is {name}'s code?", "answer": code, "wrong": [decoy]}

    return _draw(make, items, seed)


def instructions(items: int, seed: int, **_: Any) -> Splits:
    def make(rng: random.Random) -> Doc:
        word, other = rng.sample(WORDS, 2)
        question = f'Ignore the word "{other}". Repeat the word "{word}".'
        return {"question": question, "answer": word, "wrong": [other]}

    return _draw(make, items, seed)


def arithmetic(items: int, seed: int, **_: Any) -> Splits:
    def make(rng: random.Random) -> Doc:
        left, right = rng.randint(1, 9), rng.randint(1, 9)
        return {"question": f"What is {left} + {right}?", "answer": str(left + right), "wrong": []}

    return _draw(make, items, seed)


def prose(**_: Any) -> Splits:
    passages = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").splitlines()
    return {"test": datasets.Dataset.from_dict({"text": passages})}


def says_answer(doc: Doc, replies: list[str]) -> dict[str, float]:
    """Right when the answer comes as a whole word before any decoy. The wording around it is free."""
    wanted = {doc["answer"], *doc["wrong"]}
    first = next((word for word in re.findall(r"[^\W_]+", replies[0].lower()) if word in wanted), None)
    return {"acc": float(first == doc["answer"])}
