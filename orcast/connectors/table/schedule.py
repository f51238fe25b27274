"""Checks of the cases against the way that rooms work: one patient at a time, in list order, in working hours."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from orcast.common.arrays import BoolArray, FloatArray
from orcast.common.errors import Option, OptionError
from orcast.common.limits import MAX_NAME_LENGTH
from orcast.common.names import build_name_key
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.connectors.table.mapped_table import FieldColumns, MappedTable, find_true_indices
from orcast.connectors.table.timestamps import DateTimeParts, TimestampColumn
from orcast.connectors.vocabulary import EMERGENCY, tokenize_heading

_HALF_DAY = DAY / 2
# No elective case is booked to start between 01:00 and this time.
_EARLIEST_START_SECONDS = 6 * HOUR
_LATEST_START_SECONDS = 19 * HOUR
# AM or PM, a zone, or a timestamp as a program writes it.
_EXPLICIT_TIME = re.compile(r"\d ?[ap]\.?m?\.?$|:\d\d ?(z|[+-]\d\d:?\d\d)$|\d[ t]0\d:", re.IGNORECASE)
# A following case is not held back by a booked duration that the list does not give.
_DEFAULT_BOOKED_MINUTES = 30
_MAX_LISTED_OVERLAPS = 10
_MAX_BUILDINGS = 10
_MIN_CASES_PER_BUILDING = 2
_MIN_SYSTEMATIC_OVERLAP_FRACTION = 0.25


def resolve_12_hour_starts(table: MappedTable, parts_by_role: dict[str, DateTimeParts]) -> None:
    """Move a scheduled start such as `1:30` to the afternoon, if the rest of the table shows that it is there."""
    if "scheduled_start" not in parts_by_role:
        return
    clocks = parts_by_role["scheduled_start"].clocks
    cells = table.get_cells("scheduled_start")
    rooms = table.get_cells("room")
    urgencies = table.get_cells("urgency")
    actual_clocks = parts_by_role["room_in"].clocks if "room_in" in parts_by_role else table.create_nan_column()
    has_24_hours = np.any(clocks >= 13 * HOUR)
    is_moved = np.zeros(table.row_count, dtype=bool)
    is_early = is_moved.copy()
    for index in find_true_indices((clocks >= HOUR) & (clocks + _HALF_DAY < _LATEST_START_SECONDS)):
        afternoon = clocks[index] + _HALF_DAY
        is_same_list = index > 0 and build_name_key(rooms[index - 1]) == build_name_key(rooms[index])
        clock_above = clocks[index - 1] if is_same_list else math.nan
        is_early[index] = clocks[index] < _EARLIEST_START_SECONDS and not EMERGENCY.search(urgencies[index])
        if _EXPLICIT_TIME.search(cells[index]):
            continue
        if not table.layout.is_booking_list:
            is_moved[index] = abs(actual_clocks[index] - afternoon) < _HALF_DAY / 4 and not has_24_hours
        elif is_early[index]:
            is_moved[index] = not has_24_hours or _EARLIEST_START_SECONDS <= clock_above <= afternoon
        else:
            is_moved[index] = is_same_list and is_moved[index - 1] and clock_above <= afternoon
        clocks[index] += _HALF_DAY * is_moved[index]
    heading = table.format_heading("scheduled_start")
    table.warn_about_rows(is_moved, f"{heading} has no AM or PM, and is read as afternoon")
    if table.layout.is_booking_list:
        table.warn_about_rows(is_early & ~is_moved, f"{heading} is at night, which is unusual for an elective case")
    if "scheduled_end" in parts_by_role and not np.any((ends := parts_by_role["scheduled_end"].clocks) >= 13 * HOUR):
        ends[(ends < clocks) & (clocks < ends + _HALF_DAY) & (ends >= HOUR)] += _HALF_DAY


def schedule_following_cases(
    table: MappedTable, case_rows: list[int], starts: TimestampColumn, days: FloatArray, columns: FieldColumns
) -> None:
    """Set each missing start in `starts` to the booked end of the case above it in its room, keeping the row order."""
    if "room" not in columns or not np.isnan(starts.seconds).any():
        return
    missing_column = [None] * table.row_count
    minutes, cancelled, sites = (
        columns.get(name, missing_column) for name in ("scheduled_minutes", "cancelled", "site")
    )
    lists = defaultdict(list)
    for index in case_rows:
        if columns["room"][index]:
            lists[days[index], sites[index], columns["room"][index]].append(index)
    for rows in lists.values():
        deadlines = [math.inf] * (len(rows) + 1)
        for position, index in reversed(list(enumerate(rows))):
            own_start = starts.seconds[index]
            deadlines[position] = deadlines[position + 1] - MINUTE if math.isnan(own_start) else own_start
        previous_start = free_at = offset = math.nan
        for index, deadline in zip(rows, deadlines, strict=False):
            if math.isnan(starts.seconds[index]) and not math.isnan(free_at):
                starts.seconds[index] = min(free_at, deadline) if deadline > previous_start else free_at
                starts.offsets[index] = offset
                table.add_note(
                    f"A case with no time in {table.format_heading('scheduled_start')} follows the row above."
                )
            previous_start, offset = starts.seconds[index], starts.offsets[index]
            free_at = previous_start + (0 if cancelled[index] else (minutes[index] or _DEFAULT_BOOKED_MINUTES) * MINUTE)


def separate_rooms(
    table: MappedTable, columns: FieldColumns, starts: FloatArray, stops: FloatArray, is_case: BoolArray
) -> None:
    """Check that a room has one patient at a time.

    If cases overlap systematically, and an unused column such as `Hospital` separates them, its values become part of
    the room names. Remaining overlaps are kept and reported, as it is unknown which case is wrong.

    Raises:
        OptionError: Several unused columns would separate the cases.
    """
    if "room" not in columns:
        return
    rooms, sites = columns["room"], columns.get("site", [None] * table.row_count)
    indices = np.flatnonzero(is_case & ~np.isnan(starts + stops))
    rows = [index for index in indices[np.argsort(starts[indices], kind="stable")].tolist() if rooms[index]]
    intervals = list(zip(rows, starts[rows].tolist(), stops[rows].tolist(), strict=True))
    pairs = _find_overlaps(intervals, list(zip(sites, rooms, strict=True)))
    is_systematic = len(pairs) >= max(2, _MIN_SYSTEMATIC_OVERLAP_FRACTION * len(rows))

    separating_columns = {}
    for heading, cells in table.list_unused_columns():
        is_site_heading = "site" in tokenize_heading(heading)
        if not (is_site_heading or is_systematic) or not 1 < len(counts := Counter(cells)) <= _MAX_BUILDINGS:
            continue
        remaining_pairs = _find_overlaps(intervals, list(zip(sites, rooms, cells, strict=True)))
        is_grouping = is_site_heading or ("" not in counts and min(counts.values()) >= _MIN_CASES_PER_BUILDING)
        if is_grouping and len(pairs) >= 2 and len(remaining_pairs) <= len(pairs) / 10:
            separating_columns[heading] = cells, remaining_pairs
        elif is_site_heading and "site" not in table.roles:
            table.add_warning(f"{heading!r} has several values and is unused; if it names hospitals, make it the site.")
    headings = [heading for heading in separating_columns if "site" in tokenize_heading(heading)][:1] or list(
        separating_columns
    )
    if len(headings) > 1:
        raise OptionError(
            f"{table.name}: cases overlap in {table.format_heading('room')}, and {' or '.join(map(repr, headings))} "
            "could tell the rooms apart; assign one the role building with ",
            Option("mapping"),
        )
    if headings:
        cells, pairs = separating_columns[headings[0]]
        columns["room"] = qualify_rooms(rooms, cells)
        table.add_warning(f"rooms with the same name and a different {headings[0]!r} are read as different rooms.")
    if pairs and (is_systematic or not table.layout.is_booking_list):
        numbers = table.raw.row_numbers
        descriptions = [
            f"rows {numbers[first]} and {numbers[second]}" for first, second in pairs[:_MAX_LISTED_OVERLAPS]
        ]
        if len(pairs) > _MAX_LISTED_OVERLAPS:
            descriptions.append(f"and {len(pairs) - _MAX_LISTED_OVERLAPS:,} more pairs")
        table.add_warning(
            f"some cases overlap in one room, and were kept; check {table.format_heading('room')} and their times: "
            f"{'; '.join(descriptions)}."
        )


def qualify_rooms(rooms: list[str | None], buildings: list[str]) -> list[str | None]:
    """Prefix each of `rooms` with its row's building."""
    return [
        room and f"{building} {room}".strip()[:MAX_NAME_LENGTH] for room, building in zip(rooms, buildings, strict=True)
    ]


def _find_overlaps(intervals: list[tuple[int, float, float]], rooms: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Return the pairs of rows that overlap in one room. `intervals` has each row's index, start and stop, by start."""
    latest_exits: dict[Hashable, tuple[float, int]] = {}
    pairs = []
    for index, start, stop in intervals:
        free_at, occupant_index = latest_exits.get(rooms[index], (start, index))
        if start < free_at:
            pairs.append((occupant_index, index))
        if stop >= free_at:
            latest_exits[rooms[index]] = (stop, index)
    return pairs
