"""The SQLite file that holds the log and the state.

Both are in one file so that their writes are ordered: no crash leaves a checkpoint without the outputs that it covers,
and one snapshot is a consistent backup.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orcast.common.errors import OrcastError
from orcast.common.files import OWNER_ONLY_MODE

SCHEMA_VERSION = 1

_PRAGMAS = "PRAGMA journal_size_limit = 4000000;"
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE topics (name TEXT PRIMARY KEY, id TEXT NOT NULL, end_offset INTEGER NOT NULL);
CREATE TABLE batches (
    topic TEXT NOT NULL, start_offset INTEGER NOT NULL, end_offset INTEGER NOT NULL,
    timestamp_ms INTEGER NOT NULL, messages BLOB NOT NULL
);
CREATE UNIQUE INDEX batches_by_offset ON batches (topic, end_offset);
CREATE INDEX batches_by_time ON batches (topic, timestamp_ms, start_offset);
CREATE TABLE checkpoints (store TEXT PRIMARY KEY, token TEXT NOT NULL, checkpoint TEXT);
CREATE TABLE entries (
    store TEXT NOT NULL, state_key TEXT NOT NULL, field_name TEXT NOT NULL, value BLOB NOT NULL,
    UNIQUE (store, state_key, field_name)
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class StorageError(OrcastError):
    """SQLite failed, as on a full disk. The transaction was rolled back."""


@contextmanager
def translate_sqlite_errors(path: Path) -> Iterator[None]:
    """Convert SQLite's errors, which contain no stored values, to a `StorageError` that names `path`."""
    try:
        yield
    except sqlite3.Error as error:
        raise StorageError(f"{path}: {error}") from None


class Database:
    """A thread-safe connection to the file at `path`, which is created if it is missing. Reads never wait for a write.

    Raises:
        OrcastError: The file is not a usable database, or has a newer schema version.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch(OWNER_ONLY_MODE)
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()
        with translate_sqlite_errors(path):
            self._writer = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            [version] = self._writer.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA_VERSION:
                raise OrcastError(f"{path} has schema version {version}; expected {SCHEMA_VERSION}. Upgrade orcast")
            self._writer.executescript(_PRAGMAS + (_SCHEMA if version == 0 else ""))
            self._reader = sqlite3.connect(path, isolation_level=None, check_same_thread=False)

    def fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        with self._read_lock, translate_sqlite_errors(self.path):
            return self._reader.execute(query, parameters).fetchall()

    @contextmanager
    def open_transaction(self, *, is_durable: bool) -> Iterator[sqlite3.Connection]:
        """Run a write transaction.

        Args:
            is_durable: Whether the commit waits for the disk. If not, it survives a killed process, but a power failure
                may undo it and any later transactions that were not durable.
        """
        with self._write_lock, translate_sqlite_errors(self.path):
            self._writer.executescript(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}; BEGIN IMMEDIATE")
            try:
                yield self._writer
                self._writer.commit()
            finally:
                self._writer.rollback()

    def release_free_pages(self) -> None:
        """Return unused pages to the file system, in steps that each delay other writers only briefly."""
        while self.fetch_rows("PRAGMA freelist_count")[0][0]:
            with self._write_lock, translate_sqlite_errors(self.path):
                self._writer.executescript("PRAGMA incremental_vacuum(500)")
        with self._write_lock, translate_sqlite_errors(self.path):
            self._writer.executescript("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        with self._read_lock, self._write_lock:
            self._reader.close()
            self._writer.close()
