"""Atomic writes of files and directories, and the location of state files."""

import glob
import gzip
import io
import os
import secrets
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from orcast.common.errors import OrcastError

OWNER_ONLY_MODE = 0o600
GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_ABANDONED_AFTER_SECONDS = 600


@contextmanager
def open_atomic_text(path: Path, *, private: bool = False) -> Iterator[TextIO]:
    """Open `path` for an atomic write of UTF-8 text. See `open_atomic_binary`."""
    with open_atomic_binary(path, private=private) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text
        text.detach()  # flushes the wrapper without closing `file`


@contextmanager
def open_atomic_binary(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to `path` when the block exits without an error.

    Args:
        path: The destination. A pipe or a device is written directly.
        private: Whether only the owner may read the file.

    Raises:
        OrcastError: If `path` is a directory.
    """
    if path.is_dir():
        raise OrcastError(f"{path} is a directory; expected a file path")
    if is_stream(path):
        with path.open("ab") as file:
            yield file
        return
    if not private:
        with _open_replacement(path, private=False) as file:
            yield file
        return
    # The operating system deletes an unnamed file even if the process is killed. A named one exists only for the copy.
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.resolve().parent) as unnamed_file:
        yield unnamed_file
        unnamed_file.seek(0)
        _delete_abandoned_copies(path.resolve())
        with _open_replacement(path, private=True) as file:
            shutil.copyfileobj(unnamed_file, file)


@contextmanager
def _open_replacement(path: Path, *, private: bool) -> Iterator[BinaryIO]:
    with _create_sibling_temp_directory(path, private=private) as temp_directory:
        temp_path = temp_directory / "new"
        if private:
            temp_path.touch(OWNER_ONLY_MODE)
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path.resolve())


def _delete_abandoned_copies(path: Path) -> None:
    """Delete the temporary copies of `path` that killed processes have left."""
    for temp_path in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}/new"):
        with suppress(OSError):
            if time.time() - temp_path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                temp_path.unlink()
                temp_path.parent.rmdir()


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, sorted, without those that have a path component starting with a dot.

    Hidden directories are not entered, because an atomic write's temporary directory can vanish at any time.
    """
    paths: list[Path] = []
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(path for path in paths if path.is_file())


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, which cannot be replaced and can have no sibling file."""
    return path.parent == Path("/dev") or (path.exists() and not path.is_file())


def validate_replaceable_directory(path: Path, marker_file_name: str) -> None:
    """Raise `OrcastError` unless `path` is absent, empty, or a directory that contains `marker_file_name`."""
    if path.exists() and not (path / marker_file_name).is_file() and (path.is_file() or any(path.iterdir())):
        raise OrcastError(
            f"{path} is not empty and has no {marker_file_name}; expected a new directory or a previous output"
        )


@contextmanager
def create_atomic_directory(path: Path, marker_file_name: str, obsolete_names: Container[str] = ()) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `path` when the block exits without an error.

    Args:
        path: The destination. Entries of an existing directory are preserved unless the block writes the same name.
        marker_file_name: The file that identifies an existing directory as a previous output of the same kind.
        obsolete_names: Entries of the existing directory that are not preserved.

    Raises:
        OrcastError: If `path` exists, is not empty and does not contain `marker_file_name`.
    """
    validate_replaceable_directory(path, marker_file_name)
    with _create_sibling_temp_directory(path) as temp_directory:
        new_directory = temp_directory / "new"
        new_directory.mkdir()
        yield new_directory
        if path.exists():
            _replace_directory(path.resolve(), new_directory, temp_directory / "old", obsolete_names)
        else:
            new_directory.rename(path.resolve())


def _replace_directory(
    target: Path, new_directory: Path, backup_directory: Path, obsolete_names: Container[str]
) -> None:
    # Preserve the user's own entries.
    for entry in target.iterdir():
        if entry.name not in obsolete_names and not (new_directory / entry.name).exists():
            copy = shutil.copytree if entry.is_dir() else shutil.copy2
            copy(entry, new_directory / entry.name)
    try:
        target.rename(backup_directory)
        new_directory.rename(target)
    finally:
        if not target.exists():  # interrupted by a signal between the two renames
            backup_directory.rename(target)


@contextmanager
def _create_sibling_temp_directory(path: Path, *, private: bool = False) -> Iterator[Path]:
    parent = path.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    temp_directory = parent / f".{path.name}.{secrets.token_hex(4)}"
    # On Windows, mode 0o700 sets an owner-only ACL that the contents keep when renamed. Other modes inherit the ACL.
    temp_directory.mkdir(mode=0o700 if private else 0o755)
    try:
        yield temp_directory
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)


def get_state_directory() -> Path:
    """Return the directory in which long-running commands store their state.

    It is `$XDG_STATE_HOME/orcast`, also on macOS. Without that variable, Windows uses `%LOCALAPPDATA%/orcast`.
    """
    from platformdirs import unix, windows

    directories = windows.Windows if sys.platform == "win32" and not os.environ.get("XDG_STATE_HOME") else unix.Unix
    return directories("orcast", appauthor=False).user_state_path
