"""Evidence on this host: every reply as it arrives, and what boots and probes showed."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from typing import Self

from filelock import FileLock

from dropgate import paths
from dropgate.engine.candidate import Candidate
from dropgate.errors import InputError
from dropgate.evaluation.requests import Reply
from dropgate.hardware.machine import Machine
from dropgate.values import fingerprint

FORMAT = 1
REHEARSAL = "-rehearsal"
"""A rehearsal keeps its replies apart, and only until its verdict: the incumbent's own are what it is held against."""
SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS replies (evidence TEXT, request TEXT, reply TEXT, PRIMARY KEY (evidence, request));
CREATE TABLE IF NOT EXISTS notes (evidence TEXT, name TEXT, note TEXT, PRIMARY KEY (evidence, name));
PRAGMA user_version = {FORMAT};
"""


def evidence_key(candidate: Candidate, machine: Machine) -> str:
    """Replies are reused only under the same candidate, kind of card and driver; a request's key adds the prompt."""
    return fingerprint(candidate.id, machine.gpu, machine.driver)[:32]


def _connect() -> sqlite3.Connection:
    path = paths.home() / "evidence.db"
    with FileLock(f"{path}.lock"):
        connection = sqlite3.connect(path, timeout=60, check_same_thread=False)
        found = connection.execute("PRAGMA user_version").fetchone()[0]
        if found > FORMAT:
            connection.close()
            raise InputError(f"{path} has format {found}, and this dropgate reads {FORMAT}.", "Upgrade dropgate.")
        if found == 0:
            connection.executescript(SCHEMA)
    connection.execute("PRAGMA synchronous = NORMAL")
    return connection


class Evidence:
    def __init__(self, key: str) -> None:
        self.key = key

    def replies(self) -> dict[str, Reply]:
        with closing(_connect()) as database:
            rows = database.execute("SELECT request, reply FROM replies WHERE evidence = ?", (self.key,))
            return {request: Reply.model_validate_json(reply) for request, reply in rows}

    def writer(self) -> "ReplyWriter":
        return ReplyWriter(self.key)

    def note(self, name: str) -> str | None:
        with closing(_connect()) as database:
            row = database.execute(
                "SELECT note FROM notes WHERE evidence = ? AND name = ?", (self.key, name)
            ).fetchone()
        return None if row is None else str(row[0])

    def keep_note(self, name: str, note: str) -> None:
        with closing(_connect()) as database, database:
            database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", (self.key, name, note))

    def forget(self) -> None:
        with closing(_connect()) as database, database:
            database.execute("DELETE FROM replies WHERE evidence = ?", (self.key,))
            database.execute("DELETE FROM notes WHERE evidence = ?", (self.key,))


class ReplyWriter:
    def __init__(self, key: str) -> None:
        self._key = key
        self._database = _connect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def keep(self, replies: Iterable[tuple[str, Reply]]) -> None:
        rows = [(self._key, request, reply.model_dump_json(exclude_defaults=True)) for request, reply in replies]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", rows)
