"""Builds the test set for room end times: one query for each room and hour from 09:00 to 15:00.

A room is included if it has a running case or is between two scheduled cases. That is determined from the records and
not from a forecaster's output, so a forecaster is penalised for omitting a room.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time
from typing import NamedTuple

from orcast.charts.chart import END_OF_TIME
from orcast.charts.history import History, PastCase
from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.models.rooms.room_days import CompletedCase, compute_day_end
from orcast.models.rooms.schedule_changes import RoomAssignment, get_assignment_time, iter_assignments

QUERY_TIMES = tuple(time(hour) for hour in range(9, 16))


class RoomDayKey(NamedTuple):
    site: str
    room: str
    day: date


class RoomFeatures(NamedTuple):
    """A room's model-free features. `minutes_since_transition` is measured from its last case start or stop."""

    hour: float
    weekday: int
    is_running: bool
    minutes_since_transition: float
    running_booked_minutes: float
    finished_case_count: int
    waiting_case_count: int
    waiting_booked_minutes: float


class RoomQuery(NamedTuple):
    """A room at a time, with the actual remaining minutes of its day."""

    room_day: RoomDayKey
    timestamp: float
    features: RoomFeatures
    remaining_minutes: float


class _ScheduleEntry(NamedTuple):
    assignment: RoomAssignment
    booked_minutes: float


def build_room_queries(
    history: History, sites: Mapping[str, Site], query_times: Sequence[time] = QUERY_TIMES
) -> list[RoomQuery]:
    """Build a query for each active room of `history` at each of `query_times`, which are local times of day.

    A room-day is excluded if one of its cases has no valid stop, because its end time is unknown.
    """
    schedule_entries = _collect_schedule_entries(history, sites)
    queries: list[RoomQuery] = []
    for room_day, cases in group_cases_by_room_day(history, sites).items():
        queries += _iter_day_queries(room_day, cases, schedule_entries[room_day], sites[room_day.site], query_times)
    return queries


def to_completed_cases(cases: Sequence[PastCase]) -> list[CompletedCase]:
    return [CompletedCase(get_assignment_time(case), case.start, case.stop) for case in cases]


def group_cases_by_room_day(history: History, sites: Mapping[str, Site]) -> dict[RoomDayKey, list[PastCase]]:
    """Return the finished cases of each room-day on which every started case has a valid stop."""
    cases_by_room_day: dict[RoomDayKey, list[PastCase]] = defaultdict(list)
    for case in history.cases:
        booking = case.booking
        if booking.room and booking.site in sites:
            cases_by_room_day[
                RoomDayKey(booking.site, booking.room, sites[booking.site].get_working_day(case.start))
            ].append(case)
    for chart in history.unfinished_charts:
        final_booking = chart.get_booking(END_OF_TIME)
        if final_booking and final_booking.room and final_booking.site in sites:
            start = chart.get_milestones(END_OF_TIME)[history.span.start].occurred_time
            cases_by_room_day.pop(
                RoomDayKey(final_booking.site, final_booking.room, sites[final_booking.site].get_working_day(start)),
                None,
            )
    return cases_by_room_day


def _collect_schedule_entries(history: History, sites: Mapping[str, Site]) -> dict[RoomDayKey, list[_ScheduleEntry]]:
    schedule_entries = defaultdict(list)
    charts = [(case.chart, case.start) for case in history.cases] + [
        (chart, math.inf) for chart in history.unstarted_charts
    ]
    for chart, start in charts:
        booking = chart.get_booking(start)
        if booking is None or booking.site not in sites:
            continue
        for assignment in iter_assignments(chart, booking.site, start):
            room_day = RoomDayKey(
                booking.site, assignment.room, sites[booking.site].get_working_day(assignment.reference_time)
            )
            schedule_entries[room_day].append(_ScheduleEntry(assignment, booking.scheduled_minutes or 0.0))
    return schedule_entries


def _iter_day_queries(
    room_day: RoomDayKey,
    cases: Sequence[PastCase],
    schedule_entries: Sequence[_ScheduleEntry],
    site: Site,
    query_times: Sequence[time],
) -> Iterator[RoomQuery]:
    finished_cases = to_completed_cases(cases)
    for query_time in query_times:
        timestamp = site.to_timestamp(room_day.day, query_time)
        started_cases = [case for case in cases if case.start <= timestamp]
        waiting_minutes = [
            entry.booked_minutes
            for entry in schedule_entries
            if entry.assignment.added_at <= timestamp < entry.assignment.removed_at
        ]
        if not started_cases:
            continue
        latest_case = started_cases[-1]
        is_running = latest_case.stop > timestamp
        if not (is_running or waiting_minutes):
            continue
        features = RoomFeatures(
            hour=query_time.hour + query_time.minute / 60,
            weekday=room_day.day.weekday(),
            is_running=is_running,
            minutes_since_transition=(timestamp - (latest_case.start if is_running else latest_case.stop)) / MINUTE,
            running_booked_minutes=(latest_case.booking.scheduled_minutes or 0.0) if is_running else 0.0,
            finished_case_count=sum(case.stop <= timestamp for case in started_cases),
            waiting_case_count=len(waiting_minutes),
            waiting_booked_minutes=sum(waiting_minutes),
        )
        yield RoomQuery(
            room_day, timestamp, features, (compute_day_end(finished_cases, timestamp) - timestamp) / MINUTE
        )
