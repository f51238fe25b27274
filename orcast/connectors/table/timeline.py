"""The milestone times of each case: combines dates with times, handles midnight, and applies durations."""

import re
from dataclasses import dataclass

import numpy as np

from orcast.common.arrays import BoolArray, FloatArray
from orcast.common.errors import Option, OptionError, OrcastError
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import DAY, HOUR, MINUTE, UNDATED_DAYS
from orcast.connectors.table.mapped_table import MappedTable, compute_patient_keys, find_true_indices, hash_to_buckets
from orcast.connectors.table.numbers import parse_duration_column
from orcast.connectors.table.options import DURATION_ROLES
from orcast.connectors.table.schedule import resolve_12_hour_starts
from orcast.connectors.table.timestamps import (
    DateTimeParts,
    TimestampColumn,
    coalesce_columns,
    compute_zone_offsets,
    localize_times,
    parse_datetime_columns,
)
from orcast.schemas.records import MILESTONES, SPANS

NO_DOCUMENTATION_TIMES_NOTE = "The table has no documentation times, so it is assumed that none were late."

# The intervals that a duration column can measure, with their start and stop milestones.
_INTERVALS = {
    "room": (SPANS["room"].start, SPANS["room"].stop),
    "anaesthesia": (SPANS["anaesthesia"].start, SPANS["anaesthesia"].stop),
    "procedure": ("procedure_start", "procedure_finish"),
}
_ORDERED_MILESTONE_PAIRS = (*_INTERVALS.values(), ("room_in", "procedure_start"), ("procedure_finish", "room_out"))
_BOOKING_TIME_ROLES = ("scheduled_start", "scheduled_end", "documented_at")

# Milestones can be slightly out of order, so a step back of up to this much does not imply the next day.
_MAX_BACKWARD_STEP_SECONDS = 4 * HOUR
_MAX_OVERNIGHT_STEP_SECONDS = 16 * HOUR
_MAX_AMBIGUOUS_MIDNIGHT_STEP_SECONDS = 10 * HOUR
_MAX_EARLY_START_SECONDS = 12 * HOUR
_EXPLICIT_CLOCK_TIME = re.compile(r"\d\d?[:.]\d\d")

_MAX_DAY_GAP = 90
_MAX_ISOLATED_FRACTION = 0.2
_NIGHT_END_SECONDS = 5 * HOUR

_WORKING_DAY_START_SECONDS = 7 * HOUR
_WORKING_DAY_MINUTES = 601  # coprime with the number of synthetic days


@dataclass(slots=True)
class Timeline:
    """The timestamps of a table with a row per case.

    Attributes:
        times: The timestamps by role.
        event_roles: The roles in `times` that become events.
        days: The local day of each case, in days since 1970.
        is_synthetic: The rows that started, and whose day or start time is generated.
    """

    times: dict[str, TimestampColumn]
    event_roles: list[str]
    days: FloatArray
    is_synthetic: BoolArray

    def get_times(self, role: str) -> TimestampColumn:
        """Return the timestamps for `role`, or an empty column if the table has none."""
        return self.times.get(role) or TimestampColumn.create_empty(len(self.days))

    def compute_starts(self) -> FloatArray:
        """Return the time of each row's earliest event in epoch seconds, or NaN if it has none."""
        earliest = np.full(len(self.days), np.nan)
        for role in self.event_roles:
            earliest = np.fmin(earliest, self.times[role].seconds)
        return earliest


def build_timeline(table: MappedTable, case_ids: list[str]) -> Timeline:
    """Parse all time and duration columns of `table`, and reject the rows whose times are invalid.

    `case_ids` seed the generated days and start times.
    """
    event_roles = [*MILESTONES, *table.find_prefixed_roles("events.")]
    parts_by_role = parse_datetime_columns(
        table, [*event_roles, *_BOOKING_TIME_ROLES, *(f"{name}_documented" for name in MILESTONES)]
    )

    resolve_12_hour_starts(table, parts_by_role)

    dates = [parts_by_role[role].days for role in ("date", *event_roles, "scheduled_start") if role in parts_by_role]
    days = coalesce_columns(table.create_nan_column(), *dates)
    is_undated = np.isnan(days).all()
    if is_undated:
        days = _generate_days(table, case_ids)
    elif table.layout.is_booking_list and "date" not in parts_by_role:
        # `TF` has no date of its own.
        days = days[np.maximum.accumulate(np.where(np.isnan(days), 0, np.arange(table.row_count)))]
    table.reject_rows(np.isnan(days), "the row has no date")
    if not is_undated:
        table.warn_about_rows(_find_isolated_days(days), "the date is months away from those of the other rows")

    timed_parts = {
        role: parts for role, parts in parts_by_role.items() if role != "date" and not np.isnan(parts.clocks).all()
    }
    for role in parts_by_role.keys() - timed_parts.keys() - {"date"}:
        if table.compute_filled_mask(role).any():
            table.add_note(f"{table.format_heading(role)} has no times of day, so it gives no {role}.")
    times: dict[str, TimestampColumn] = {}
    if timed_parts:
        offsets = {role: parts.offsets for role, parts in timed_parts.items()}
        times = localize_times(
            table, _compute_wall_times(table, timed_parts, days, event_roles), offsets, _are_milestones_ordered
        )
    is_synthetic = _apply_durations(table, times, days, case_ids)
    if is_undated and times.keys() & set(event_roles):
        is_synthetic[:] = True
    _reject_invalid_durations(table, times)
    _validate_procedure_in_room(table, times)
    return Timeline(times, [role for role in event_roles if role in times], days, is_synthetic)


def _find_isolated_days(days: FloatArray) -> BoolArray:
    """Return the mask of rows in a small group of days that a long gap separates from the others."""
    distinct_days = np.unique(days[~np.isnan(days)])
    groups = np.searchsorted(distinct_days[1:][np.diff(distinct_days) > _MAX_DAY_GAP], days, side="right")
    is_isolated: BoolArray = np.bincount(groups)[groups] <= _MAX_ISOLATED_FRACTION * len(days)
    return is_isolated if is_isolated.mean() <= _MAX_ISOLATED_FRACTION else np.zeros_like(is_isolated)


def _generate_days(table: MappedTable, case_ids: list[str]) -> FloatArray:
    """Generate a day for each row of an undated table.

    Rows may be sorted by procedure, so days are hashed from the patient. A split by time is then a random split by
    patient.
    """
    is_schedule_only = not any(role in MILESTONES or DURATION_ROLES.get(role) in _INTERVALS for role in table.roles)
    if is_schedule_only:
        return np.full(table.row_count, float(UNDATED_DAYS.start))
    table.add_note("The table has no dates, so its cases were given random synthetic dates in the 1970s.")
    patients = [patient or case_id for patient, case_id in zip(compute_patient_keys(table), case_ids, strict=True)]
    return (UNDATED_DAYS.start + hash_to_buckets(patients, len(UNDATED_DAYS))).astype(float)


def _compute_wall_times(
    table: MappedTable, parts_by_role: dict[str, DateTimeParts], days: FloatArray, event_roles: list[str]
) -> dict[str, FloatArray]:
    """Return wall-clock seconds by role. An undated time follows the preceding one, across midnight if needed."""
    local_times: dict[str, FloatArray] = {}
    last_milestone = table.create_nan_column()
    ordered_roles = sorted(parts_by_role, key=lambda role: role != "scheduled_start")
    for role in ordered_roles:
        explicit_days, clocks, _ = parts_by_role[role]
        is_date_only = table.compute_filled_mask(role) & ~np.isnan(explicit_days) & np.isnan(clocks)
        date_only_reason = f"{table.format_heading(role)} has a date but no time of day"
        same_day_times = days * DAY + clocks
        if role in event_roles:
            # Excel may write midnight as the next day's date alone.
            gap_seconds = explicit_days * DAY - last_milestone
            is_midnight = is_date_only & (gap_seconds > 0) & (gap_seconds <= _MAX_AMBIGUOUS_MIDNIGHT_STEP_SECONDS)
            clocks = np.where(is_midnight, 0, clocks)
            _discard_times(table, role, is_date_only & ~is_midnight, date_only_reason)
            previous_times = last_milestone
            if "scheduled_start" in local_times:
                is_delayed_past_midnight = same_day_times < local_times["scheduled_start"] - _MAX_EARLY_START_SECONDS
                same_day_times[is_delayed_past_midnight] += DAY
        else:
            table.drop_cells(is_date_only, date_only_reason)
            previous_times = local_times.get(_get_preceding_role(role), table.create_nan_column())

        step = _compute_clock_step(previous_times, clocks)
        local_times[role] = coalesce_columns(explicit_days * DAY + clocks, previous_times + step, same_day_times)
        if role in MILESTONES:
            is_overnight = np.isnan(explicit_days) & (local_times[role] // DAY > last_milestone // DAY)
            is_too_long = is_overnight & (step > _MAX_OVERNIGHT_STEP_SECONDS)
            _discard_times(table, role, is_too_long, f"{table.format_heading(role)} is earlier than the time before it")
            local_times[role][is_too_long] = np.nan
            is_overnight &= ~is_too_long
            _reject_ambiguous_midnights(
                table, role, is_overnight & (clocks == 0) & (step > _MAX_AMBIGUOUS_MIDNIGHT_STEP_SECONDS)
            )
            is_night_start = np.isnan(last_milestone) & np.isnan(explicit_days) & (clocks < _NIGHT_END_SECONDS)
            is_suspect = is_overnight | (is_night_start & np.any(clocks >= _WORKING_DAY_START_SECONDS))
            _validate_24_hour_clock(table, parts_by_role, role, is_suspect & table.compute_usable_mask())
            last_milestone = coalesce_columns(local_times[role], last_milestone)
    return local_times


def _discard_times(table: MappedTable, role: str, mask: BoolArray, reason: str) -> None:
    """Reject the rows in `mask` if `role` bounds the case, and otherwise report their cells as dropped."""
    is_inner = role not in _INTERVALS["room"] and set(_INTERVALS["room"]) <= set(table.roles)
    (table.drop_cells if is_inner else table.reject_rows)(mask, reason)


def _get_preceding_role(role: str) -> str:
    """Return the role whose time precedes the non-event `role`, or "" if there is none."""
    if role == "scheduled_end":
        return "scheduled_start"
    if role.endswith("_documented"):
        return role.removesuffix("_documented")
    return ""


def _compute_clock_step(earlier: FloatArray, clocks: FloatArray) -> FloatArray:
    """Return the seconds from `earlier` to the next occurrence of `clocks`, or a small step back to the last."""
    return (clocks - earlier + _MAX_BACKWARD_STEP_SECONDS) % DAY - _MAX_BACKWARD_STEP_SECONDS


def _reject_ambiguous_midnights(table: MappedTable, role: str, is_ambiguous: BoolArray) -> None:
    """Reject rows where `0` or `1900-01-01` is so long after the previous time that it may be a null placeholder."""
    cells = table.get_cells(role)
    for index in find_true_indices(is_ambiguous):
        if not _EXPLICIT_CLOCK_TIME.match(cells[index]):
            table.reject_row(
                index, f"{table.format_heading(role)} could be midnight, or a placeholder for a missing time"
            )


def _validate_24_hour_clock(
    table: MappedTable, parts_by_role: dict[str, DateTimeParts], role: str, is_overnight: BoolArray
) -> None:
    """Raise an error for a 12-hour clock without AM or PM, where 1:15 after 11:30 would be read as the next night."""
    if not is_overnight.any():
        return
    actual_clocks = (parts.clocks for name, parts in parts_by_role.items() if name not in _BOOKING_TIME_ROLES)
    has_24_hours = any(np.any((clocks < HOUR) | (clocks >= 13 * HOUR)) for clocks in actual_clocks)
    index = int(is_overnight.argmax())
    has_meridiem = re.search("[apAP]", table.get_cells(role)[index])
    if not has_24_hours and not has_meridiem:
        raise OrcastError(
            f"{table.format_row_location(index)}: {table.format_heading(role)} could be in the afternoon or the night, "
            "as no time in the table is after 12:59; export the times with AM and PM, or on the 24-hour clock"
        )


def _are_milestones_ordered(times: dict[str, float]) -> bool:
    pairs = [(earlier, later) for earlier, later in _ORDERED_MILESTONE_PAIRS if earlier in times and later in times]
    return not any(times[later] < times[earlier] for earlier, later in pairs)


def _apply_durations(
    table: MappedTable, times: dict[str, TimestampColumn], days: FloatArray, case_ids: list[str]
) -> BoolArray:
    """Complete the intervals in `times` from the duration columns. Return the mask of generated starts."""
    is_synthetic = np.zeros(table.row_count, dtype=bool)
    durations = {name: parse_duration_column(table, name) * MINUTE for name in _INTERVALS}
    if all(np.isnan(duration).all() for duration in durations.values()):
        return is_synthetic

    empty_column = TimestampColumn.create_empty(table.row_count)
    milestones = [times[role].seconds for role in MILESTONES if role in times]
    is_untimed = np.isnan(coalesce_columns(table.create_nan_column(), *milestones))
    fallback_starts = times.get("scheduled_start", empty_column).fill_missing(_generate_starts(table, days, case_ids))
    for name, duration in durations.items():
        if np.isnan(duration).all():
            continue
        needs_start = is_untimed & ~np.isnan(duration)
        if name == "procedure":
            # The position of the procedure within a longer interval is unknown.
            needs_start &= np.isnan(durations["room"]) & np.isnan(durations["anaesthesia"])
        start_role, stop_role = _INTERVALS[name]
        start = times.get(start_role, empty_column)
        stop = times.get(stop_role, empty_column)
        start = start.fill_missing(stop.add_seconds(-duration))
        start = start.fill_missing(fallback_starts.clear_rows(~needs_start))
        times[start_role] = start
        times[stop_role] = stop.fill_missing(start.add_seconds(duration))
        is_synthetic |= needs_start
    is_synthetic &= table.compute_usable_mask()
    if is_synthetic.any():
        table.add_note(f"{is_synthetic.sum():,} rows have a duration but no times, so their start times are synthetic.")
    return is_synthetic


def _generate_starts(table: MappedTable, days: FloatArray, case_ids: list[str]) -> TimestampColumn:
    """Generate start times that are spread over the working day, so that they carry no signal for a model."""
    minutes = hash_to_buckets(case_ids, _WORKING_DAY_MINUTES)
    local_times = days * DAY + _WORKING_DAY_START_SECONDS + minutes * MINUTE
    offsets, _ = compute_zone_offsets(table, local_times)
    return TimestampColumn(local_times - offsets, offsets)


def _reject_invalid_durations(table: MappedTable, times: dict[str, TimestampColumn]) -> None:
    for name, (start, stop) in _INTERVALS.items():
        if start not in times or stop not in times:
            continue
        duration = times[stop].seconds - times[start].seconds
        # A procedure may have zero duration at minute precision, but a whole case may not.
        is_reversed = duration < 0 if name == "procedure" else duration <= 0
        is_too_long = duration > MAX_CASE_MINUTES * MINUTE
        for mask, relation in ((is_reversed, "not after"), (is_too_long, f"over {MAX_CASE_MINUTES // 60} hours after")):
            _discard_times(
                table, stop, mask, f"{table.format_heading(stop)} is {relation} {table.format_heading(start)}"
            )
        for role in (start, stop):
            times[role] = times[role].clear_rows(is_reversed | is_too_long)


def _validate_procedure_in_room(table: MappedTable, times: dict[str, TimestampColumn]) -> None:
    """Raise an error if over a quarter of procedures extend outside the room time, which implies a wrong role."""
    if "room_in" in times and "procedure_start" in times:
        margins = times["procedure_start"].seconds - times["room_in"].seconds
        _validate_room_margins(table, "procedure_start", "room_in", margins)
    if "room_out" in times and "procedure_finish" in times:
        margins = times["room_out"].seconds - times["procedure_finish"].seconds
        _validate_room_margins(table, "procedure_finish", "room_out", margins)


def _validate_room_margins(table: MappedTable, procedure_role: str, room_role: str, margins: FloatArray) -> None:
    outside_count = (margins < 0).sum()
    inside_count = (margins >= 0).sum()
    if outside_count > max(1, inside_count / 3):
        raise OptionError(
            f"{table.name}: {table.format_heading(procedure_role)} has the role {procedure_role}, but is often outside "
            f"the room time that {table.format_heading(room_role)} bounds; assign its role with ",
            Option("mapping"),
        )
