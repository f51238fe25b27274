"""Conversion of entry tables, which have a row per event, reading or dose, or a column per signal."""

import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.errors import Option, OptionError
from orcast.common.limits import MAX_NAMES_PER_RECORD
from orcast.common.time import DAY, HOUR
from orcast.connectors.signals import convert_to_canonical_unit, resolve_signal_name
from orcast.connectors.table.bookings import BookedStarts, RowBookings, estimate_booking_times, parse_booking_columns
from orcast.connectors.table.mapped_table import (
    FieldColumns,
    MappedTable,
    RecordFields,
    find_true_indices,
    get_row_fields,
    iter_row_blocks,
    parse_label,
)
from orcast.connectors.table.numbers import NumberParser, parse_duration_column
from orcast.connectors.table.timeline import NO_DOCUMENTATION_TIMES_NOTE
from orcast.connectors.table.timestamps import TimestampColumn, coalesce_columns, localize_times, parse_datetime_columns
from orcast.connectors.vocabulary import resolve_milestone_name
from orcast.schemas.signals import is_valid_reading

_Frame = dict[str, float]

_UNIT_IN_HEADING = re.compile(r"[(\[](.*)[)\]]")
_BLOOD_PRESSURE = re.compile(r"bp|pressure|art", re.IGNORECASE)
_MAX_CELSIUS = 70  # a higher value with no unit is Fahrenheit

_DOSE_AND_UNIT = re.compile(r"(?P<dose>[\d.,]+) ?(?P<unit>[^\W\d].{0,30})")
_WITH_EXPONENT = re.compile(r"[\d.]+[eE][+-]?\d+")
_EVENING_START_SECONDS = 18 * HOUR
_MORNING_START_SECONDS = 6 * HOUR


def convert_entry_table(table: MappedTable, booked_starts: BookedStarts) -> Iterator[RecordFields]:
    """Validate every row of `table`, and return a lazy iterator over any bookings and then the entries.

    Args:
        table: A table of events, vitals or medications.
        booked_starts: The cases that earlier tables booked. Cases that this table books are added to it.
    """
    table.require_column("case_id")
    case_ids = table.parse_column("case_id", parse_label, "")
    times = _parse_entry_times(table, case_ids)
    occurred = documented = times["occurred_at"]
    if "documented_at" in times:
        documented = times["documented_at"].fill_missing(occurred)
    else:
        table.add_note(NO_DOCUMENTATION_TIMES_NOTE)

    def iter_entry_fields(kind: str, columns: FieldColumns, rows: list[int]) -> Iterator[RecordFields]:
        for block in iter_row_blocks(rows):
            row_times = zip(block.tolist(), occurred.format_iso(block), documented.format_iso(block), strict=True)
            for index, occurred_at, documented_at in row_times:
                yield {
                    "kind": kind,
                    "case_id": case_ids[index],
                    "documented_at": documented_at,
                    **get_row_fields(columns, index),
                    "occurred_at": occurred_at,
                }

    if table.layout.kind == "vitals":
        frames = _build_frames(table, case_ids, occurred, documented)
        rows = [index for index in find_true_indices(table.compute_usable_mask()) if frames[index]]
        return iter_entry_fields("vitals", {"values": frames}, rows)
    if table.layout.kind == "medications":
        medications = _parse_medication_columns(table)
        return iter_entry_fields("medication", medications, find_true_indices(table.compute_usable_mask()))
    events = _parse_event_columns(table)
    bookings = _extract_bookings(table, case_ids, times, booked_starts)
    return chain(bookings, iter_entry_fields("event", events, find_true_indices(table.compute_usable_mask())))


def _parse_entry_times(table: MappedTable, case_ids: list[str]) -> dict[str, TimestampColumn]:
    parts_by_role = parse_datetime_columns(table, ["occurred_at", "documented_at", "scheduled_start"])
    date = parts_by_role.pop("date", None)
    occurred = parts_by_role.get("occurred_at", date)
    if occurred is None:
        raise OptionError(
            f"{table.name}: no column gives the time of each row; assign the role occurred_at with ", Option("mapping")
        )
    parts_by_role.pop("occurred_at", None)

    days = coalesce_columns(occurred.days, date.days if date else table.create_nan_column())
    table.reject_rows(np.isnan(days + occurred.clocks), "the row needs both a date and a time of day")
    if np.isnan(occurred.days).all():
        _advance_overnight_days(case_ids, days, occurred.clocks)

    local_times = {"occurred_at": days * DAY + occurred.clocks}
    offsets = {"occurred_at": occurred.offsets}
    for role, parts in parts_by_role.items():
        is_date_only = table.compute_filled_mask(role) & ~np.isnan(parts.days) & np.isnan(parts.clocks)
        table.drop_cells(is_date_only, f"{table.format_heading(role)} has a date but no time of day")
        # A time without a date is placed within 12 hours of the entry.
        gap = (parts.clocks - occurred.clocks + DAY / 2) % DAY - DAY / 2
        local_times[role] = coalesce_columns(parts.days * DAY + parts.clocks, local_times["occurred_at"] + gap)
        offsets[role] = parts.offsets
    return localize_times(table, local_times, offsets, _is_documented_after_occurrence)


def _advance_overnight_days(case_ids: list[str], days: FloatArray, clocks: FloatArray) -> None:
    """Add a day to a case's early-morning rows if it has evening rows, as the date may be its start date."""
    evenings = {(case_ids[index], days[index]) for index in find_true_indices(clocks >= _EVENING_START_SECONDS)}
    for index in find_true_indices(clocks < _MORNING_START_SECONDS):
        if (case_ids[index], days[index]) in evenings:
            days[index] += 1


def _is_documented_after_occurrence(times: dict[str, float]) -> bool:
    is_documented_early = times.get("documented_at", math.nan) < times["occurred_at"]
    return not is_documented_early


def _parse_event_columns(table: MappedTable) -> FieldColumns:
    def parse_event_name(cell: str) -> str:
        name = table.parse_entry_name(cell)
        return resolve_milestone_name(name) or name

    table.require_column("event")
    return {
        "name": table.parse_column("event", parse_event_name, None),
        "value": table.parse_column("value", NumberParser(table, "value").parse_cell, None),
    }


def _parse_medication_columns(table: MappedTable) -> FieldColumns:
    number_parser = NumberParser(table, "dose")

    def parse_dose_and_unit(cell: str) -> tuple[float | None, str | None]:
        match = _DOSE_AND_UNIT.fullmatch(cell)
        if match and not _WITH_EXPONENT.fullmatch(cell):
            return number_parser.parse_cell(match["dose"]), match["unit"]
        return number_parser.parse_cell(cell), None

    table.require_column("drug")
    names = table.parse_column("drug", table.parse_entry_name, None)
    actions = table.parse_column("action", lambda cell: parse_label(table.parse_entry_name(cell).lower()), None)
    units = table.parse_column("unit", parse_label, None)
    doses: list[tuple[float | None, str | None]] = table.parse_column("dose", parse_dose_and_unit, (None, None))
    return {
        "name": names,
        "action": actions,
        "dose": [dose for dose, _ in doses],
        "unit": [inline_unit or unit for (_, inline_unit), unit in zip(doses, units, strict=True)],
    }


def _extract_bookings(
    table: MappedTable, case_ids: list[str], times: dict[str, TimestampColumn], booked_starts: BookedStarts
) -> Iterator[RecordFields]:
    """Extract each case's booking from its earliest row, for an event log that repeats the booking on every row."""
    columns = parse_booking_columns(
        table, parse_duration_column(table, "scheduled"), is_synthetic=np.zeros(table.row_count, dtype=bool)
    )
    if "procedure" not in columns and "room" not in columns:
        return iter(())

    starts, offsets = times["occurred_at"]
    first_rows = []
    for index in np.argsort(starts, kind="stable").tolist():
        if index not in table.rejection_reasons and case_ids[index] not in booked_starts:
            booked_starts[case_ids[index]] = float(starts[index])
            first_rows.append(index)

    scheduled = times.get("scheduled_start", TimestampColumn.create_empty(table.row_count))
    days = (starts + offsets) // DAY
    bookings = RowBookings(case_ids, columns, estimate_booking_times(table, days, starts, scheduled.seconds), scheduled)
    return chain.from_iterable(map(bookings.iter_fields, iter_row_blocks(first_rows)))


class _Reading(NamedTuple):
    row: int
    signal: str
    value: float
    unit: str


def _build_frames(
    table: MappedTable, case_ids: list[str], occurred: TimestampColumn, documented: TimestampColumn
) -> list[_Frame | None]:
    """Group each case's simultaneous readings into one frame, stored at the index of their first row."""
    # Convert all readings first, since one invalid reading rejects its whole row.
    readings = list(_convert_readings(table))
    frame_keys = list(zip(case_ids, occurred.seconds.tolist(), documented.seconds.tolist(), strict=True))
    first_rows: dict[tuple[str, float, float], int] = {}
    frames: list[_Frame] = [{} for _ in range(table.row_count)]
    for row, signal, value in readings:
        if row in table.rejection_reasons:
            continue
        frame = frames[first_rows.setdefault(frame_keys[row], row)]
        if len(frame) < MAX_NAMES_PER_RECORD:
            frame[signal] = value
        else:
            table.reject_row(row, f"its frame has more than {MAX_NAMES_PER_RECORD} signals")
    return [dict(sorted(frame.items())) if frame else None for frame in frames]


def _convert_readings(table: MappedTable) -> Iterator[tuple[int, str, float]]:
    """Yield valid readings in canonical units. An out-of-range cell is dropped, and its row too if it has no other."""
    rows_with_readings = set()
    out_of_range_readings = []
    for row, signal, value, unit in _iter_readings(table):
        if not unit and signal == "temperature" and value > _MAX_CELSIUS:
            unit = "F"
        converted_value = convert_to_canonical_unit(signal, value, unit)
        if converted_value is None:
            table.reject_row(row, f"its unit is not one that {signal} can be converted from")
        elif is_valid_reading(signal, converted_value):
            rows_with_readings.add(row)
            yield row, signal, converted_value
        else:
            out_of_range_readings.append((row, f"its {signal} is outside the physically possible range"))
    for row, reason in out_of_range_readings:
        if row in rows_with_readings:
            table.drop_cell(row, reason)
        else:
            table.reject_row(row, reason)


def _iter_readings(table: MappedTable) -> Iterator[_Reading]:
    for role in table.find_prefixed_roles("signals."):
        yield from _iter_wide_readings(table, role)
    if "signal" in table.roles:
        yield from _iter_long_readings(table)


def _iter_wide_readings(table: MappedTable, role: str) -> Iterator[_Reading]:
    signal = role.removeprefix("signals.")
    unit_match = _UNIT_IN_HEADING.search(table.format_heading(role))
    unit = unit_match[1] if unit_match else ""
    for row, value in enumerate(table.parse_column(role, NumberParser(table, role).parse_cell, None)):
        if value is not None:
            yield _Reading(row, signal, value, unit)


def _iter_long_readings(table: MappedTable) -> Iterator[_Reading]:
    number_parser = NumberParser(table, "value")

    def parse_signal_name(cell: str) -> str:
        name = table.parse_entry_name(cell)
        return resolve_signal_name(name) or name

    def parse_values(cell: str) -> list[float]:
        return [number_parser.parse_cell(part.strip()) for part in cell.split("/", 1)]

    table.require_column("signal")
    table.require_column("value")
    signals = table.parse_column("signal", parse_signal_name, "")
    values: list[list[float]] = table.parse_column("value", parse_values, [])
    for row, (signal, parts, unit) in enumerate(zip(signals, values, table.get_cells("unit"), strict=True)):
        if len(parts) == 1:
            yield _Reading(row, signal, parts[0], unit)
        elif parts and _BLOOD_PRESSURE.search(signal):
            yield _Reading(row, "systolic_pressure", parts[0], unit)
            yield _Reading(row, "diastolic_pressure", parts[1], unit)
        elif parts:
            table.reject_row(row, f"{table.format_heading('value')} is not a number")
