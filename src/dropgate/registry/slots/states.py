"""Keeps what MLflow says of each run, version and slot true to the ledger.

It decides nothing, so it takes no lock: whatever it leaves undone or does too late, the next refresh mends.
"""

import time
from collections.abc import Sequence

from dropgate.errors import InputError
from dropgate.findings import Verdict
from dropgate.outcome.standing import ENDED, Standing, State, at_its_end, rejected
from dropgate.registry.connection import Connection
from dropgate.registry.runs.listing import Listing, RunSummary
from dropgate.registry.runs.records import Runs
from dropgate.registry.slots.history import History
from dropgate.registry.slots.home_page import home_page
from dropgate.registry.slots.ledger import Ledger
from dropgate.registry.slots.models import Models
from dropgate.registry.slots.version import Version
from dropgate.runtime import progress

LOST_AFTER_S = 600
"""Of silence. A run that was only cut off says that it is running again."""


class States:
    def __init__(self, connection: Connection, runs: Runs, models: Models, ledger: Ledger) -> None:
        self._mlflow, self._listing = connection, Listing(connection)
        self._runs, self._models, self._ledger = runs, models, ledger

    def refresh(self, slot: str | None = None) -> None:
        """Of one slot, or of all and of runs from before there were states. Its trouble is only told."""
        try:
            self._refresh(slot)
        except Exception as error:  # The alias may just have moved, and that is what the caller must hear.
            progress.say(f"The states in MLflow may be out of date until the next `dropgate status`. {error}")

    def _refresh(self, only: str | None) -> None:
        within = [f"tags.slot = '{only}'"] if only else []
        runs = list(self._listing.search(*within, f"tags.state != '{State.ENDED}'", own=True))
        for run in list(self._listing.search(*within, "tags.state IS NULL", "tags.dropgate_format = '1'", own=True)):
            if run.verdict == Verdict.PASS or run.promoted:
                runs.append(run)
            else:
                self._runs.mark(run.run_id, ENDED)
        for run in (run for run in runs if _is_lost(run) and not run.verdict):
            self._runs.mark(run.run_id, ENDED.model_copy(update={"why": f"{run.host} fell silent before its verdict"}))
        judged = [run for run in runs if run.verdict and (run.state != State.RUNNING or _is_lost(run))]
        official = not self._mlflow.site.not_trusted
        registered = self._models.slots() if official else []
        for slot in [only] if only else sorted({*registered, *(run.slot for run in judged)}):
            history, versions = self._ledger.of(slot), self._models.versions(slot)
            now = [self._restate(run, history, versions) for run in judged if run.slot == slot]
            if slot in registered:
                standings = {v.version: in_slot(v.candidate_id, slot, history) or ENDED for v in versions}
                for version in (
                    each for each in versions if each.standing != standings[each.version].model_dump_json()
                ):
                    self._models.mark(slot, version.version, standings[version.version])
                self._describe(slot, history, versions, standings, [run for run in now if run.state == State.WAITING])

    def _restate(self, run: RunSummary, history: History, versions: Sequence[Version]) -> RunSummary:
        try:
            standing = self._standing(run, history, versions)
            if standing != run.standing or standing.state != run.state:
                self._runs.restate(self._runs.outcome(run.run_id), standing)
        except InputError:  # Its record is gone, or is a later dropgate's.
            return run
        return run.model_copy(update={"state": standing.state.value, "standing": standing})

    def _standing(self, run: RunSummary, history: History, versions: Sequence[Version]) -> Standing:
        candidate_id = run.tags.get("candidate_id", "")
        held = in_slot(candidate_id, run.slot, history)
        if held and (run.promoted or any(version.run_id == run.run_id for version in versions)):
            return held
        if run.decision and run.verdict != Verdict.ERROR:
            return rejected(run.decision)
        own = (
            run.standing if run.standing and run.state == State.WAITING else at_its_end(self._runs.outcome(run.run_id))
        )
        if own.state is not State.WAITING:
            return own
        for entry in history.entries:
            if entry.done and entry.holder.candidate_id == candidate_id and entry.move.at_s > run.started_s:
                return Standing(state=State.ENDED, why=f"Its candidate became version {entry.move.version} without it")
        same = f"params.candidate_id = '{candidate_id}'", f"tags.slot = '{run.slot}'", "tags.variant IS NULL"
        for later in self._listing.search(*same, f"start_time > {round(1000 * run.started_s)}", own=True):
            if later.verdict in (Verdict.PASS, Verdict.FAIL) and later.tags.get("suite") == run.tags.get("suite"):
                return Standing(state=State.ENDED, why=f"Run {later.run_id} has judged its candidate again")
        return own

    def _describe(
        self,
        slot: str,
        history: History,
        versions: Sequence[Version],
        standings: dict[int, Standing],
        waiting: Sequence[RunSummary],
    ) -> None:
        judged = None
        if history.incumbent and self._runs.has(history.incumbent.run_id):
            judged = self._runs.outcome(history.incumbent.run_id)
        self._models.describe(slot, home_page(slot, history, versions, standings, waiting, judged, self._runs))


def _is_lost(run: RunSummary) -> bool:
    return (
        run.state == State.RUNNING
        and time.time() - (run.heartbeat.at_s if run.heartbeat else run.started_s) > LOST_AFTER_S
    )


def in_slot(candidate_id: str, slot: str, history: History) -> Standing | None:
    """None for a candidate that has never been in production."""
    held = history.incumbent if history.incumbent and history.incumbent.candidate_id == candidate_id else None
    entries = [entry for entry in history.entries if entry.done or (held and entry.holder.candidate_id == candidate_id)]
    last = max((n for n, entry in enumerate(entries) if entry.holder.candidate_id == candidate_id), default=None)
    after = None if last is None or last + 1 == len(entries) else entries[last + 1]
    if held:
        what = f"as version {held.version} of {slot}"
        if last is None or after:
            return Standing(state=State.IN_PRODUCTION, what=what, why="The alias was moved to it in MLflow itself")
        move = entries[last].move
        return Standing(state=State.IN_PRODUCTION, what=what, by=move.by, at_s=move.at_s, why=move.why)
    if last is None:
        return None
    what = f"from version {entries[last].holder.version} of {slot}"
    if after is None or (after.removed and after.removed.candidate_id == candidate_id):
        return Standing(state=State.ROLLED_BACK, what=what, why="It was taken out in MLflow, where no reason is kept")
    state, move = State.ROLLED_BACK if after.move.rollback else State.REPLACED, after.move
    return Standing(state=state, what=f"{what} to version {move.version}", by=move.by, at_s=move.at_s, why=move.why)
