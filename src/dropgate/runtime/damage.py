"""A file of dropgate's own that no longer reads is set aside and named, and the work goes on without it."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from dropgate.runtime import progress

M = TypeVar("M", bound=BaseModel)
DAMAGED = ".damaged-"


def read_stored(path: Path, kind: type[M]) -> M | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        set_aside(path, error)
        return None


def set_aside(path: Path, why: object) -> None:
    """With the journal that SQLite keeps beside a database."""
    aside = f"{path}{DAMAGED}{time.time_ns()}"
    for ending in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{ending}").rename(aside + ending)
    progress.say(f"{path} is damaged ({' '.join(str(why).split())[:120]}), and was set aside as {Path(aside).name}.")
