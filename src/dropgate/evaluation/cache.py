"""This host's response cache: every reply as it arrives, what boots and probes showed, and the engine's crashes."""

import secrets
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Literal, Self, TypeVar

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from dropgate import paths
from dropgate.engine.candidate import Candidate
from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.engine.server.variables import shaping_variables
from dropgate.errors import InfrastructureError, InputError
from dropgate.evaluation.requests import Reply
from dropgate.hardware.machine import Machine
from dropgate.runtime.damage import set_aside
from dropgate.runtime.host_faults import database_advice, host_fault
from dropgate.runtime.values import Frozen, fingerprint

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
FORMAT = 1
REHEARSAL = "-rehearsal"
"""A rehearsal keeps its replies apart, and only until its verdict: the incumbent's own are what it is compared with."""
SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS replies (evidence TEXT, request TEXT, reply TEXT, PRIMARY KEY (evidence, request));
CREATE TABLE IF NOT EXISTS notes (evidence TEXT, name TEXT, note TEXT, PRIMARY KEY (evidence, name));
PRAGMA user_version = {FORMAT};
"""
DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
"""The first is a missing table, or text that is not UTF-8. Any other code is the host's trouble."""
CRASHES_FILE = "deaths.json"


class Crashes(Frozen):
    """Of the engine, while the replies were gathered. They go wherever the replies go."""

    format: Literal[1] = 1
    causes: dict[str, RootCause] = Field(default_factory=dict)


def cache_key(candidate: Candidate, machine: Machine) -> str:
    """Replies are reused only under the same candidate, kind of GPU, driver and variables; a request's key adds the
    prompt."""
    return fingerprint(candidate.id, machine.gpu, machine.driver, *filter(None, [shaping_variables()]))[:32]


class _Database:
    def __init__(self) -> None:
        self._path = paths.home() / "evidence.db"
        self._lock = FileLock(f"{self._path}.lock")
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    def run(self, work: Callable[[sqlite3.Connection], T], *, again: bool = True) -> T:
        """In one transaction. A damaged database gives way to an empty one."""
        try:
            with self._connection or self._connect() as connection:
                return work(connection)
        except (sqlite3.DatabaseError, ValidationError) as error:
            if not again or getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF not in DAMAGE:
                fix = database_advice(self._path.name, str(error))
                raise host_fault() or InfrastructureError(f"{self._path} cannot be used: {error}.", fix) from None
            self.close()
            with self._lock:
                if self._path.exists() and self._path.stat().st_ino == self._inode:  # Or another run has done it.
                    set_aside(self._path, error)
        return self.run(work, again=False)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> sqlite3.Connection:
        with self._lock:
            self._connection = connection = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
            self._inode = self._path.stat().st_ino
            if (found := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                message = f"{self._path} has format {found}, and this dropgate reads {FORMAT}."
                raise InputError(message, "Upgrade dropgate.")
            if found == 0:
                connection.executescript(SCHEMA)
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection


def _once(work: Callable[[sqlite3.Connection], T]) -> T:
    with closing(_Database()) as database:
        return database.run(work)


class ResponseCache:
    def __init__(self, key: str) -> None:
        self.key = key

    def replies(self) -> dict[str, Reply]:
        query = ("SELECT request, reply FROM replies WHERE evidence = ?", (self.key,))
        return _once(lambda database: {key: Reply.model_validate_json(text) for key, text in database.execute(*query)})

    def writer(self) -> "ReplyWriter":
        return ReplyWriter(self.key)

    def note(self, name: str) -> str | None:
        return self._read_note(name, str)

    def recall(self, name: str, kind: type[M]) -> M | None:
        return self._read_note(name, kind.model_validate_json)

    def keep_note(self, name: str, note: str) -> None:
        _once(
            lambda database: database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", (self.key, name, note))
        )

    def crashes(self) -> Crashes:
        return self.recall(CRASHES_FILE, Crashes) or Crashes()

    def keep_crashes(self, more: Crashes) -> None:
        if more.causes:
            self.keep_note(CRASHES_FILE, Crashes(causes=self.crashes().causes | more.causes).model_dump_json())

    def keep_crash(self, cause: RootCause) -> None:
        self.keep_crashes(Crashes(causes={secrets.token_hex(8): cause}))

    def forget(self) -> None:
        def delete(database: sqlite3.Connection) -> None:
            database.execute("DELETE FROM replies WHERE evidence = ?", (self.key,))
            database.execute("DELETE FROM notes WHERE evidence = ?", (self.key,))

        _once(delete)

    def forget_replies(self, requests: Iterable[str]) -> None:
        rows = [(self.key, request) for request in requests]
        _once(lambda database: database.executemany("DELETE FROM replies WHERE evidence = ? AND request = ?", rows))

    def _read_note(self, name: str, parse: Callable[[str], T]) -> T | None:
        query = ("SELECT note FROM notes WHERE evidence = ? AND name = ?", (self.key, name))
        return _once(lambda database: next((parse(text) for (text,) in database.execute(*query)), None))


class ReplyWriter:
    def __init__(self, key: str) -> None:
        self._key = key
        self._database = _Database()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def keep(self, replies: Iterable[tuple[str, Reply]]) -> None:
        rows = [(self._key, request, reply.model_dump_json(exclude_defaults=True)) for request, reply in replies]
        self._database.run(
            lambda database: database.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", rows)
        )
