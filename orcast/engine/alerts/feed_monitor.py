"""Detection of a feed outage at a site: of all records, or of one kind while the others continue.

Each active room is modelled as a Poisson source of each kind of record. If n records were expected since the last one,
the probability of receiving none is about exp(-n). An outage is reported when n reaches `_MISSING_COUNT_THRESHOLD`.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, with_config

from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.alerts.manager import AlertManager
from orcast.engine.rooms.case_status import CasesByRoom, CaseStatus
from orcast.presentation.text import TextFormatter
from orcast.schemas.base import STORED_BY_ALIAS
from orcast.schemas.forecasts import MEDIAN_INDEX
from orcast.schemas.rooms import ClearReason, FeedIssue

RecordKind = Literal["vitals", "events", "medications", "bookings"]
_ISSUE_BY_KIND: dict[RecordKind, FeedIssue] = {
    "vitals": "no_vitals",
    "events": "no_events",
    "medications": "no_medications",
    "bookings": "no_bookings",
}
_TIME_GETTER_BY_KIND: dict[RecordKind, Callable[[CaseStatus], float | None]] = {
    "vitals": attrgetter("last_vitals_at"),
    "events": attrgetter("last_event_at"),
    "medications": attrgetter("last_medication_at"),
    "bookings": attrgetter("last_booking_at"),
}
_SUBJECT = "feed"

# One room can stop sending for local reasons, so the cap makes the threshold require at least three.
_MISSING_COUNT_THRESHOLD = 7.0
_MAX_COUNT_PER_ROOM = 3.0
# Manual charting is bursty, whatever the number of rooms.
_MIN_OUTAGE_SECONDS = 20 * MINUTE
_MIN_VITALS_OUTAGE_SECONDS = 5 * MINUTE

# Typical intervals between records from one room.
_VITALS_INTERVAL_SECONDS = 1.5 * MINUTE
_MEDICATION_INTERVAL_SECONDS = 40 * MINUTE
_BOOKING_INTERVAL_SECONDS = 10 * MINUTE  # while it runs a case that has no booking
_MIN_EVENT_INTERVAL_SECONDS = 15 * MINUTE
# The stop rate follows from the median remaining time, which was longer at the start of the outage by about this
# fraction of the outage's length.
_REMAINING_TIME_DECAY = 0.25
# At sites that chart procedure milestones, the event rate is this multiple of the stop rate.
_MILESTONE_RATE_FACTOR = 2
# At those sites long cases have a minimum rate, so that a dozen with no event for 45 minutes reach the threshold.
_MAX_MILESTONE_INTERVAL_SECONDS = 75 * MINUTE
_MAX_COUNT_PER_LONG_CASE = 0.6
_NEXT_CASE_INTERVAL_SECONDS = 30 * MINUTE
# Empty rooms are weaker evidence than running ones, since one meeting can delay them all.
_MAX_COUNT_PER_EMPTY_ROOM = 1.0
_START_GRACE_SECONDS = 15 * MINUTE

# A kind is expected of new cases if this fraction of at least `_MIN_CASE_COUNT` earlier cases had it.
_MIN_SENDER_FRACTION = 0.75
_MIN_CASE_COUNT = 5
# After this long, a kind is treated as discontinued. Events never are.
_DISCONTINUED_AFTER_SECONDS = DAY
_MAX_OVERDUE_SECONDS = 4 * HOUR


class Outage(NamedTuple):
    """No record of `kind` has been documented after `since`. `kind` is None if all kinds have stopped."""

    kind: RecordKind | None
    since: float


@with_config(STORED_BY_ALIAS)
@dataclass(slots=True)
class FeedState:
    """The feed part of the site snapshot.

    Attributes:
        last_record_times: When each kind of record was last documented.
        outage: The outage being reported, if any.
        resumed_at: When the last outage ended. Gaps are measured from then, since some kinds resume later than others.
    """

    last_record_times: Annotated[dict[RecordKind, float], Field(alias="heard")] = field(default_factory=dict)
    outage: Annotated[Outage | None, Field(alias="silence")] = None
    resumed_at: Annotated[float, Field(alias="resumed")] = 0.0


class FeedMonitor:
    """Raises and clears one site's `stale_feed` alert. It uses only event times, so replay gives the same result."""

    def __init__(self, site: Site, alert_manager: AlertManager, state: FeedState) -> None:
        self._site = site
        self._alert_manager = alert_manager
        self._state = state

    @property
    def is_stale(self) -> bool:
        return self._state.outage is not None

    def observe_case(self, case: CaseStatus) -> None:
        """Update the last-record times from `case`."""
        last_record_times = self._state.last_record_times
        for kind, get_time in _TIME_GETTER_BY_KIND.items():
            last_record_time = get_time(case)
            if last_record_time and last_record_time > last_record_times.get(kind, 0.0):
                last_record_times[kind] = last_record_time

    def evaluate_feed(self, cases: Collection[CaseStatus], rooms: CasesByRoom, timestamp: float) -> None:
        """Raise or clear the alert at the tick `timestamp`. `rooms` indexes the same `cases` by room and case id."""
        state = self._state
        if state.outage and (reason := self._find_clear_reason(state.outage, cases, rooms, timestamp)):
            self._clear_alert(state.outage, reason, timestamp)
        if state.outage or not self._site.alerts.stale_feed.enabled:
            return
        if outage := self._detect_outage(cases, rooms, timestamp):
            self._raise_alert(outage, timestamp)

    def _find_clear_reason(
        self, outage: Outage, cases: Collection[CaseStatus], rooms: CasesByRoom, timestamp: float
    ) -> ClearReason | None:
        """Return why `outage` has ended at `timestamp`, or None if it continues."""
        if not self._site.alerts.stale_feed.enabled:
            return "disabled"
        last_record_time = (
            self._state.last_record_times[outage.kind] if outage.kind else self._get_last_room_record_time()
        )
        if last_record_time <= outage.since:
            return "expired" if outage.kind and _is_discontinued(outage.kind, outage.since, timestamp) else None
        # Old records are the start of a backlog. The outage continues while they leave a gap that is itself an outage.
        is_recent = timestamp - last_record_time < _MIN_VITALS_OUTAGE_SECONDS
        return "records_resumed" if is_recent or not self._detect_outage(cases, rooms, timestamp) else None

    def _get_last_room_record_time(self) -> float:
        """Return the latest record time of any kind but bookings, which come from a different system."""
        return max((time for kind, time in self._state.last_record_times.items() if kind != "bookings"), default=0.0)

    def _detect_outage(self, cases: Collection[CaseStatus], rooms: CasesByRoom, timestamp: float) -> Outage | None:
        last_record_times = self._state.last_record_times
        if last_record_times and "events" not in last_record_times:
            # Events are expected even of a site that has sent only bookings.
            last_record_times["events"] = min(last_record_times.values())
        running = None
        for kind in _ISSUE_BY_KIND:
            if kind not in last_record_times or _is_discontinued(kind, last_record_times[kind], timestamp):
                continue
            since = max(last_record_times[kind], self._state.resumed_at)
            min_outage_seconds = _MIN_VITALS_OUTAGE_SECONDS if kind == "vitals" else _MIN_OUTAGE_SECONDS
            if timestamp - since < min_outage_seconds:
                continue
            if running is None:
                # A case with no update at this tick is delayed by its worker, and is no evidence about the feed.
                running = [
                    case for case in cases if case.as_of == timestamp and case.state == "running" and case.quantiles
                ]
            if _estimate_missing_count(kind, cases, running, rooms, since, timestamp) >= _MISSING_COUNT_THRESHOLD:
                latest_record_time = max(last_record_times.values())
                are_other_kinds_active = latest_record_time > (last_record_times[kind] + timestamp) / 2
                return (
                    Outage(kind, last_record_times[kind])
                    if are_other_kinds_active
                    else Outage(None, latest_record_time)
                )
        return None

    def _raise_alert(self, outage: Outage, timestamp: float) -> None:
        self._state.outage = outage
        cause = _get_cause(outage)
        alert_text = TextFormatter(self._site, timestamp).format_feed_stopped(cause, outage.since)
        self._alert_manager.raise_alert(
            _SUBJECT,
            _build_topic(outage),
            "stale_feed",
            timestamp,
            alert_text,
            cause=cause,
            since=to_utc_datetime(outage.since),
        )

    def _clear_alert(self, outage: Outage, reason: ClearReason, timestamp: float) -> None:
        self._state.outage = None
        if self._get_last_room_record_time() > outage.since:
            self._state.resumed_at = timestamp
        topic = _build_topic(outage)
        formatter = TextFormatter(self._site, timestamp)
        alert_text = formatter.format_feed_resumed(_get_cause(outage), outage.since)
        if reason != "records_resumed" and (alert := self._alert_manager.find_alert(_SUBJECT, topic)):
            explanation = "It is turned off" if reason == "disabled" else "After a day, they are no longer expected"
            alert_text = formatter.format_alert_closed(alert, explanation)
        self._alert_manager.clear_alert(_SUBJECT, topic, timestamp, alert_text, reason)


def _get_cause(outage: Outage) -> FeedIssue:
    return "no_records" if outage.kind is None else _ISSUE_BY_KIND[outage.kind]


def _build_topic(outage: Outage) -> str:
    return f"{_get_cause(outage)} {outage.since:.0f}"


def _is_discontinued(kind: RecordKind, last_record_time: float, timestamp: float) -> bool:
    return kind != "events" and timestamp - last_record_time > _DISCONTINUED_AFTER_SECONDS


def _estimate_missing_count(
    kind: RecordKind,
    cases: Collection[CaseStatus],
    running: list[CaseStatus],
    rooms: CasesByRoom,
    since: float,
    timestamp: float,
) -> float:
    """Return the expected number of records of `kind` in (`since`, `timestamp`]."""
    if kind == "events":
        due_rooms = {case.room for case in cases if case.state == "waiting" and case.due_time < timestamp and case.room}
        missing_start_count = sum(
            _estimate_missing_starts(rooms[room].values(), since, timestamp) for room in sorted(due_rooms)
        )
        if not running:
            return missing_start_count
        estimate_missing_events = (
            _estimate_missing_milestones if _has_procedure_milestones(cases) else _estimate_missing_stops
        )
        return missing_start_count + _sum_by_room(
            (case, estimate_missing_events(case, since, timestamp)) for case in running
        )
    if kind == "bookings":
        running = [case for case in running if case.last_booking_at is None]
    if not running:
        return 0.0
    get_time = _TIME_GETTER_BY_KIND[kind]
    sending_cases = [case for case in running if get_time(case) is not None]
    new_cases = [case for case in running if case.effective_start > since and get_time(case) is None]
    if new_cases:
        earlier_cases = (case for case in cases if case.has_started and case.effective_start <= since)
        if _is_commonly_sent([get_time(case) is not None for case in earlier_cases]):
            sending_cases += new_cases
    return _sum_by_room((case, _estimate_missing_records(kind, case, since, timestamp)) for case in sending_cases)


def _sum_by_room(counts: Iterable[tuple[CaseStatus, float]]) -> float:
    """Sum the capped `counts`, using only the latest case in each room. A case with no room counts as its own room."""
    ordered_counts = sorted(counts, key=lambda pair: (pair[0].effective_start, pair[0].case_id))
    by_room = {case.room or case.case_id: count for case, count in ordered_counts}
    return sum(min(max(count, 0.0), _MAX_COUNT_PER_ROOM) for count in by_room.values())


def _is_commonly_sent(has_sent: list[bool]) -> bool:
    return len(has_sent) >= _MIN_CASE_COUNT and sum(has_sent) >= _MIN_SENDER_FRACTION * len(has_sent)


def _has_procedure_milestones(cases: Collection[CaseStatus]) -> bool:
    """Return whether most cases chart `procedure_start`. Running cases may not have reached it, so do not count
    against.
    """
    with_milestone_count = sum(case.has_procedure_start for case in cases)
    without_milestone_count = sum(case.state == "finished" and not case.has_procedure_start for case in cases)
    return with_milestone_count > without_milestone_count


def _estimate_missing_stops(case: CaseStatus, since: float, timestamp: float) -> float:
    """Return the expected count of stop events, the only event that every running case sends."""
    if (
        since - case.effective_start > _MAX_OVERDUE_SECONDS + 2 * case.booked_minutes * MINUTE
        and case.last_vitals_at is None
    ):
        return 0.0  # its stop was probably never charted
    outage_seconds = timestamp - since
    median_remaining_seconds = case.quantiles[MEDIAN_INDEX] * MINUTE + _REMAINING_TIME_DECAY * outage_seconds
    return outage_seconds / max(median_remaining_seconds / math.log(2), _MIN_EVENT_INTERVAL_SECONDS)


def _estimate_missing_milestones(case: CaseStatus, since: float, timestamp: float) -> float:
    stop_count = _estimate_missing_stops(case, since, timestamp)
    if stop_count == 0:
        return 0.0
    min_count = min((timestamp - since) / _MAX_MILESTONE_INTERVAL_SECONDS, _MAX_COUNT_PER_LONG_CASE)
    return max(_MILESTONE_RATE_FACTOR * stop_count, min_count)


def _estimate_missing_starts(cases: Collection[CaseStatus], since: float, timestamp: float) -> float:
    """Return the expected count of start events from a room with `cases`, which is 0 unless the room is empty."""
    if any(case.state == "running" for case in cases):
        return 0.0
    due_times = [case.due_time for case in cases if case.state == "waiting" and case.scheduled_start is not None]
    due_time = min((due_time for due_time in due_times if due_time > since - _MAX_OVERDUE_SECONDS), default=math.inf)
    overdue_seconds = timestamp - max(since, due_time + _START_GRACE_SECONDS)
    return min(max(overdue_seconds, 0.0) / _NEXT_CASE_INTERVAL_SECONDS, _MAX_COUNT_PER_EMPTY_ROOM)


def _estimate_missing_records(kind: RecordKind, case: CaseStatus, since: float, timestamp: float) -> float:
    outage_seconds = timestamp - max(since, case.effective_start)
    if kind == "bookings":
        return outage_seconds / _BOOKING_INTERVAL_SECONDS
    if case.closing_milestone_at:
        return 0.0
    if kind == "medications":
        return outage_seconds / _MEDICATION_INTERVAL_SECONDS
    # Some sites chart vitals only every few minutes, and a case's first vitals arrive some time after its start.
    gap_seconds = case.vitals_gap_seconds or _START_GRACE_SECONDS
    was_already_missing = (
        case.last_vitals_at is not None and case.last_vitals_at < since - _START_GRACE_SECONDS - gap_seconds
    )
    return 0.0 if was_already_missing else (outage_seconds - 2 * gap_seconds) / _VITALS_INTERVAL_SECONDS
