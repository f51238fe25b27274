"""Deletes messages from the SQLite log once the worker has processed them and the archive has saved them."""

import math
import time
from collections import defaultdict
from contextlib import ExitStack
from threading import Event

from orcast.archive.reader import is_archive, read_manifest
from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.engine.cases.state import OVERDUE_RETENTION_SECONDS, UNSCHEDULED_RETENTION_SECONDS
from orcast.schemas.records import CaseRecord
from orcast.services.archiver import ARCHIVED_TOPICS
from orcast.services.serve.data_directory import DataDirectory
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.worker_backend import SqliteWorkerBackend
from orcast.streams.maintenance import read_rejections
from orcast.streams.runtime.message_log import LOOKBACK_SECONDS
from orcast.streams.topics import ALL_TOPICS, INPUT_TOPICS, INTERNAL_TOPICS

TRIM_INTERVAL_SECONDS = 15
_BOOKING_TRIM_INTERVAL_SECONDS = HOUR

# How long a processed and archived message stays in the log. Other topics keep the `LOOKBACK_SECONDS` that the board,
# the notifier and the alert reconciliation read at start-up.
_RETENTION_SECONDS = {
    "vitals": 0.0,
    "medications": 0.0,
    "forecasts": MINUTE,
    # A booking is kept for a time after its start, and only its events show that the case has ended.
    "events": OVERDUE_RETENTION_SECONDS + 3 * DAY,
    "rejected": 30 * DAY,
}


class LogTrimmer:
    """Trims the log of `backend`. It keeps rejected messages, open bookings, and each topic's last message."""

    def __init__(self, data: DataDirectory, database: Database, backend: SqliteWorkerBackend) -> None:
        self._data = data
        self._database = database
        self._backend = backend
        self._log = backend.message_log
        self._bookings_trimmed_at = -math.inf

    def run_until_stopped(self, stop_event: Event) -> None:
        while not stop_event.wait(TRIM_INTERVAL_SECONDS):
            self.trim_log(time.time())

    def trim_log(self, now: float) -> None:
        """Delete what has expired at `now`, in epoch seconds, unless a backup is running."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._data.lock_trimming())
            except OrcastError:
                return
            # Read first, since a message is rejected before its offset is stored.
            consumed_offsets = self._get_consumed_offsets()
            retained_offsets = defaultdict(set)
            for _, rejection in read_rejections(self._log):
                retained_offsets[rejection.topic].add(rejection.offset)
            for topic, consumed_offset in consumed_offsets.items():
                retained = retained_offsets[self._log.codec.get_topic_name(topic)]
                if topic == "cases":
                    if now - self._bookings_trimmed_at < _BOOKING_TRIM_INTERVAL_SECONDS:
                        continue
                    self._bookings_trimmed_at = now
                    retained |= self._find_open_booking_offsets(now)
                expiry_time = now - _RETENTION_SECONDS.get(topic, LOOKBACK_SECONDS)
                expired_offset = self._log.find_offset_for_time(topic, expiry_time)
                last_offset = self._log.end_offsets[topic] - 1
                self._log.delete_messages(topic, min(consumed_offset, expired_offset, last_offset), retained)
        self._database.release_free_pages()

    def _get_consumed_offsets(self) -> dict[str, int]:
        """Return the offset that both the worker and the archive have passed, in each topic that they read."""
        offsets = {topic: self._log.end_offsets[topic] for topic in ALL_TOPICS}
        for topic in (*INPUT_TOPICS, *INTERNAL_TOPICS):
            offsets[topic] = self._backend.stored_offsets.get(topic, 0)
        archived_offsets = {}
        if is_archive(self._data.archive):
            manifest = read_manifest(self._data.archive)
            if manifest.topic_ids == self._log.fetch_topic_ids(ARCHIVED_TOPICS):
                archived_offsets = {topic: offset for topic, _, offset in manifest.offsets}
        for topic in ARCHIVED_TOPICS:
            offsets[topic] = min(offsets[topic], archived_offsets.get(self._log.codec.get_topic_name(topic), 0))
        return offsets

    def _find_open_booking_offsets(self, now: float) -> set[int]:
        """Return the offset of every version of each booking that has a version which has not expired."""
        offsets_by_case = defaultdict(list)
        open_case_ids = set()
        subscription = self._log.open_subscription("cases", from_start=True)
        while not subscription.is_caught_up:
            for record in subscription.poll_raw(0):
                booking = self._log.codec.decode(record.value or b"")
                assert isinstance(booking, CaseRecord)
                offsets_by_case[booking.case_id].append(record.offset)
                retention = OVERDUE_RETENTION_SECONDS if booking.scheduled_start else UNSCHEDULED_RETENTION_SECONDS
                if (booking.scheduled_start or booking.documented_at).timestamp() + retention > now:
                    open_case_ids.add(booking.case_id)
        return {offset for case_id in open_case_ids for offset in offsets_by_case[case_id]}
