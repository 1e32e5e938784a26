"""Runs as their tags describe them, and finding one by what a person types."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal

from mlflow.entities import Run
from pydantic import Field

from dropgate.errors import InputError
from dropgate.findings import some
from dropgate.outcome.standing import Decision, Standing
from dropgate.registry.connection import EXPERIMENT, SANDBOX, Connection, reaching
from dropgate.runtime.values import Frozen

LATEST = "latest"
STANDING_TAG, DECISION_TAG, HEARTBEAT_TAG = "standing", "decision", "pulse"
PAGE = 200


class Heartbeat(Frozen):
    """A running run's last word of itself."""

    format: Literal[1] = 1
    at_s: float
    stage: str = ""
    progress: str = ""
    left_s: float | None = None
    """Of that step."""
    waits_for: str = ""
    envelope: str = ""
    """Its folder in the outbox of the home that `home` identifies."""
    home: str = ""


class RunSummary(Frozen):
    run_id: str
    model: str
    name: str
    kind: str
    host: str
    slot: str
    verdict: str
    stage: str
    reason: str
    promoted: bool
    started_s: float
    state: str = ""
    """Empty for one from before there were states, until `status` or `runs` has seen to it."""
    standing: Standing | None = Field(default=None, exclude=True)
    decision: Decision | None = Field(default=None, exclude=True)
    heartbeat: Heartbeat | None = Field(default=None, exclude=True)
    tags: dict[str, str] = Field(default_factory=dict, exclude=True)
    """With its parameters."""


class Listing:
    def __init__(self, connection: Connection) -> None:
        self._mlflow = connection

    def get(self, run_id: str) -> RunSummary:
        with reaching():
            return _summary(self._mlflow.client.get_run(run_id))

    def search(self, *clauses: str, page: int = PAGE, own: bool = False) -> Iterator[RunSummary]:
        """Newest first. A machine that is not trusted sees the official runs beside its own, unless `own`."""
        names = [SANDBOX, *[EXPERIMENT] * (not own)] if self._mlflow.site.not_trusted else [EXPERIMENT]
        with reaching():
            found = filter(None, map(self._mlflow.client.get_experiment_by_name, names))
            experiments, token = [each.experiment_id for each in found], None
        while experiments:
            with reaching():
                runs = self._mlflow.client.search_runs(
                    experiments, " AND ".join(clauses), max_results=page, page_token=token
                )
            yield from map(_summary, runs)
            if not (token := runs.token):
                return

    def matching(self, name: str) -> list[str]:
        """The ids that a name could mean: an id, its beginning, or `latest`."""
        if (name := name.strip().lower()) == LATEST:
            return [run.run_id for run in islice(self.search("tags.slot LIKE '%'", page=1), 1)]
        if not re.fullmatch("[0-9a-f]{1,32}", name):
            return []
        return [name] if len(name) == 32 else [run.run_id for run in self.search(f"run_id LIKE '{name}%'")]

    def find(self, name: str) -> str:
        return only(name, self.matching(name))


def only(name: str, ids: list[str]) -> str:
    if len(ids) > 1:
        raise InputError(f"{name!r} begins several runs' ids: {some(ids)}.", "Give more of it.")
    if not ids:
        raise InputError(
            f"{name[:80]!r} is not a run id, the beginning of one, or a latest run.", "`dropgate runs` lists them."
        )
    return ids[0]


def _summary(run: Run) -> RunSummary:
    tags = run.data.tags
    plain = {
        name: tags.get(name, "") for name in ("model", "kind", "host", "slot", "verdict", "stage", "reason", "state")
    }
    known: dict[str, object] = {
        "decision": Decision.model_validate_json(tags[DECISION_TAG]) if tags.get(DECISION_TAG) else None
    }
    with suppress(KeyError, ValueError):  # Anyone may edit a tag, and these two are written again.
        known["standing"] = Standing.model_validate_json(tags[STANDING_TAG])
    with suppress(KeyError, ValueError):
        known["heartbeat"] = Heartbeat.model_validate_json(tags[HEARTBEAT_TAG])
    known |= {"run_id": run.info.run_id, "name": run.info.run_name, "started_s": run.info.start_time / 1000}
    known |= {"promoted": tags.get("promoted") == "true", "tags": run.data.params | tags}
    return RunSummary.model_validate(plain | known)
