"""A slot's model versions and the moves of its alias, as their tags hold them."""

import json
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field

from dropgate.runtime.values import Frozen

MOVE_TAG = "move_"
SERVING_TAG = "serving_"
BEAT_TAG = "beat_"


class Move(Frozen):
    format: Literal[1] = 1
    version: int
    replaced: int | None
    by: str
    at_s: float
    why: str
    rollback: bool = False


class Beat(Frozen):
    """The last sign of life from a host's `serve`."""

    format: Literal[1] = 1
    at_s: float
    home: str


class Version(Frozen):
    version: int
    model: str
    run_id: str
    candidate_id: str
    digest: str
    engine: str
    previous: int | None = None
    """What a rollback from it restores."""
    moves: tuple[Move, ...] = ()
    """Those that made it the incumbent, oldest first."""
    serving: dict[str, str] = Field(default_factory=dict)
    """What each host's `serve` last said of it."""
    beats: dict[str, Beat] = Field(default_factory=dict, exclude=True)
    weights_run: str | None = Field(default=None, exclude=True)
    weights_freed: bool = Field(default=False, exclude=True)
    """`gc` has removed them from that run."""
    standing: str = Field(default="", exclude=True)
    """As MLflow shows it."""
    kernel_path: str | None = Field(default=None, exclude=True)
    site_engine: str | None = Field(default=None, exclude=True)
    scores: dict[str, float] = Field(default_factory=dict, exclude=True)
    items_used: dict[str, int] = Field(default_factory=dict, exclude=True)
    """Of the scores that are from part of a task."""
    digests: frozenset[str] = Field(default=frozenset(), exclude=True)
    """Its own, its model's without companions, and its source's."""

    @property
    def moved_s(self) -> float:
        return self.moves[-1].at_s if self.moves else 0

    @classmethod
    def from_tags(cls, number: str, tags: Mapping[str, str]) -> Self:
        def under(prefix: str) -> dict[str, str]:
            return {name.removeprefix(prefix): tags[name] for name in sorted(tags) if name.startswith(prefix)}

        plain = {name: tags[name] for name in cls.model_fields if tags.get(name, "none") != "none"}
        moves = [json.loads(text) for text in under(MOVE_TAG).values()]
        derived = {"version": number, "scores": json.loads(tags.get("scores", "{}")), "moves": moves}
        derived["items_used"] = json.loads(tags.get("items_used", "{}"))
        derived["beats"] = {host: json.loads(text) for host, text in under(BEAT_TAG).items()}
        digests = {
            tags["digest"],
            tags.get("own_digest"),
            json.loads(tags.get("conversion", "{}")).get("source_digest"),
        }
        return cls.model_validate(plain | derived | {"serving": under(SERVING_TAG), "digests": digests - {None}})
