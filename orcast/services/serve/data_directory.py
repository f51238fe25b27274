"""The layout of the directory given as `--data`, and its locks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from orcast.archive.reader import is_archive
from orcast.common.errors import OrcastError
from orcast.common.files import get_state_directory
from orcast.common.locks import acquire_file_lock

_PSEUDONYM_KEY_NAME = "pseudonym.key"


@dataclass(frozen=True)
class DataDirectory:
    """The paths under `root`. Names that start with a dot are locks and temporary files."""

    root: Path

    @property
    def database(self) -> Path:
        """The message log and the processors' state."""
        return self.root / "log.sqlite"

    @property
    def archive(self) -> Path:
        return self.root / "archive"

    @property
    def history(self) -> Path:
        """Past cases from imported files, which only training reads."""
        return self.root / "history"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def state(self) -> Path:
        """The process's `get_state_directory()`, with the pseudonym key and the components' own state."""
        return self.root / "state" / "orcast"

    @property
    def hl7_state(self) -> Path:
        return self.state / "orcast.hl7.sqlite"

    @property
    def notifier_state(self) -> Path:
        return self.state / "orcast.notify.json"

    @property
    def restore_marker(self) -> Path:
        """A file that exists only while `orcast restore` is writing."""
        return self.root / ".restoring"

    def list_case_sources(self) -> list[Path]:
        """Return the paths that hold past cases: the history's files and the archive."""
        return sorted(self.history.glob("*.jsonl")) + [self.archive] * is_archive(self.archive)

    def lock_directory(self) -> AbstractContextManager[None]:
        """Exclude every other process that would write here."""
        return acquire_file_lock(self.root / ".lock", f"another orcast process is using --data {self.root}")

    def lock_trimming(self) -> AbstractContextManager[None]:
        """Exclude the trimming of the log, or a backup."""
        return acquire_file_lock(self.root / ".trim.lock", f"another backup of {self.root} is running")

    def require_database(self) -> None:
        """Raise `OrcastError` unless `orcast serve` has run here, or a backup has been completely restored."""
        if self.restore_marker.exists() or not self.database.is_file():
            raise OrcastError(f"--data {self.root} has no complete {self.database.name}; expected that of orcast serve")

    @contextmanager
    def open_for_serving(self) -> Iterator[None]:
        """Create and lock the directory, and redirect this process's state directory into it."""
        with self.lock_directory():
            if self.restore_marker.exists():
                raise OrcastError(f"a restore into {self.root} was interrupted; run `orcast restore` again")
            self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.history.mkdir(mode=0o700, exist_ok=True)
            # A model that this user has trained knows surgeons by the pseudonyms of the user's existing key.
            user_key = get_state_directory() / _PSEUDONYM_KEY_NAME
            if user_key.is_file() and not self.database.exists() and not (self.state / _PSEUDONYM_KEY_NAME).exists():
                shutil.copy2(user_key, self.state)
            os.environ["XDG_STATE_HOME"] = str(self.state.parent.resolve())
            yield
