"""What the file importer remembers: each file's result, and each case as it was last exported."""

import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from orcast.board.service_status import FileResult
from orcast.common.errors import OrcastError
from orcast.common.files import OWNER_ONLY_MODE
from orcast.schemas.records import CaseRecord
from orcast.streams.backends.sqlite.database import translate_sqlite_errors

_SCHEMA_VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, is_watched INTEGER NOT NULL, content TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS cases (case_id TEXT PRIMARY KEY, day TEXT, missing_since REAL, content TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS cases_by_day ON cases (day);
CREATE INDEX IF NOT EXISTS cases_by_missing_time ON cases (missing_since);
PRAGMA user_version = {_SCHEMA_VERSION};
"""
_MAX_UNWATCHED_FILES = 20


class ImportedFile(BaseModel):
    """A file that has been read.

    Attributes:
        size_bytes: Its size at that time.
        modified_ns: Its modification time at that time, in nanoseconds since the epoch.
        digest: The SHA-256 of its content.
        result: What the Status page shows.
    """

    size_bytes: int
    modified_ns: int
    digest: str
    result: FileResult


class ExportedCase(BaseModel):
    """A case of an imported table.

    Attributes:
        case_id: The case.
        file_name: The last file that listed it.
        exported_at: That file's modification time, in epoch seconds.
        is_history: Whether it had already ended when it was first imported, and so bypassed the log.
        digests: A hash of the content of each record that was sent, by the record's identity.
        booking: Its latest booking, unless it is history.
        day: The site and working day of that booking, as "main 2027-03-02".
        missing_since: When a newer export of that day first lacked it, in epoch seconds.
        missing_from: The name of that export.
        is_removable: Whether it is still to be cancelled for being missing.
        is_removed: Whether it has been cancelled for being missing.
    """

    case_id: str
    file_name: str
    exported_at: float
    is_history: bool = False
    digests: dict[str, str] = {}
    booking: CaseRecord | None = None
    day: str | None = None
    missing_since: float | None = None
    missing_from: str | None = None
    is_removable: bool = False
    is_removed: bool = False


class ImportState:
    """The importer's SQLite file at `path`. It is thread-safe, and its methods raise `StorageError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        path.touch(OWNER_ONLY_MODE)
        with translate_sqlite_errors(path):
            self._connection = sqlite3.connect(path, check_same_thread=False, timeout=30)
            [version] = self._connection.execute("PRAGMA user_version").fetchone()
            if version > _SCHEMA_VERSION:
                raise OrcastError(f"{path} has schema version {version}; expected {_SCHEMA_VERSION}. Upgrade orcast")
            if version == 0:
                self._connection.executescript(_SCHEMA)

    def list_files(self, *, only_watched: bool = False) -> list[ImportedFile]:
        """Return the files, most recently read first."""
        rows = self._fetch_contents("SELECT content FROM files WHERE is_watched >= ? ORDER BY rowid DESC", only_watched)
        return list(map(ImportedFile.model_validate_json, rows))

    def get_latest_file(self) -> ImportedFile | None:
        """Return the file in the watched directory that was read last."""
        rows = self._fetch_contents("SELECT content FROM files WHERE is_watched = ? ORDER BY rowid DESC LIMIT 1", True)
        return ImportedFile.model_validate_json(rows[0]) if rows else None

    def get_case(self, case_id: str) -> ExportedCase | None:
        return next(iter(self._fetch_cases("case_id = ?", case_id)), None)

    def list_cases_of_day(self, day: str) -> list[ExportedCase]:
        return self._fetch_cases("day = ?", day)

    def list_missing_cases(self, since: float) -> list[ExportedCase]:
        return self._fetch_cases("missing_since >= ?", since)

    def save_cases(self, cases: Iterable[ExportedCase]) -> None:
        rows = [(case.case_id, case.day, case.missing_since, case.model_dump_json()) for case in cases]
        with self._lock, translate_sqlite_errors(self._path), self._connection as connection:
            connection.executemany("REPLACE INTO cases VALUES (?, ?, ?, ?)", rows)

    def save_file(self, file: ImportedFile, *, is_watched: bool) -> None:
        with self._lock, translate_sqlite_errors(self._path), self._connection as connection:
            name = file.result.name if is_watched else f"/{file.result.name}"  # an upload never replaces a watched file
            connection.execute("REPLACE INTO files VALUES (?, ?, ?)", (name, is_watched, file.model_dump_json()))
            connection.execute(
                "DELETE FROM files WHERE rowid IN "
                "(SELECT rowid FROM files WHERE NOT is_watched ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (_MAX_UNWATCHED_FILES,),
            )

    def unwatch_files(self, names: Iterable[str]) -> None:
        """Record that `names` have left the watched directory. The latest results stay visible."""
        with self._lock, translate_sqlite_errors(self._path), self._connection as connection:
            connection.executemany("UPDATE files SET is_watched = 0 WHERE name = ?", [(name,) for name in names])

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _fetch_cases(self, condition: str, parameter: object) -> list[ExportedCase]:
        rows = self._fetch_contents(f"SELECT content FROM cases WHERE {condition}", parameter)
        return list(map(ExportedCase.model_validate_json, rows))

    def _fetch_contents(self, query: str, parameter: object) -> list[str]:
        with self._lock, translate_sqlite_errors(self._path):
            return [content for (content,) in self._connection.execute(query, (parameter,))]
