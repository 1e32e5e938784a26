"""Runs on their way to MLflow. Each is a folder that always holds a true outcome, so none is lost to a kill."""

import secrets
import shutil
import time
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from dropgate import paths
from dropgate.errors import DropgateError, TransientError
from dropgate.outcome.parts import Conclusion
from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import Standing
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.damage import DAMAGED, set_aside

STATE = ".outcome.json"


class Envelope:
    """Locked for as long as its owner lives. Files put in `folder` become the run's artifacts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = FileLock(f"{folder}.lock", thread_local=False)
        self._lock.acquire(blocking=False)

    @classmethod
    def new(cls) -> Self:
        envelope = cls(paths.home("outbox") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
        envelope.folder.mkdir()
        return envelope

    def keep(self, outcome: Outcome) -> None:
        paths.write_atomically(self.folder / STATE, outcome.model_dump_json())

    def deliver(self, registry: Registry, standing: Standing | None = None) -> Outcome:
        outcome = Outcome.from_json((self.folder / STATE).read_text(encoding="utf-8"))
        if outcome.run_id is None or not registry.runs.has(outcome.run_id):
            outcome = registry.runs.open(outcome)
            self.keep(outcome)
        outcome = outcome.having(Conclusion(next_step=outcome.next_step.replace("{run}", str(outcome.run_id))))
        registry.runs.log(outcome, self.folder, standing)
        if standing is None:
            registry.states.refresh(outcome.slot)
        return outcome

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        Path(self._lock.lock_file).unlink(missing_ok=True)
        self.release()

    def release(self) -> None:
        self._lock.release()


def any_run_is_live() -> bool:
    try:
        for folder in (path for path in paths.home("outbox").iterdir() if path.is_dir()):
            Envelope(folder).release()
    except Timeout:
        return True
    return False


def deliver_abandoned(registry: Registry) -> None:
    """Runs that were killed, or that ended while MLflow was away."""
    for folder in sorted(path for path in paths.home("outbox").iterdir() if path.is_dir()):
        try:
            envelope = Envelope(folder)
        except Timeout:
            continue
        try:
            if (folder / STATE).exists():
                envelope.deliver(registry)
            if not any(folder.glob(f"{STATE}{DAMAGED}*")):
                envelope.discard()
        except (DropgateError, OSError) as error:  # One record must not hold up the others.
            if isinstance(error, TransientError):
                registry.models.slots()  # Raises if the trouble is MLflow's, and not this record's.
            progress.say(f"The run in {folder} cannot be delivered: {str(error)[:200]}")
        except Exception as error:
            set_aside(folder / STATE, repr(error))
        finally:
            envelope.release()
