"""Finds new and changed files in the watched directory, and imports them and uploaded files."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from threading import Event
from typing import NamedTuple

from orcast.board.service_status import FileResult
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.services.serve.file_import import FileImporter, InvalidFileError
from orcast.services.serve.import_state import ImportedFile, ImportState
from orcast.streams.logs import log, log_event, warn_once

SCAN_INTERVAL_SECONDS = 1
# A file is read once its size and modification time have not changed for this long.
SETTLE_SECONDS = 2
# A text table with no final line break may have been cut within a value, so it must be unchanged for longer.
UNTERMINATED_SETTLE_SECONDS = 20

_TEXT_TABLE_SUFFIXES = (".csv", ".tsv")
_TEMPORARY_SUFFIXES = (".tmp", ".part", ".partial", ".filepart", ".crdownload")


class _FileVersion(NamedTuple):
    modified_ns: int
    size_bytes: int


class FileIntake:
    """Imports a private copy of each file, and records the result.

    Args:
        importer: Stores a file's records.
        state: The results of earlier files.
        temp_directory: Holds the copies. Its contents are deleted on construction.
    """

    def __init__(self, importer: FileImporter, state: ImportState, temp_directory: Path) -> None:
        self._importer = importer
        self._state = state
        self._temp_directory = temp_directory
        shutil.rmtree(temp_directory, ignore_errors=True)
        self._files = {file.result.name: file for file in state.list_files(only_watched=True)}
        # Each unread file's version, and when it was first seen on the monotonic clock.
        self._pending_versions: dict[str, tuple[_FileVersion, float]] = {}

    def watch_directory(self, directory: Path, stop_event: Event) -> None:
        while not stop_event.wait(SCAN_INTERVAL_SECONDS):
            self.scan_directory(directory)

    def scan_directory(self, directory: Path) -> None:
        """Import the settled files in `directory` that are new or changed, oldest first. It never modifies them."""
        versions = _list_file_versions(directory)
        if removed_names := self._files.keys() - versions.keys():
            self._state.unwatch_files(removed_names)
            self._files = {name: file for name, file in self._files.items() if name in versions}
        now = time.monotonic()
        previous_versions, self._pending_versions = self._pending_versions, {}
        for name, version in sorted(versions.items(), key=lambda item: item[1]):
            if (file := self._files.get(name)) and (file.modified_ns, file.size_bytes) == version:
                continue
            previous_version, seen_at = previous_versions.get(name, (None, now))
            self._pending_versions[name] = (version, seen_at if previous_version == version else now)
        for name, (version, seen_at) in self._pending_versions.items():
            if now - seen_at >= SETTLE_SECONDS:
                self._import_watched_file(directory / name, version, now - seen_at)
        # A changed file may list the missing cases again.
        if not any(name in self._files for name in self._pending_versions):
            self._importer.remove_missing_cases()

    def import_upload(self, name: str, content: bytes) -> FileResult:
        """Add the past cases in `content`, a file called `name`, to the training history."""
        with self._create_copy_path(name) as copy_path:
            copy_path.write_bytes(content)
            file = self._import_copy(copy_path, name, _FileVersion(0, len(content)), is_history_only=True)
        self._state.save_file(file, is_watched=False)
        return file.result

    def _import_watched_file(self, path: Path, version: _FileVersion, settled_seconds: float) -> None:
        with self._create_copy_path(path.name) as copy_path:
            try:
                if settled_seconds < UNTERMINATED_SETTLE_SECONDS and _is_unterminated_table(path):
                    return
                shutil.copyfile(path, copy_path)
                if _get_file_version(path.stat()) != version:
                    return
            except FileNotFoundError:
                return
            except PermissionError:
                # Windows denies access while the writer has the file open, so the next scan tries again.
                self._record_unreadable_file(path.name)
                return
            os.utime(copy_path, ns=(version.modified_ns, version.modified_ns))
            file = self._import_copy(copy_path, path.name, version, is_history_only=False)
        self._state.save_file(file, is_watched=True)
        self._files[path.name] = file

    def _record_unreadable_file(self, name: str) -> None:
        if name not in self._files or self._files[name].digest:
            result = FileResult(
                name=name, read_at=to_utc_datetime(time.time()), error="permission to read it was denied"
            )
            self._files[name] = ImportedFile(size_bytes=-1, modified_ns=0, digest="", result=result)
            self._state.save_file(self._files[name], is_watched=True)

    def _import_copy(self, copy_path: Path, name: str, version: _FileVersion, *, is_history_only: bool) -> ImportedFile:
        with copy_path.open("rb") as content:
            digest = file_digest(content, "sha256").hexdigest()
        try:
            result = self._importer.import_file(copy_path, name, digest, is_history_only=is_history_only)
        except InvalidFileError as error:
            result = FileResult(name=name, read_at=to_utc_datetime(time.time()), error=str(error))
        except (OrcastError, OSError):
            raise
        except Exception as error:  # no file may stop the service
            log.exception("The importer failed on a file")
            cause = f"reading it failed with {type(error).__name__}"
            result = FileResult(name=name, read_at=to_utc_datetime(time.time()), error=cause)
        # A file's name and errors can identify a patient, so they appear only on the Status page.
        if result.error:
            log_event("Refused a file; the Status page gives the cause", logging.WARNING, sha256=digest)
        else:
            log_event("Imported a file", sha256=digest, records=result.sent_record_count)
        return ImportedFile(digest=digest, result=result, **version._asdict())

    @contextmanager
    def _create_copy_path(self, name: str) -> Iterator[Path]:
        """Yield a temporary path with the extension of `name`, which selects the reader."""
        self._temp_directory.mkdir(mode=0o700, exist_ok=True)
        extension = "".join(filter(str.isalnum, Path(name).suffix.lower()))[:10]
        with tempfile.TemporaryDirectory(dir=self._temp_directory) as directory:
            yield Path(directory, f"imported-file.{extension}")


def _list_file_versions(directory: Path) -> dict[str, _FileVersion]:
    versions = {}
    with os.scandir(directory) as entries:
        for entry in entries:
            # Excel's lock files begin with "~".
            is_temporary = entry.name.startswith((".", "~")) or entry.name.lower().endswith(_TEMPORARY_SUFFIXES)
            with suppress(FileNotFoundError):
                if not entry.name.isprintable():
                    warn_once("Ignoring a file whose name has control characters or is not in the system's encoding")
                elif not is_temporary and entry.is_file():
                    versions[entry.name] = _get_file_version(entry.stat())
    return versions


def _get_file_version(status: os.stat_result) -> _FileVersion:
    return _FileVersion(status.st_mtime_ns, status.st_size)


def _is_unterminated_table(path: Path) -> bool:
    if not path.name.lower().endswith(_TEXT_TABLE_SUFFIXES):
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2, 0))
        return not file.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 ends a line with a zero byte
