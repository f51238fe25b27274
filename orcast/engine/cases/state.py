"""The case engine's per-case state: open cases, and the tombstones of expired ones."""

import heapq
import json
import math
from bisect import bisect_right
from dataclasses import replace
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.charts.reconciliation import reconcile_chart, reconcile_intervals
from orcast.charts.state_intervals import StateInterval
from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_OPEN_CASES
from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.models.forecaster import ForecastCache
from orcast.schemas.records import CaseRecord, EventRecord, Record, Span

TOMBSTONE_RETENTION_SECONDS = 30 * DAY

BOOKING_LOOKAHEAD_SECONDS = DAY
ENDED_RETENTION_SECONDS = 2 * DAY  # at least `MAX_CASE_MINUTES`
OVERDUE_RETENTION_SECONDS = 7 * DAY
UNSCHEDULED_RETENTION_SECONDS = 90 * DAY
_MAX_CHECKPOINTS = 3


class CaseTombstone(NamedTuple):
    """The outcome of an expired case, kept so that a redelivered booking does not reopen it.

    It is stored as a JSON array, so the order of the fields is a stored format. `site` is None if the case had no
    booking.
    """

    ended_at: float
    start_time: float | None
    stop_time: float | None
    site: str | None
    room: str | None
    scheduled_start: float | None

    @classmethod
    def from_chart(cls, chart: Chart, last_interval: StateInterval) -> "CaseTombstone":
        booking = last_interval.booking
        site = booking.site if chart.get_booking(END_OF_TIME) else None
        scheduled_start = booking.scheduled_start.timestamp() if booking.scheduled_start else None
        return cls(last_interval.since, last_interval.start, last_interval.stop, site, booking.room, scheduled_start)

    @classmethod
    def from_json(cls, text: str) -> "CaseTombstone":
        try:
            return cls(*json.loads(text))
        except (TypeError, ValueError):
            raise OrcastError("a case's stored tombstone is corrupt; expected a JSON array of 6 values") from None

    def to_json(self) -> str:
        return json.dumps(self)

    def build_records(self, case_id: str, span: Span) -> list[Record]:
        """Return the minimal records that reproduce the case's last state interval, each documented with no delay."""
        times = {
            name: time
            for name, time in ((span.start, self.start_time), (span.stop, self.stop_time))
            if time is not None
        }
        records: list[Record] = [
            EventRecord(
                case_id=case_id,
                name=name,
                occurred_at=to_utc_datetime(time),
                documented_at=to_utc_datetime(min(time, self.ended_at)),
            )
            for name, time in times.items()
        ]
        if self.site is not None:
            booked_at = to_utc_datetime(min(self.ended_at, *times.values()))
            scheduled_start = None if self.scheduled_start is None else to_utc_datetime(self.scheduled_start)
            records.append(
                CaseRecord(
                    case_id=case_id,
                    documented_at=booked_at,
                    site=self.site,
                    room=self.room,
                    scheduled_start=scheduled_start,
                )
            )
        return records


class TombstoneIndex:
    """Tombstones by case id, limited to `TOMBSTONE_RETENTION_SECONDS` of age and `MAX_OPEN_CASES` entries."""

    def __init__(self) -> None:
        self._by_case_id: dict[str, CaseTombstone] = {}
        self._expiry_heap: list[tuple[float, str]] = []  # may hold stale entries of reopened cases

    def add_tombstone(self, case_id: str, tombstone: CaseTombstone) -> None:
        self._by_case_id[case_id] = tombstone
        heapq.heappush(self._expiry_heap, (tombstone.ended_at, case_id))

    def pop_tombstone(self, case_id: str) -> CaseTombstone | None:
        return self._by_case_id.pop(case_id, None)

    def evict_expired(self, now: float) -> list[str]:
        """Remove the tombstones that exceed either limit at `now`, oldest first, and return their case ids."""
        evicted_ids = []
        heap = self._expiry_heap
        while heap and (heap[0][0] < now - TOMBSTONE_RETENTION_SECONDS or len(self._by_case_id) > MAX_OPEN_CASES):
            ended_at, case_id = heapq.heappop(heap)
            tombstone = self._by_case_id.get(case_id)
            if tombstone and tombstone.ended_at == ended_at:
                del self._by_case_id[case_id]
                evicted_ids.append(case_id)
        return evicted_ids


class PublishedState(NamedTuple):
    """A digest of the state last published for a case. Two intervals with equal digests need only one update."""

    state: str
    digest: str
    site: str

    @classmethod
    def from_interval(cls, interval: StateInterval, model_id: str) -> "PublishedState":
        if interval.state == "withdrawn":
            return UNPUBLISHED
        # Every tick publishes a running case's details, so they are excluded from the digest.
        details = (
            ""
            if interval.state == "running"
            else f"{interval.start} {interval.stop} {interval.booking.model_dump_json()}"
        )
        if interval.state == "waiting":
            details += model_id  # the duration estimate depends on the model
        if interval.state == "finished" and any(interval.recovery_times):
            details += str(tuple(interval.recovery_times))
        return cls(interval.state, blake2b(details.encode(), digest_size=8).hexdigest(), interval.booking.site)

    @classmethod
    def from_text(cls, text: str) -> "PublishedState":
        state, digest, site = text.split("|", maxsplit=2)  # a site name may contain "|"
        return cls(state, digest, site)

    def to_text(self) -> str:
        """Return the stored form."""
        return f"{self.state}|{self.digest}|{self.site}"


UNPUBLISHED = PublishedState(state="withdrawn", digest="", site="")


class _Checkpoint(NamedTuple):
    interval_start: float
    minute: float
    cache: ForecastCache | None


class OpenCase:
    """A case that has not expired: its chart, its published state and the forecaster's cached state."""

    __slots__ = ("_checkpoints", "_intervals", "_span", "chart", "next_visit_time", "published_state", "trigger_times")

    def __init__(self, chart: Chart, span: Span) -> None:
        self.chart = chart
        self.published_state = UNPUBLISHED
        self.next_visit_time = math.inf
        self.trigger_times: set[float] = set()  # times of pending provisional forecasts
        self._span = span
        self._intervals: list[StateInterval] | None = None
        # Several are kept, so that a slightly late vitals record does not force a rerun of the whole case.
        self._checkpoints: list[_Checkpoint] = []

    @property
    def is_published_as_running(self) -> bool:
        return self.published_state.state == "running"

    def drop_triggers(self, until: float) -> None:
        self.trigger_times = {trigger for trigger in self.trigger_times if trigger > until}

    def get_intervals_from(self, timestamp: float) -> list[StateInterval]:
        """Return the state interval that contains `timestamp`, and all later ones."""
        if self._intervals is None:
            self._intervals = [
                part
                for interval in reconcile_intervals(self.chart, self._span)
                for part in _split_at_lookahead(interval)
            ]
        return self._intervals[bisect_right(self._intervals, timestamp, key=attrgetter("until")) :]

    def get_reconciled_chart(self, interval: StateInterval) -> Chart:
        return reconcile_chart(self.chart, interval, self._span)

    def invalidate_intervals(self, documented_at: float, now: float) -> None:
        """Handle a new booking, milestone or correction. One documented by `now` also invalidates every checkpoint."""
        self._intervals = None
        if documented_at <= now:
            self._checkpoints.clear()

    def invalidate_checkpoints(self, documented_at: float) -> None:
        """Discard the checkpoints at or after `documented_at`, which were computed without the new record."""
        while self._checkpoints and self._checkpoints[-1].minute >= documented_at:
            self._checkpoints.pop()

    def find_cache(self, interval: StateInterval, before: float) -> ForecastCache | None:
        """Return the latest forecaster cache in `interval` that is strictly earlier than `before`, if any."""
        for checkpoint in reversed(self._checkpoints):
            if checkpoint.interval_start == interval.since and checkpoint.minute < before:
                return checkpoint.cache
        return None

    def save_checkpoint(self, interval: StateInterval, timestamp: float, cache: ForecastCache | None) -> None:
        minute = math.floor(timestamp / MINUTE) * MINUTE
        checkpoints = [
            checkpoint
            for checkpoint in self._checkpoints
            if checkpoint.interval_start == interval.since and checkpoint.minute < minute
        ]
        checkpoints.append(_Checkpoint(interval.since, minute, cache))
        self._checkpoints = checkpoints[-_MAX_CHECKPOINTS:]

    def clear_checkpoints(self) -> None:
        self._checkpoints.clear()

    def build_tombstone(self) -> CaseTombstone | None:
        """Return the tombstone to keep on expiry, or None unless the case is finished or abandoned."""
        for last_interval in self.get_intervals_from(END_OF_TIME):
            if last_interval.state in ("finished", "abandoned"):
                return CaseTombstone.from_chart(self.chart, last_interval)
        return None

    def compute_expiry_time(self) -> float:
        """Return the time at which the case expires if no further record arrives."""
        final_intervals = self.get_intervals_from(END_OF_TIME)
        if not final_intervals:
            return self.chart.last_documented_time + ENDED_RETENTION_SECONDS
        last_interval = final_intervals[0]
        # A cancellation is retained as long as its booking would be, in case the booking is redelivered.
        if last_interval.state != "waiting" and not (
            last_interval.state == "cancelled" and last_interval.booking.scheduled_start
        ):
            return max(self.chart.last_documented_time + ENDED_RETENTION_SECONDS, last_interval.since)
        if last_interval.booking.scheduled_start is None:
            return self.chart.last_documented_time + UNSCHEDULED_RETENTION_SECONDS
        return (
            max(self.chart.last_documented_time, last_interval.booking.scheduled_start.timestamp())
            + OVERDUE_RETENTION_SECONDS
        )


def _split_at_lookahead(interval: StateInterval) -> list[StateInterval]:
    """Hide a booking until `BOOKING_LOOKAHEAD_SECONDS` before its start, so that site engines do not hold months of
    them.
    """
    if interval.state != "waiting" or interval.booking.scheduled_start is None:
        return [interval]
    lookahead_start = interval.booking.scheduled_start.timestamp() - BOOKING_LOOKAHEAD_SECONDS
    publish_time = min(max(lookahead_start, interval.since), interval.until)
    parts = [replace(interval, until=publish_time, state="withdrawn"), replace(interval, since=publish_time)]
    return [part for part in parts if part.since < part.until]
