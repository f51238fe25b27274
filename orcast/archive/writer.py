"""Crash-safe appends to an archive, with no lost or duplicated message, and deletion of expired days."""

import gzip
import json
import os
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime
from pathlib import Path
from typing import get_args

from orcast.archive.reader import (
    MANIFEST_FILENAME,
    ArchiveDataset,
    ArchiveManifest,
    build_relative_path,
    is_archive,
    list_daily_files,
    read_archived_records,
    read_manifest,
)
from orcast.common.errors import OrcastError
from orcast.common.files import open_atomic_binary, open_atomic_text
from orcast.common.locks import acquire_file_lock
from orcast.schemas.records import CaseRecord, EventRecord, MedicationRecord, Record, VitalsRecord, serialize_record
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.wire.message_types import AnyMessage

_LOCK_FILENAME = ".lock"
_DATASET_BY_TYPE: dict[type, ArchiveDataset] = {
    CaseRecord: "cases",
    EventRecord: "events",
    VitalsRecord: "vitals",
    MedicationRecord: "medications",
    Room: "rooms",
    Alert: "alerts",
    RoomAction: "entries",
}


def delete_files_before(directory: Path, first_retained_day: date) -> int:
    """Delete the files dated before `first_retained_day`. Only the writer may call this, and only between commits.

    A case is often booked months ahead, so its booking records are retained until its scheduled date expires.

    Returns:
        The number of files deleted.
    """
    expired = {
        dataset: [path for day, path in list_daily_files(directory, dataset).items() if day < first_retained_day]
        for dataset in get_args(ArchiveDataset)
    }
    retained_case_ids = _find_cases_scheduled_from(first_retained_day, expired["cases"])
    expired["cases"] = [path for path in expired["cases"] if not _retain_cases(path, retained_case_ids)]
    paths_to_delete = [path for paths in expired.values() for path in paths]
    for path in paths_to_delete:
        path.unlink()
    return len(paths_to_delete)


def _find_cases_scheduled_from(first_day: date, paths: Iterable[Path]) -> set[str]:
    return {
        record.case_id
        for path in paths
        for record in read_archived_records(path)
        if record.kind == "case" and record.scheduled_start
        if record.scheduled_start.astimezone(UTC).date() >= first_day
    }


def _retain_cases(path: Path, case_ids: set[str]) -> bool:
    """Return whether `path` has records of `case_ids`. If it has, rewrite it with only those records."""
    records = list(read_archived_records(path))
    lines = [serialize_record(record) + "\n" for record in records if record.case_id in case_ids]
    if 0 < len(lines) < len(records):
        with open_atomic_binary(path, private=True) as file:
            file.write(gzip.compress("".join(lines).encode()))
    return bool(lines)


class ArchiveWriter:
    """Buffers messages, and commits them atomically with the consumer's offsets. `open_archive` creates one.

    Args:
        directory: The archive's directory, which the caller has locked.
        manifest: Its current manifest. An incomplete commit in it is rolled back.
    """

    def __init__(self, directory: Path, manifest: ArchiveManifest) -> None:
        self._directory = directory
        self._manifest = manifest
        self._buffered_lines: defaultdict[tuple[ArchiveDataset, date], list[str]] = defaultdict(list)
        self._roll_back_incomplete_commit()

    @property
    def offsets(self) -> list[tuple[str, int, int]]:
        return self._manifest.offsets

    @property
    def topic_ids(self) -> dict[str, str]:
        return self._manifest.topic_ids

    def add_message(self, message: AnyMessage) -> None:
        """Buffer `message` for the next commit. Watermarks and the worker's internal updates are ignored."""
        if isinstance(message, Record):
            timestamp, line = message.documented_at, serialize_record(message)
        elif isinstance(message, Room | Alert | RoomAction):
            timestamp, line = message.as_of, message.model_dump_json()
        else:
            return
        self._buffered_lines[_DATASET_BY_TYPE[type(message)], timestamp.astimezone(UTC).date()].append(line)

    def add_unreadable_message(self, topic: str, partition: int, offset: int, value: bytes) -> None:
        """Buffer the raw `value` of a message that failed to decode. Another schema or release may read it."""
        fields = {"topic": topic, "partition": partition, "offset": offset, "base64": b64encode(value).decode()}
        self._buffered_lines["unreadable", datetime.now(UTC).date()].append(json.dumps(fields))

    def commit(self, offsets: list[tuple[str, int, int]], topic_ids: dict[str, str] | None = None) -> int:
        """Write the buffered messages and `offsets` durably.

        Args:
            offsets: The position after those messages, as (topic, partition, offset).
            topic_ids: The id of each topic in `offsets`, by name. By default they are unchanged.

        Returns:
            The number of lines written.
        """
        additions = {build_relative_path(dataset, day): lines for (dataset, day), lines in self._buffered_lines.items()}
        if not additions and offsets == self.offsets and topic_ids in (None, self.topic_ids):
            return 0

        # 1. Record the file sizes, so that a crash before step 3 can be rolled back.
        if additions:
            self._save_manifest(self.offsets, {name: _get_file_size(self._directory / name) for name in additions})

        # 2. Append to each file. A gzip reader concatenates consecutive members.
        for name, lines in additions.items():
            _append_bytes(self._directory / name, gzip.compress("\n".join([*lines, ""]).encode(), compresslevel=6))

        # 3. Advance the offsets and clear the recorded sizes, in one atomic write.
        self._save_manifest(offsets, {}, topic_ids)
        self._buffered_lines.clear()
        return sum(len(lines) for lines in additions.values())

    def switch_deployment(self, prefix: str, offsets: list[tuple[str, int, int]], topic_ids: dict[str, str]) -> None:
        """Continue from `offsets` in the topics of another deployment, which have `prefix` and `topic_ids`."""
        self._manifest = ArchiveManifest(prefix=prefix)
        self._save_manifest(offsets, {}, topic_ids)

    def _roll_back_incomplete_commit(self) -> None:
        for name, length in self._manifest.lengths_before.items():
            path = self._directory / name
            if length == 0:
                path.unlink(missing_ok=True)
            elif _get_file_size(path) > length:
                os.truncate(path, length)
        self._save_manifest(self.offsets, {})

    def _save_manifest(
        self,
        offsets: list[tuple[str, int, int]],
        lengths_before: dict[str, int],
        topic_ids: dict[str, str] | None = None,
    ) -> None:
        self._manifest = ArchiveManifest(
            prefix=self._manifest.prefix,
            offsets=offsets,
            lengths_before=lengths_before,
            topic_ids=topic_ids or self.topic_ids,
        )
        with open_atomic_text(self._directory / MANIFEST_FILENAME, private=True) as file:
            file.write(self._manifest.model_dump_json())
        _sync_directory(self._directory)


@contextmanager
def open_archive(directory: Path, prefix: str) -> Iterator[ArchiveWriter]:
    """Lock an archive for writing, and create it if `directory` is empty or missing.

    Args:
        directory: The archive's directory.
        prefix: The topic prefix, which must match that of an existing archive.

    Raises:
        OrcastError: If `directory` has other contents, is locked by another writer, or has another prefix.
    """
    if not is_archive(directory) and _has_visible_files(directory):
        raise OrcastError(
            f"{directory} is not empty and has no {MANIFEST_FILENAME}; expected an archive or a new directory"
        )
    with acquire_file_lock(directory / _LOCK_FILENAME, f"another `orcast archive` is writing to {directory}"):
        manifest = read_manifest(directory) if is_archive(directory) else ArchiveManifest(prefix=prefix)
        if manifest.prefix != prefix:
            raise OrcastError(
                f"{directory} is the archive of the prefix {manifest.prefix}, and ORCAST_PREFIX is {prefix}"
            )
        yield ArchiveWriter(directory, manifest)


def _has_visible_files(directory: Path) -> bool:
    """Return whether `directory` has contents, ignoring lost+found and an interrupted first start's hidden files."""
    if not directory.is_dir():
        return directory.exists()
    return any(not path.name.startswith(".") and path.name != "lost+found" for path in directory.iterdir())


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _append_bytes(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.touch(mode=0o600)
    with path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    """Flush `directory`, without which a new or renamed file in it may not survive a power failure."""
    if os.name == "nt":  # Windows cannot open a directory, and NTFS journals its entries.
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
