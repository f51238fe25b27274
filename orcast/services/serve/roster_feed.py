"""Keeps the workers' rosters equal to a roster file, which the department may edit at any time."""

import logging
import time
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from threading import Event

from orcast.common.errors import OrcastError
from orcast.config.sites import Site
from orcast.schemas.staff import Roster, Shift
from orcast.sources.rosters import load_roster
from orcast.sources.tables import TableOptions

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 5


class RosterFeed:
    """Sends each upcoming date's roster when it first appears in the file at `path`, and whenever it changes.

    Raises:
        OrcastError: If the file is invalid at construction. Later, an invalid file leaves the last valid one in use.
    """

    def __init__(
        self, path: Path, sites: Mapping[str, Site], table: TableOptions, send: Callable[[Roster], None]
    ) -> None:
        self._path = path
        self._sites = sites
        self._options = table
        self._send = send
        self._file_version = self._get_file_version()
        self._table = load_roster(path, sites, table)
        self._sent_shifts: dict[tuple[str, str], list[Shift]] = {}
        self._sent_key: object = None

    def _get_file_version(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_mtime_ns, status.st_size

    def run_until_stopped(self, stop_event: Event) -> None:
        while not stop_event.is_set():
            try:
                self.send_changes(time.time())
            except (OrcastError, OSError) as error:
                log.error("The roster was not updated: %s", error)
            stop_event.wait(_POLL_INTERVAL_SECONDS)

    def send_changes(self, timestamp: float) -> None:
        """Read the file if it has changed, and send the dates that differ from what was sent, as of `timestamp`."""
        if (file_version := self._get_file_version()) != self._file_version:
            self._file_version = file_version
            self._table = load_roster(self._path, self._sites, self._options)
        days: list[date] = [site.get_working_day(timestamp) for site in self._sites.values()]
        if self._sent_key == (self._table, days):
            return
        for name in self._table.site_names:
            for roster in self._table.build_upcoming_rosters(name, timestamp):
                if self._sent_shifts.get((name, roster.day)) != roster.shifts:
                    self._send(roster)
                    self._sent_shifts[name, roster.day] = roster.shifts
        self._sent_key = self._table, days
