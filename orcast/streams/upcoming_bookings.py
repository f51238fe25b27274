"""A materialised view of current and future bookings, built from the `cases` topic.

Workers publish a case's updates only from one day before its scheduled start, and planning needs a longer horizon.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal, Protocol

from pydantic import BaseModel, ValidationError

from orcast.common.errors import OrcastError
from orcast.common.time import DAY
from orcast.schemas.records import CaseRecord
from orcast.streams.checkpointed_consumer import CheckpointedConsumer
from orcast.streams.protocols import MessageAddress, MessageLog

_RETENTION_AFTER_START_SECONDS = 2 * DAY
_RECORDS_PER_EVICTION = 10_000
_CATCH_UP_TIMEOUT_SECONDS = 10
_RETRY_DELAY_SECONDS = 5
_SNAPSHOT_INTERVAL_SECONDS = 600


class SnapshotStore(Protocol):
    """A cache for the view's latest snapshot. Its methods raise `OrcastError` if it is unavailable."""

    def load_snapshot(self) -> bytes | None: ...

    def save_snapshot(self, snapshot: bytes) -> None: ...


class _Snapshot(BaseModel):
    """The view's records, and its position in the topic."""

    version: Literal[1] = 1
    offsets: list[MessageAddress] = []
    topic_ids: dict[str, str] = {}
    records: list[CaseRecord] = []


class UpcomingBookingsView:
    """Holds every version of each booking until two days after its scheduled start.

    One thread runs `consume_until`; any thread may call `get_records`.

    Args:
        message_log: The deployment's topics.
        get_current_time: Returns the deployment's clock in epoch seconds. On the stream clock this is event time.
        snapshot_store: If given, a start reads only the messages after the last snapshot, however long the topic is.
    """

    def __init__(
        self,
        message_log: MessageLog,
        get_current_time: Callable[[], float],
        snapshot_store: SnapshotStore | None = None,
    ) -> None:
        self._log = message_log
        self._snapshot_store = snapshot_store
        self._get_current_time = get_current_time
        self._versions_by_case: dict[str, list[CaseRecord]] = defaultdict(list)
        self._lock = threading.Lock()
        self._caught_up_event = threading.Event()

    def get_records(self, timeout_seconds: float = _CATCH_UP_TIMEOUT_SECONDS) -> list[CaseRecord]:
        """Return every version of every booking in the view.

        Raises:
            OrcastError: The view did not catch up within `timeout_seconds`. A partial result would give a wrong plan.
        """
        if not self._caught_up_event.wait(timeout_seconds):
            raise OrcastError("the board has not yet read all the bookings; try again in a minute")
        with self._lock:
            return [record for versions in self._versions_by_case.values() for record in versions]

    def consume_until(self, should_stop: Callable[[], bool]) -> None:
        """Update the view until `should_stop` returns true, rebuilding it after each Kafka error."""
        while not should_stop():
            try:
                self._consume_from_snapshot(should_stop)
            except OrcastError:
                self._caught_up_event.clear()
                time.sleep(_RETRY_DELAY_SECONDS)

    def _consume_from_snapshot(self, should_stop: Callable[[], bool]) -> None:
        snapshot = self._load_snapshot()
        with self._lock:
            self._versions_by_case.clear()
        self._add_records(snapshot.records)
        records_since_eviction = 0
        saved_at = -math.inf
        with closing(
            CheckpointedConsumer("board", self._log, ["cases"], snapshot.offsets, topic_ids=snapshot.topic_ids)
        ) as consumer:
            while not should_stop():
                records = [message for message, _ in consumer.poll() if isinstance(message, CaseRecord)]
                self._add_records(records)
                records_since_eviction += len(records)
                is_snapshot_due = time.monotonic() - saved_at > _SNAPSHOT_INTERVAL_SECONDS and consumer.is_caught_up
                if is_snapshot_due or records_since_eviction >= _RECORDS_PER_EVICTION:
                    self._evict_expired()
                    records_since_eviction = 0
                if is_snapshot_due:
                    self._save_snapshot(consumer)
                    saved_at = time.monotonic()
                    self._caught_up_event.set()

    def _add_records(self, records: list[CaseRecord]) -> None:
        with self._lock:
            for record in records:
                self._versions_by_case[record.case_id].append(record)

    def _load_snapshot(self) -> _Snapshot:
        """Return the stored snapshot, or an empty one unless it is readable and from the current topic."""
        with suppress(OrcastError, ValidationError):
            if self._snapshot_store and (data := self._snapshot_store.load_snapshot()):
                snapshot = _Snapshot.model_validate_json(data)
                if snapshot.topic_ids == self._log.fetch_topic_ids(["cases"]):
                    return snapshot
        return _Snapshot()

    def _save_snapshot(self, consumer: CheckpointedConsumer) -> None:
        if self._snapshot_store:
            records = [record for versions in self._versions_by_case.values() for record in versions]
            snapshot = _Snapshot(offsets=consumer.offsets, topic_ids=consumer.topic_ids, records=records)
            with suppress(OrcastError):
                self._snapshot_store.save_snapshot(snapshot.model_dump_json().encode())

    def _evict_expired(self) -> None:
        cutoff = self._get_current_time() - _RETENTION_AFTER_START_SECONDS
        with self._lock:
            for case_id, versions in list(self._versions_by_case.items()):
                if all((version.scheduled_start or version.documented_at).timestamp() < cutoff for version in versions):
                    del self._versions_by_case[case_id]
