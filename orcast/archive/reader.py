"""The archive's layout and manifest, and readers that are safe while a writer appends.

`DIRECTORY/rooms/2027-03-02.jsonl.gz` holds the room forecasts of that UTC date, one per line.
"""

import gzip
from collections.abc import Iterator
from datetime import date, timedelta
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.files import GZIP_ERRORS
from orcast.schemas.records import Record, parse_record
from orcast.schemas.rooms import Alert, Room, RoomAction

MANIFEST_FILENAME = "archive.json"

ArchiveDataset = Literal["cases", "events", "vitals", "medications", "rooms", "alerts", "entries", "unreadable"]

_FILE_SUFFIX = ".jsonl.gz"
_MESSAGE_TYPES: dict[ArchiveDataset, type[Room | Alert | RoomAction]] = {
    "rooms": Room,
    "alerts": Alert,
    "entries": RoomAction,
}

MessageT = TypeVar("MessageT", bound=BaseModel)


class ArchiveManifest(BaseModel):
    """The contents of archive.json.

    Attributes:
        version: The archive format's version.
        prefix: The topic prefix that is archived.
        offsets: The committed position in the topics, as (topic, partition, offset).
        topic_ids: The id of the topic that each offset refers to, by name. Release 0.2.0 stored none.
        lengths_before: During a commit, the prior size in bytes of each file that it appends to, by relative path. An
            incomplete commit is rolled back to these sizes.
    """

    version: Literal[1] = 1
    prefix: str
    offsets: list[tuple[str, int, int]] = Field(default_factory=list)
    lengths_before: dict[str, int] = Field(default_factory=dict)
    topic_ids: dict[str, str] = Field(default_factory=dict)


def is_archive(directory: Path) -> bool:
    return (directory / MANIFEST_FILENAME).is_file()


def read_manifest(directory: Path) -> ArchiveManifest:
    """Read the manifest of the archive in `directory`.

    Raises:
        OrcastError: If the manifest is corrupt or has an unknown version.
    """
    try:
        return ArchiveManifest.model_validate_json((directory / MANIFEST_FILENAME).read_bytes())
    except ValidationError as error:
        raise OrcastError(
            f"{directory / MANIFEST_FILENAME} is damaged or from a newer release: {format_validation_error(error)}"
        ) from None


def build_relative_path(dataset: ArchiveDataset, day: date) -> str:
    """Return the path of the file for `dataset` and `day`, relative to the archive's directory."""
    return f"{dataset}/{day.isoformat()}{_FILE_SUFFIX}"


def list_daily_files(directory: Path, dataset: ArchiveDataset) -> dict[date, Path]:
    """Return the files of `dataset` by UTC date, oldest first. Files with other names are ignored."""
    paths = sorted((directory / dataset).glob(f"[12][0-9][0-9][0-9]-[01][0-9]-[0-3][0-9]{_FILE_SUFFIX}"))
    return {date.fromisoformat(path.name.removesuffix(_FILE_SUFFIX)): path for path in paths}


def list_files_in_range(directory: Path, dataset: ArchiveDataset, first_day: date, last_day: date) -> list[Path]:
    """Return the files of `dataset` for the UTC dates from `first_day` to `last_day`, inclusive."""
    return [path for day, path in list_daily_files(directory, dataset).items() if first_day <= day <= last_day]


def read_archived_records(path: Path) -> Iterator[Record]:
    """Yield the committed records in the archive file at `path`.

    Raises:
        OrcastError: If the file is corrupt or has an invalid record.
    """
    for line_number, line in _iter_numbered_lines(path):
        try:
            yield parse_record(line)
        except OrcastError as error:
            raise OrcastError(f"{path}, line {line_number}: {error}") from None


def read_messages(path: Path, model: type[MessageT]) -> Iterator[MessageT]:
    """Yield the committed rooms, alerts or actions in the archive file at `path`, parsed as `model`.

    A worker's crash can cause duplicates, which are not removed.

    Raises:
        OrcastError: If the file is corrupt or has an invalid message.
    """
    for line_number, line in _iter_numbered_lines(path):
        try:
            yield model.model_validate_json(line)
        except ValidationError as error:
            raise OrcastError(f"{path}, line {line_number}: {format_validation_error(error)}") from None


def read_day_messages(directory: Path, day: date) -> Iterator[Room | Alert | RoomAction]:
    """Yield the rooms, alerts and actions of every UTC date that the working day `day` can overlap."""
    for dataset, message_type in _MESSAGE_TYPES.items():
        for path in list_files_in_range(directory, dataset, day - timedelta(days=1), day + timedelta(days=1)):
            yield from read_messages(path, message_type)


def _iter_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    length = _get_committed_length(path)
    with path.open("rb") as file:
        compressed = BytesIO(file.read(length))
    try:
        yield from enumerate(TextIOWrapper(gzip.GzipFile(fileobj=compressed), encoding="utf-8"), 1)
    except (*GZIP_ERRORS, UnicodeDecodeError):
        raise OrcastError(f"{path} is damaged; restore it from a backup, or move it out of the archive") from None


def _get_committed_length(path: Path) -> int:
    """Return the committed size of `path` in bytes. Later bytes belong to an incomplete commit."""
    directory = path.parents[1]
    while True:
        manifest = read_manifest(directory)
        length = path.stat().st_size
        if read_manifest(directory) == manifest:
            return manifest.lengths_before.get(path.relative_to(directory).as_posix(), length)
