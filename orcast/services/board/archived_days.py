"""Reads a past day from the archive, which outlasts the topics."""

from datetime import date, timedelta
from itertools import chain
from pathlib import Path

from orcast.analytics.daily_review.day_log import CaseTimes, DayLog
from orcast.archive.reader import list_files_in_range, read_archived_records, read_day_messages
from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.charts.reconciliation import reconcile_intervals
from orcast.config.sites import resolve_site_name
from orcast.schemas.records import SPANS
from orcast.schemas.rooms import Room

# A case lasts at most two days, and its working day may differ from the UTC date by one.
_MARGIN = timedelta(days=3)


def add_archived_messages(directory: Path, log: DayLog) -> None:
    """Add the messages and case times of the day of `log` from the archive in `directory`."""
    rooms_by_case_id: dict[str, str | None] = {}  # None for a case of another site
    for message in read_day_messages(directory, log.day):
        log.add_message(message)
        if isinstance(message, Room):
            room = message.room if message.site == log.name else None
            rooms_by_case_id |= {case.case_id: room for case in message.cases if case.state == "running"}
    intervals = _read_case_intervals(directory, log)
    rooms_by_case_id |= _read_booked_rooms(directory, log, intervals.keys() - rooms_by_case_id.keys())
    for case_id, (start, stop) in intervals.items():
        if room := rooms_by_case_id.get(case_id):
            log.archived_cases[case_id] = CaseTimes(room, start, stop)


def _read_case_intervals(directory: Path, log: DayLog) -> dict[str, tuple[float, float | None]]:
    """Return the start and stop of each case that started on the day of `log`, at any site."""
    paths = list_files_in_range(directory, "events", log.day - _MARGIN, log.day + _MARGIN)
    charts = build_charts(chain.from_iterable(map(read_archived_records, paths)), skip_rejected=True)
    intervals = {}
    for case_id, chart in charts.items():
        milestones = chart.get_milestones(END_OF_TIME)
        span = next((span for span in SPANS.values() if span.start in milestones), None)
        for interval in reconcile_intervals(chart, span) if span else ():
            if interval.start and log.start_time <= interval.start < log.end_time:
                intervals[case_id] = (interval.start, interval.stop)
    return intervals


def _read_booked_rooms(directory: Path, log: DayLog, case_ids: set[str]) -> dict[str, str | None]:
    """Return the room in the latest booking of each of `case_ids`. Files are read newest first, as needed."""
    rooms: dict[str, str | None] = {}
    for path in reversed(list_files_in_range(directory, "cases", date.min, log.day + _MARGIN)):
        missing_ids = case_ids - rooms.keys()
        if not missing_ids:
            break
        records = (record for record in read_archived_records(path) if record.case_id in missing_ids)
        for case_id, chart in build_charts(records, skip_rejected=True).items():
            if booking := chart.get_booking(END_OF_TIME):
                rooms[case_id] = booking.room if resolve_site_name(booking.site, [log.name]) == log.name else None
    return rooms
