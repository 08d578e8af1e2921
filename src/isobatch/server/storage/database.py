"""The data folder: one SQLite database, the files beside it, and a lock that keeps a second server out."""

import contextlib
import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from isobatch.errors import SetupError, os_errors
from isobatch.protocol.conventions import OF_FORMAT_1

VERSION = 4
APPLICATION_ID = 0x69736F62
LOADS = """CREATE TABLE loads (
    arrival INTEGER, line INTEGER, record BLOB, PRIMARY KEY (arrival, line)
) WITHOUT ROWID"""
SCHEMA = f"""
CREATE TABLE files (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
    purpose TEXT NOT NULL, filename TEXT NOT NULL, bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL,
    on_disk INTEGER NOT NULL DEFAULT 1  -- Deleting only sets expires_at, since a batch may need the bytes.
);
CREATE INDEX files_by_tenant ON files (tenant, number);
CREATE INDEX files_by_expiry ON files (on_disk, expires_at);
CREATE TABLE batches (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
    endpoint TEXT NOT NULL, input_file_id TEXT NOT NULL, metadata BLOB, output_seconds INTEGER NOT NULL,
    model TEXT NOT NULL, identity TEXT NOT NULL, status TEXT NOT NULL,
    reason TEXT,  -- The error code for rows that are left when it ends.
    errors BLOB, output_file_id TEXT, error_file_id TEXT,
    total INTEGER,  -- NULL until the input has been read.
    completed INTEGER NOT NULL DEFAULT 0, failed INTEGER NOT NULL DEFAULT 0,
    record_bytes INTEGER NOT NULL DEFAULT 0, prompt_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0, completion_tokens INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL, in_progress_at INTEGER, finalizing_at INTEGER,
    cancelling_at INTEGER, ended_at INTEGER, conventions BLOB, numerics INTEGER NOT NULL DEFAULT 1,
    arrival INTEGER,  -- Its place in the statistics, unless it began under others.
    reasoning_tokens INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX batches_by_tenant ON batches (tenant, number);
CREATE INDEX batches_by_end ON batches (ended_at);
CREATE TABLE rows (
    batch INTEGER NOT NULL, line INTEGER NOT NULL, turn INTEGER NOT NULL, custom_id TEXT, key TEXT NOT NULL,
    start INTEGER NOT NULL, size INTEGER NOT NULL, succeeded INTEGER, record BLOB,
    reserved INTEGER NOT NULL DEFAULT 0,  -- Its part of record_bytes until it has a record.
    UNIQUE (batch, line)
);
CREATE INDEX rows_to_run ON rows (batch, turn) WHERE succeeded IS NULL;
CREATE TABLE usage (
    tenant TEXT, day TEXT, kind TEXT, requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER,
    completion_tokens INTEGER, PRIMARY KEY (tenant, day, kind)
) WITHOUT ROWID;
CREATE TABLE statistics (id INTEGER PRIMARY KEY CHECK (id = 1), state BLOB NOT NULL);
{LOADS};
"""


class Database:
    """One connection behind a lock, which any thread may use."""

    def __init__(self, folder: Path) -> None:
        self.files = folder / "files"
        self._mutex = threading.RLock()
        path = folder / "server.sqlite"
        with os_errors(f"--data {folder} cannot be used as a folder"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._open(path)
            self.files.mkdir(0o700, exist_ok=True)
        except (OSError, sqlite3.Error, SetupError) as error:
            os.close(self._lock)
            if isinstance(error, BlockingIOError):
                raise SetupError(f"Another server is using {folder}. Give this one its own --data.") from None
            raise SetupError(f"{path} cannot be used: {getattr(error, 'strerror', error)}.") from error

    def _open(self, path: Path) -> None:
        # Files that the database does not list are removed, so they must be known to be ours.
        if not (path.exists() and path.stat().st_size) and self.files.exists() and any(self.files.iterdir()):
            raise SetupError(f"it is missing, and {self.files} is not empty")
        path.touch(0o600)
        self._db = db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        db.row_factory = sqlite3.Row
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};"
            db.executescript(f"PRAGMA auto_vacuum = FULL; BEGIN; {SCHEMA} {stamp} COMMIT;")
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise SetupError("it is another program's database")
        if not 1 <= (version := db.execute("PRAGMA user_version").fetchone()[0]) <= VERSION:
            raise SetupError(f"it has the version {version}, and this isobatch reads {VERSION}")
        _migrate(db, version)
        db.executescript(
            """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
               PRAGMA journal_size_limit = 8000000; PRAGMA fullfsync = ON;"""
        )

    def close(self) -> None:
        with self._mutex:
            self._db.close()
            os.close(self._lock)

    def all(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._mutex:
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """On disk when the outermost one ends."""
        with self._mutex:
            if self._db.in_transaction:
                yield self._db
                return
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield self._db


def _migrate(db: sqlite3.Connection, version: int) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        if version < 2:
            db.execute("ALTER TABLE batches ADD COLUMN conventions BLOB")
            db.execute("UPDATE batches SET conventions = ?", (msgspec.json.encode(OF_FORMAT_1),))
            db.execute("ALTER TABLE batches ADD COLUMN arrival INTEGER")
            db.execute("ALTER TABLE rows ADD COLUMN reserved INTEGER NOT NULL DEFAULT 0")
            db.execute(LOADS)
        if version < 3:
            db.execute("ALTER TABLE batches ADD COLUMN numerics INTEGER NOT NULL DEFAULT 1")
        if version < 4:
            db.execute("ALTER TABLE batches ADD COLUMN reasoning_tokens INTEGER NOT NULL DEFAULT 0")
            db.execute(f"PRAGMA user_version = {VERSION}")


def remove_unused(folder: Path) -> None:
    """Empties a folder whose server never started, unless another has taken it meanwhile."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (folder / "files").rmdir()
        for path in folder.glob("server.sqlite*"):
            path.unlink()
