"""Conversion of a table with a row per case."""

from collections.abc import Iterator

import numpy as np

from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import MINUTE
from orcast.connectors.table.bookings import BookedStarts, RowBookings, estimate_booking_times, parse_booking_columns
from orcast.connectors.table.identity import SiblingCases, resolve_case_ids, select_case_rows
from orcast.connectors.table.mapped_table import FieldColumns, MappedTable, RecordFields, iter_row_blocks
from orcast.connectors.table.numbers import parse_duration_column
from orcast.connectors.table.schedule import schedule_following_cases, separate_rooms
from orcast.connectors.table.statuses import find_cancelled_rows
from orcast.connectors.table.timeline import NO_DOCUMENTATION_TIMES_NOTE, Timeline, build_timeline
from orcast.connectors.table.timestamps import TimestampColumn

# Anaesthesia times are not used, as induction may occur elsewhere while the previous case is in the room.
_OCCUPANCY_INTERVALS = (("room_in", "room_out"), ("procedure_start", "procedure_finish"))


def convert_case_table(
    table: MappedTable, booked_starts: BookedStarts, sibling_cases: SiblingCases
) -> Iterator[RecordFields]:
    """Validate every row of `table`, and return a lazy iterator over each case's booking and events.

    Args:
        table: A table with a row per case.
        booked_starts: The cases that earlier tables booked. This table's cases are added to it.
        sibling_cases: The cases of earlier tables with the same columns. This table's cases are added to it.
    """
    case_ids = resolve_case_ids(table, booked_starts)
    timeline = build_timeline(table, case_ids)
    minutes = _compute_scheduled_minutes(table, timeline)
    columns = parse_booking_columns(table, minutes, timeline.is_synthetic)
    _resolve_cancellations(table, columns, timeline)
    rows = select_case_rows(table, case_ids, columns, timeline, booked_starts, sibling_cases)
    previously_booked_rows = {index for index in rows if case_ids[index] in booked_starts}
    for index, start in zip(rows, timeline.compute_starts()[rows].tolist(), strict=True):
        booked_starts[case_ids[index]] = start

    _check_rooms(table, columns, timeline, rows, minutes)
    if table.layout.is_booking_list and "scheduled_start" in timeline.times:
        schedule_following_cases(table, rows, timeline.times["scheduled_start"], timeline.days, columns)
    if not table.cancelled_count:
        del columns["cancelled"]
    bookings = RowBookings(
        case_ids, columns, _compute_booking_times(table, timeline), timeline.get_times("scheduled_start")
    )
    if timeline.event_roles and not any(f"{role}_documented" in timeline.times for role in timeline.event_roles):
        table.add_note(NO_DOCUMENTATION_TIMES_NOTE)
    return _iter_record_fields(rows, bookings, previously_booked_rows, timeline)


def _compute_scheduled_minutes(table: MappedTable, timeline: Timeline) -> FloatArray:
    explicit_values = parse_duration_column(table, "scheduled")
    slot_seconds = timeline.get_times("scheduled_end").seconds - timeline.get_times("scheduled_start").seconds
    is_reversed = np.isnan(explicit_values) & (slot_seconds < 0)
    table.drop_cells(
        is_reversed, f"{table.format_heading('scheduled_end')} is before {table.format_heading('scheduled_start')}"
    )
    minutes = np.where(np.isnan(explicit_values), slot_seconds / MINUTE, explicit_values)
    is_too_long = minutes > MAX_CASE_MINUTES
    table.drop_cells(is_too_long, f"the booked duration is over {MAX_CASE_MINUTES // 60} hours")
    return np.where(is_too_long, np.nan, minutes)


def _resolve_cancellations(table: MappedTable, columns: FieldColumns, timeline: Timeline) -> None:
    """Mark the cancelled rows, and reject untimed rows that are neither scheduled nor cancelled."""
    has_times = ~np.isnan(timeline.compute_starts())
    has_started = has_times & table.layout.has_certain_times
    is_cancelled = find_cancelled_rows(table, has_started)
    columns["cancelled"] = [cancelled or None for cancelled in is_cancelled.tolist()]
    if (is_cancelled & has_times).any():  # These times are the booking's.
        for role in timeline.event_roles:
            booked_starts = timeline.times[role].clear_rows(~is_cancelled)
            timeline.times["scheduled_start"] = timeline.get_times("scheduled_start").fill_missing(booked_starts)
            timeline.times[role] = timeline.times[role].clear_rows(is_cancelled)
    if timeline.event_roles:
        is_scheduled = ~np.isnan(timeline.get_times("scheduled_start").seconds)
        table.reject_rows(~(has_times | is_scheduled | is_cancelled), "the row has no times and no duration")


def _check_rooms(
    table: MappedTable, columns: FieldColumns, timeline: Timeline, rows: list[int], minutes: FloatArray
) -> None:
    is_case = np.zeros(table.row_count, dtype=bool)
    is_case[rows] = True
    is_case &= ~np.array(columns["cancelled"], dtype=bool)
    table.cancelled_count = len(rows) - int(is_case.sum())
    if interval := next((roles for roles in _OCCUPANCY_INTERVALS if set(roles) <= timeline.times.keys()), None):
        starts, stops = (timeline.times[role].seconds for role in interval)
    else:
        # Bookings may overlap slightly, so only the first half of each must be free.
        starts = (
            timeline.get_times("scheduled_start").seconds if table.layout.is_booking_list else table.create_nan_column()
        )
        stops = starts + np.fmax(minutes / 2, 1) * MINUTE
    separate_rooms(table, columns, starts, stops, is_case)
    if "room" in columns and not all(columns["room"]):
        has_no_room = np.array([room is None for room in columns["room"]]) & ~timeline.is_synthetic
        table.warn_about_rows(is_case & has_no_room, f"{table.format_heading('room')} gives no room")


def _compute_booking_times(table: MappedTable, timeline: Timeline) -> TimestampColumn:
    """Return each booking's documentation time. It is estimated if it is missing or not before the start."""
    starts = timeline.compute_starts()
    explicit_values = timeline.get_times("documented_at")
    estimated_times = estimate_booking_times(
        table, timeline.days, starts, timeline.get_times("scheduled_start").seconds
    )
    return explicit_values.clear_rows(explicit_values.seconds >= starts).fill_missing(estimated_times)


def _iter_record_fields(
    rows: list[int], bookings: RowBookings, previously_booked_rows: set[int], timeline: Timeline
) -> Iterator[RecordFields]:
    for block in iter_row_blocks(rows):
        events = [_format_event_times(timeline, role, block) for role in timeline.event_roles]
        for block_index, (index, booking) in enumerate(zip(block.tolist(), bookings.iter_fields(block), strict=True)):
            if index not in previously_booked_rows:
                yield booking
            for name, occurred, documented in events:
                if occurred[block_index]:
                    yield {
                        "kind": "event",
                        "case_id": booking["case_id"],
                        "documented_at": documented[block_index],
                        "name": name,
                        "occurred_at": occurred[block_index],
                    }


def _format_event_times(timeline: Timeline, role: str, rows: IndexArray) -> tuple[str, list[str], list[str]]:
    """Return the event name for `role`, and its ISO 8601 occurrence and documentation times at `rows`."""
    name = role.removeprefix("events.")
    occurred = timeline.times[role].format_iso(rows)
    if f"{role}_documented" not in timeline.times:
        return name, occurred, occurred
    documented = timeline.times[f"{role}_documented"].format_iso(rows)
    return name, occurred, [time or fallback for time, fallback in zip(documented, occurred, strict=True)]
