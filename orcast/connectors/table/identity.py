"""Identification of the case that each row belongs to."""

import math
import re
from collections.abc import Iterator
from itertools import count

import numpy as np

from orcast.common.errors import Option, OptionError
from orcast.common.limits import MAX_NAME_LENGTH
from orcast.common.time import HOUR
from orcast.connectors.table.bookings import BookedStarts, merge_rows
from orcast.connectors.table.mapped_table import (
    FieldColumns,
    MappedTable,
    find_true_indices,
    generate_case_ids,
    parse_label,
)
from orcast.connectors.table.timeline import Timeline
from orcast.connectors.vocabulary import tokenize_heading

# Two tables may start a case at different milestones, which differ by at most this much.
_MAX_START_DIFFERENCE_SECONDS = 4 * HOUR
_MAX_TOLERATED_ID_CONFLICTS = 5
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")
_POSITION = re.compile(r"(#? ?\d{1,2}(\.0?|\)|st|nd|rd|th)?|[A-Za-z])?")
_OPENING_ROLES = ("room_in", "anaesthesia_start", "intubation", "procedure_start", "scheduled_start")

# The day and the room of each case in the earlier tables that have the same columns, such as a sheet for each day.
SiblingCases = dict[str, tuple[float, str]]


def resolve_case_ids(table: MappedTable, booked_starts: BookedStarts) -> list[str]:
    """Return each row's case id. Ids are generated if the table has none, or its column does not identify cases."""
    if "case_id" in table.roles and not _has_list_positions(table):
        case_ids = table.parse_column("case_id", _parse_case_id, "")
        if table.options.purpose != "bookings":
            table.require_column("case_id")
        elif not all(case_ids):  # an add-on may not have its number yet
            generated_ids = generate_case_ids(table, existing_ids=booked_starts)
            return [case_id or generated_id for case_id, generated_id in zip(case_ids, generated_ids, strict=True)]
        return case_ids
    if "case_id" in table.roles:
        table.add_note(f"{table.format_heading('case_id')} is a position in each list, so it is not used as an id.")
    table.add_note("The table has no case ids, so each row was given a hash of its cells as its id.")
    return generate_case_ids(table, existing_ids=booked_starts)


def _has_list_positions(table: MappedTable) -> bool:
    """Return whether the ids are ordinals that restart in another room or on another day."""
    ids = table.get_cells("case_id")
    rows = find_true_indices(table.compute_usable_mask())
    if not all(_POSITION.fullmatch(ids[index]) for index in rows):
        return False
    dates, rooms = table.get_cells("date"), table.get_cells("room")
    first_id = next(filter(None, (ids[index] for index in rows)), "")
    is_first_ordinal = first_id.strip("#.)st 0").lower() in ("1", "a")
    return is_first_ordinal and len({(dates[index], rooms[index]) for index in rows if ids[index] == first_id}) > 1


def _parse_case_id(cell: str) -> str:
    if "E+" in cell and _ROUNDED_NUMBER.fullmatch(cell):
        raise ValueError("was rounded by a spreadsheet; export it as text")
    return parse_label(cell)


def select_case_rows(
    table: MappedTable,
    case_ids: list[str],
    columns: FieldColumns,
    timeline: Timeline,
    booked_starts: BookedStarts,
    sibling_cases: SiblingCases,
) -> list[int]:
    """Return one row index per case.

    A row that repeats an id is merged if it is the same visit to the room, gets a suffix in `case_ids` if it is another
    booking or operation, and is otherwise rejected.

    Raises:
        OptionError: Most rows are rejected, so the ids do not identify cases.
    """
    is_usable = table.compute_usable_mask()
    actual_starts = timeline.compute_starts()
    starts = actual_starts.tolist()
    days, rooms = timeline.days.tolist(), table.get_cells("room")
    is_cancelled = np.array(columns.get("cancelled", [None] * table.row_count), dtype=bool)
    is_renamed = np.zeros(table.row_count, dtype=bool)
    first_rows: dict[str, int] = {}
    renamed_rows: dict[str, list[int]] = {}
    used_ids = set(case_ids)
    # The row that keeps an id is the one that took place, or else the one that is still booked.
    precedence = np.isnan(actual_starts).astype(int) + is_cancelled
    for index in np.argsort(precedence, kind="stable").tolist():
        case_id = case_ids[index]
        if index in table.rejection_reasons:
            continue
        sibling = sibling_cases.get(case_id)
        is_new_case = sibling is not None and (
            sibling[0] != days[index] or (sibling[1] != rooms[index] and bool(_POSITION.fullmatch(case_id)))
        )
        if not is_new_case:
            if abs(booked_starts.get(case_id, math.nan) - starts[index]) > _MAX_START_DIFFERENCE_SECONDS:
                table.reject_row(index, "another table has this case id at another time")
                continue
            if first_rows.setdefault(case_id, index) == index:
                continue
        earlier_rows = [*renamed_rows.get(case_id, ())[-1:], *([] if is_new_case else [first_rows[case_id]])]
        target = next((row for row in earlier_rows if _is_same_visit(timeline, columns, row, index)), None)
        if target is not None:
            _merge_case_rows(columns, timeline, target, index)
            table.merged_count += 1
        elif is_new_case or is_cancelled[index] or _is_other_operation(table, first_rows[case_id], index):
            suffixed_ids = _iter_suffixed_ids(case_id, len(renamed_rows.setdefault(case_id, [])) + 2)
            case_ids[index] = next(
                new_id for new_id in suffixed_ids if new_id not in used_ids and new_id not in booked_starts
            )
            first_rows[case_ids[index]] = index
            renamed_rows[case_id].append(index)
            is_renamed[index] = True
        else:
            table.reject_row(
                index, f"row {table.raw.row_numbers[first_rows[case_id]]} has the same case id, and other times"
            )

    conflict_count = (is_usable & ~table.compute_usable_mask()).sum()
    if conflict_count > max(_MAX_TOLERATED_ID_CONFLICTS, is_usable.sum() / 2):
        raise OptionError(
            f"{table.name}: most rows repeat a case id in {table.format_heading('case_id')} with other times. If each "
            "row is an event, a reading or a dose, or if another column is the case id, assign the column roles with ",
            Option("mapping"),
        )
    table.warn_about_rows(
        is_renamed & ~is_cancelled, f"{table.format_heading('case_id')} repeats that of another case, and gets a suffix"
    )
    sibling_cases.update((case_id, (days[index], rooms[index])) for case_id, index in first_rows.items())
    return sorted(first_rows.values())


def _iter_suffixed_ids(case_id: str, first_number: int) -> Iterator[str]:
    return (f"{case_id[: MAX_NAME_LENGTH - 12]} ({number})" for number in count(first_number))


def _is_same_visit(timeline: Timeline, columns: FieldColumns, first: int, second: int) -> bool:
    """Return whether row `second` is another procedure of the case in row `first`, or a copy of that row."""
    rooms = columns.get("room")
    if timeline.days[first] != timeline.days[second] or (rooms and rooms[second] not in (None, rooms[first])):
        return False
    for role in _OPENING_ROLES:
        times = timeline.times.get(role)
        if times is not None and not math.isnan(difference := times.seconds[second] - times.seconds[first]):
            if role != "procedure_start":
                return bool(difference == 0)
            gap = times.seconds[second] - timeline.get_times("procedure_finish").seconds[first]
            return bool(difference == 0 or abs(gap) <= HOUR)
    return True


def _is_other_operation(table: MappedTable, first: int, second: int) -> bool:
    """Return whether two rows with one id are two operations, as when a patient returns within one encounter."""
    procedures = table.get_cells("procedure")
    return "encounter" in tokenize_heading(table.format_heading("case_id")) or procedures[first] != procedures[second]


def _merge_case_rows(columns: FieldColumns, timeline: Timeline, target: int, source: int) -> None:
    """Merge row `source` into row `target`, whose times then span both. The case is cancelled only if both rows are."""
    is_cancelled = "cancelled" in columns and columns["cancelled"][target]
    merge_rows(columns, target, source)
    if "cancelled" in columns:
        columns["cancelled"][target] = is_cancelled or None
    for role, times in timeline.times.items():
        select_time = np.fmin if role.removesuffix("_documented") in (*_OPENING_ROLES, "documented_at") else np.fmax
        if select_time(times.seconds[target], times.seconds[source]) == times.seconds[source]:
            times.seconds[target], times.offsets[target] = times.seconds[source], times.offsets[source]
