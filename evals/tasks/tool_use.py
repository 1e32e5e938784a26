"""Choosing the right tool with the right arguments, and choosing none when none is needed."""

import json
import random
from typing import Any

import datasets

CITIES = (
    "Paris",
    "Lisbon",
    "Oslo",
    "Cairo",
    "Lima",
    "Tokyo",
    "Dublin",
    "Nairobi",
    "Toronto",
    "Sydney",
    "Madrid",
    "Seoul",
)
CURRENCIES = ("EUR", "USD", "JPY", "GBP", "CHF", "CAD")
UNITS = ("celsius", "fahrenheit")
WORDS = (
    "cat",
    "table",
    "yellow",
    "river",
    "music",
    "winter",
    "garden",
    "pencil",
    "bottle",
    "window",
    "silver",
    "island",
)


def _request(rng: random.Random) -> tuple[str, str, dict[str, Any]]:
    city, unit, (source, target) = rng.choice(CITIES), rng.choice(UNITS), rng.sample(CURRENCIES, 2)
    amount, minutes, order = rng.randint(2, 950), rng.randint(2, 90), f"{rng.choice('ABKX')}-{rng.randint(1000, 9999)}"
    express = rng.random() < 0.5
    choices: list[tuple[str, str, dict[str, Any]]] = [
        (f"How warm is it in {city} right now, in {unit}?", "get_weather", {"city": city, "unit": unit}),
        (
            f"How many {target} do I get for {amount} {source} today?",
            "convert_currency",
            {"amount": amount, "source": source, "target": target},
        ),
        (f"Start a timer that rings in {minutes} minutes.", "set_timer", {"minutes": minutes}),
        (f"Where is my order {order}?", "track_order", {"order_id": order}),
        (
            f"Ship order {order} by {'express' if express else 'ordinary'} post.",
            "ship_order",
            {"order_id": order, "express": express},
        ),
        (f"What is the {rng.choice(('first', 'last', 'second'))} letter of the word {rng.choice(WORDS)}?", "", {}),
    ]
    return rng.choice(choices)


def requests(items: int, seed: int, **_: Any) -> dict[str, datasets.Dataset]:
    rng = random.Random(seed)
    drawn = {question: (name, arguments) for question, name, arguments in (_request(rng) for _ in range(items * 20))}
    docs = [{"question": q, "tool": name, "arguments": json.dumps(arguments)} for q, (name, arguments) in drawn.items()]
    return {"test": datasets.Dataset.from_list(docs[:items])}


def calls_rightly(doc: dict[str, Any], replies: list[str]) -> dict[str, float]:
    """The runner gives a reply's parsed calls as JSON, one a line, and otherwise its text."""
    try:
        call = json.loads(replies[0])
        made = (call["name"], _plain(json.loads(call["arguments"])))
    except (ValueError, TypeError, KeyError, AttributeError):
        answered_in_words = bool(replies[0].strip()) and not replies[0].startswith('{"name"')
        return {"acc": float(answered_in_words and not doc["tool"])}
    return {"acc": float(made == (doc["tool"], _plain(json.loads(doc["arguments"]))))}


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value.casefold() if isinstance(value, str) else value for name, value in arguments.items()}
