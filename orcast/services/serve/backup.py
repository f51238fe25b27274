"""Backups of a data directory: one ZIP file, taken while `orcast serve` runs.

The log is copied last, and is not trimmed meanwhile. Every other component's state therefore refers to messages that
the copy holds, and after a restore each resumes from its own position, as after a crash.
"""

import json
import os
import shutil
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from orcast.archive.reader import MANIFEST_FILENAME, is_archive, read_manifest
from orcast.common.errors import OrcastError
from orcast.common.files import OWNER_ONLY_MODE, list_visible_files, open_atomic_binary
from orcast.models.storage.manifest import MANIFEST_FILE_NAME, copy_model, verify_model
from orcast.services.serve.data_directory import DataDirectory
from orcast.streams.backends.sqlite.database import translate_sqlite_errors

FORMAT_VERSION = 1
_HEADER_NAME = "backup.json"
_LOCK_TIMEOUT_SECONDS = 30
_SQLITE_AUXILIARY_SUFFIXES = ("-wal", "-shm", "-journal")


def create_backup(data: DataDirectory, output_path: Path) -> None:
    """Write a consistent copy of `data` to `output_path`, atomically and readable only by its owner.

    Raises:
        OrcastError: `data` is not a data directory, or `output_path` is inside it.
    """
    data.require_database()
    if output_path.resolve().is_relative_to(data.root.resolve()):
        raise OrcastError(f"--out {output_path} is inside --data {data.root}; expected a path outside it")
    with (
        _pause_trimming(data),
        open_atomic_binary(output_path, private=True) as file,
        ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as backup,
    ):
        # The lock is held, so this can only be what a killed backup left.
        for leftover_directory in data.root.glob(".backup.*"):
            shutil.rmtree(leftover_directory)
        with tempfile.TemporaryDirectory(dir=data.root, prefix=".backup.") as temp_name:
            backup.writestr(_HEADER_NAME, json.dumps({"version": FORMAT_VERSION}))
            _add_models(backup, data, Path(temp_name))
            _add_archive(backup, data)
            # The importer's state refers to history files, so it precedes them.
            for path in _iter_files(data.state):
                _add_file(backup, data, path, Path(temp_name))
            for path in (*_iter_files(data.history), data.database):
                _add_file(backup, data, path, Path(temp_name))


def restore_backup(backup_path: Path, data: DataDirectory) -> None:
    """Extract the backup at `backup_path` into `data`. After an error, `data` holds none of it.

    Raises:
        OrcastError: The backup is damaged or from a newer release, or `data` is in use or not empty.
    """
    try:
        with ZipFile(backup_path) as backup:
            version = json.loads(backup.read(_HEADER_NAME))["version"]
            if version != FORMAT_VERSION:
                raise OrcastError(f"{backup_path} has version={version!r}; expected {FORMAT_VERSION}. Upgrade orcast")
            backup.getinfo(data.database.name)
            with data.lock_directory():
                _extract_backup(backup, data)
    except (BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, NotImplementedError):
        raise OrcastError(f"{backup_path} is damaged, or was not written by `orcast backup`") from None


def _extract_backup(backup: ZipFile, data: DataDirectory) -> None:
    if _list_entries(data) and not data.restore_marker.exists():
        raise OrcastError(f"--data {data.root} is not empty; expected a new directory")
    required_bytes = sum(member.file_size for member in backup.infolist())
    if required_bytes > shutil.disk_usage(data.root).free:
        raise OrcastError(f"the disk of --data {data.root} has less than the {required_bytes:,} bytes needed")
    data.restore_marker.touch()
    _delete_entries(data)
    data.root.chmod(0o700)
    try:
        for member in backup.infolist():
            if member.filename != _HEADER_NAME and not member.is_dir():
                # `extract` removes any drive, leading slash or ".." from the name.
                with Path(backup.extract(member, data.root)).open("rb+") as file:
                    os.fsync(file.fileno())
                Path(file.name).chmod(OWNER_ONLY_MODE)
    except Exception:
        _delete_entries(data)
        data.restore_marker.unlink()
        raise
    data.restore_marker.unlink()


def _list_entries(data: DataDirectory) -> list[Path]:
    return [path for path in data.root.iterdir() if not path.name.startswith(".") and path.name != "lost+found"]


def _delete_entries(data: DataDirectory) -> None:
    for path in _list_entries(data):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def _pause_trimming(data: DataDirectory) -> Iterator[None]:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(data.lock_trimming())
                break
            except OrcastError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        yield


def _iter_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, except locks, temporary files and SQLite's journals."""
    for path in list_visible_files(directory):
        if not path.name.endswith((".lock", *_SQLITE_AUXILIARY_SUFFIXES)):
            yield path


def _add_file(backup: ZipFile, data: DataDirectory, path: Path, temp_directory: Path) -> None:
    """Add a snapshot of a database, or any other file, which is only ever replaced atomically."""
    name = path.relative_to(data.root).as_posix()
    if path.suffix != ".sqlite":
        with path.open("rb") as content, backup.open(name, "w", force_zip64=True) as member:
            shutil.copyfileobj(content, member)
        return
    snapshot_path = temp_directory / "snapshot.sqlite"
    with (
        translate_sqlite_errors(path),
        closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as source,
        closing(sqlite3.connect(snapshot_path)) as snapshot,
    ):
        source.backup(snapshot)
    backup.write(snapshot_path, name)
    snapshot_path.unlink()


def _add_models(backup: ZipFile, data: DataDirectory, temp_directory: Path) -> None:
    for manifest_path in data.root.glob(f"{data.model.name}*/{MANIFEST_FILE_NAME}"):
        copy_directory = temp_directory / manifest_path.parent.name
        copy_model(manifest_path.parent, copy_directory)
        verify_model(copy_directory)  # fails if training replaced the model during the copy
        for path in _iter_files(copy_directory):
            backup.write(path, path.relative_to(temp_directory).as_posix())


def _add_archive(backup: ZipFile, data: DataDirectory) -> None:
    """Add one manifest, and the bytes of each file that it covers. The archiver only appends."""
    if not is_archive(data.archive):
        return
    while True:
        manifest = read_manifest(data.archive)
        sizes = {path: path.stat().st_size for path in _iter_files(data.archive) if path.name != MANIFEST_FILENAME}
        if read_manifest(data.archive) == manifest:
            break
    prefix = data.archive.relative_to(data.root).as_posix()
    for path, size in sizes.items():
        name = path.relative_to(data.archive).as_posix()
        if committed_size := manifest.lengths_before.get(name, size):
            with path.open("rb") as file:
                backup.writestr(f"{prefix}/{name}", file.read(committed_size))
    backup.writestr(
        f"{prefix}/{MANIFEST_FILENAME}", manifest.model_copy(update={"lengths_before": {}}).model_dump_json()
    )
