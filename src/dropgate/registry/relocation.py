"""MLflow stores where each run's files are as an absolute path. A home that was moved or copied makes those its own."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from dropgate import paths
from dropgate.runtime import progress

PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
LOCK_WAIT_S = 20


def relocate(database: Path) -> None:
    """Nothing outside this home is changed, and a kill leaves it to be done again."""
    if not database.exists():
        return
    with closing(sqlite3.connect(database, timeout=LOCK_WAIT_S)) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE name LIKE 'dropgate%'"
        for (address,) in connection.execute(query).fetchall() if tables >= dict(PATH_COLUMNS).keys() else ():
            was, now = Path(url2pathname(urlsplit(address).path)), paths.home("artifacts")
            ours = address.startswith("file:") and was.name == now.name
            if ours and not (os.path.exists(was) and was.samefile(now)):  # noqa: PTH110 (it may be closed to us)
                progress.say(f"This home was at {was.parent}. Its records now name {now.parent}.")
                for (run_id,) in connection.execute("SELECT run_uuid FROM runs").fetchall():
                    _take_missing(was / run_id, now / run_id)
                _leave_downloads(was.parent)
                with connection:
                    _rewrite(connection, address, now.as_uri())
                    _rewrite(connection, str(was), str(now))


def _take_missing(theirs: Path, ours: Path) -> None:
    """Earlier releases went on writing to the old path."""
    for folder, _, names in os.walk(theirs):
        for source in (Path(folder, name) for name in names):
            if not (target := ours / source.relative_to(theirs)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                Path(shutil.copyfile(source, target.with_name(".partial"))).replace(target)


def _leave_downloads(original: Path) -> None:
    """What the original fetched into the hub's cache is not a copy's to free."""
    for mark in paths.home("pulled").iterdir():
        if os.path.exists(original / "pulled" / mark.name):  # noqa: PTH110
            mark.unlink()


def _rewrite(connection: sqlite3.Connection, was: str, now: str) -> None:
    for table, column in PATH_COLUMNS:
        connection.execute(
            f"UPDATE {table} SET {column} = :now || substr({column}, length(:was) + 1) "
            f"WHERE substr({column} || '/', 1, length(:was) + 1) = :was || '/'",
            {"was": was, "now": now},
        )
