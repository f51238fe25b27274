"""Adds the actual outcomes to tables of forecasts. An outcome that the records do not give is null."""

from collections.abc import Collection, Mapping

import pyarrow as pa

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.charts.history import History
from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.evaluation.rooms.queries import RoomDayKey, group_cases_by_room_day, to_completed_cases
from orcast.models.rooms.room_days import compute_day_end
from orcast.schemas.records import Span

_MICROSECONDS_PER_SECOND = 1e6


def append_case_outcomes(forecasts: pa.Table, charts: Collection[Chart], span: Span) -> pa.Table:
    """Append `actual_remaining_minutes` and `actual_minutes`. The first is negative if the stop was charted late."""
    case_by_id = {case.chart.case_id: case for case in History.from_charts(charts, span).cases}
    cases = [case_by_id.get(case_id) for case_id in forecasts["case_id"].to_pylist()]
    remaining_minutes = [
        (case.stop - timestamp) / MINUTE if case else None
        for case, timestamp in zip(cases, _list_timestamps(forecasts), strict=True)
    ]
    forecasts = forecasts.append_column("actual_remaining_minutes", pa.array(remaining_minutes, pa.float64()))
    return forecasts.append_column("actual_minutes", pa.array([case and case.minutes for case in cases], pa.float64()))


def append_room_outcomes(rooms: pa.Table, charts: Collection[Chart], span: Span, sites: Mapping[str, Site]) -> pa.Table:
    """Append `actual_remaining_minutes`, until the end of the room's day as the report defines it."""
    history = History.from_charts(charts, span)
    cases_by_room_day = {
        key: to_completed_cases(cases) for key, cases in group_cases_by_room_day(history, sites).items()
    }
    last_documented_time = max((chart.last_documented_time for chart in charts), default=0.0)
    # If the records end during a working day, a room with a case still booked has not finished.
    for chart in history.unstarted_charts:
        booking = chart.get_booking(END_OF_TIME)
        if booking and booking.room and not booking.cancelled and (site := sites.get(booking.site)):
            due_time = (booking.scheduled_start or booking.documented_at).timestamp()
            if site.get_day_end(due_time) > last_documented_time:
                cases_by_room_day.pop(RoomDayKey(booking.site, booking.room, site.get_working_day(due_time)), None)
    remaining_minutes = []
    for site_name, room, timestamp in zip(
        rooms["site"].to_pylist(), rooms["room"].to_pylist(), _list_timestamps(rooms), strict=True
    ):
        cases = cases_by_room_day.get(RoomDayKey(site_name, room, sites[site_name].get_working_day(timestamp)))
        remaining_minutes.append((compute_day_end(cases, timestamp) - timestamp) / MINUTE if cases else None)
    return rooms.append_column("actual_remaining_minutes", pa.array(remaining_minutes, pa.float64()))


def _list_timestamps(table: pa.Table) -> list[float]:
    return [microseconds / _MICROSECONDS_PER_SECOND for microseconds in table["as_of"].cast(pa.int64()).to_pylist()]
