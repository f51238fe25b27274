"""The sessions that were signed out before they expired."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from orcast.board.access.settings import MAX_SESSION_HOURS
from orcast.common.time import HOUR

log = logging.getLogger(__name__)


class SessionRevocations:
    """A set of session ids, stored as empty files in `directory`. Boards that share it share their revocations."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._unsaved_ids: set[str] = set()

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._unsaved_ids or (self._directory / session_id).exists()

    def revoke_session(self, session_id: str) -> None:
        """Add `session_id`, and delete the ids of sessions that have expired anyway."""
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._directory / session_id).touch()
        except OSError as error:
            self._unsaved_ids.add(session_id)
            log.error("Cannot write to %s (%s); the revocation lasts until a restart", self._directory, error.strerror)
            return
        cutoff = time.time() - MAX_SESSION_HOURS * HOUR
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):  # Another board may delete it first.
                if path.stat().st_mtime < cutoff:
                    path.unlink()
