"""Expansion of a hand-typed list into a table in which every row has all of its own values.

People write a value once for several rows: in the title, on a section row, on the first row, or with ditto marks.
"""

import re
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import groupby, pairwise

import numpy as np

from orcast.common.errors import Option, OptionError
from orcast.common.names import build_name_key
from orcast.common.time import HOUR
from orcast.config.sites import WEEKDAYS
from orcast.connectors.table.datetime_parsing import extract_clock_seconds, find_dates_in_text, split_date_and_time
from orcast.connectors.table.mapped_table import MappedTable
from orcast.connectors.table.options import TIME_ROLES
from orcast.connectors.vocabulary import DITTO_MARKS, ROOM_NAME, TO_FOLLOW

_MAX_TITLED_ROWS = 1_000  # a longer table is not the list of the one day in its title
_MIN_COLUMNS_FOR_SECTIONS = 3
# A larger step back is a case after midnight, or after noon on a 12-hour clock.
_MIN_HALF_DAY_STEP_SECONDS = 6 * HOUR
_GROUP_ROLES = ("date", "site", "building", "room")
_START_ROLES = ("scheduled_start", "room_in", "anaesthesia_start", "procedure_start")
_CLOCK_PATTERN = r"\d{1,2}(?:[:.h]?\d\d)? ?(?:[ap]\.?m?\.?)?"
_CLOCK_RANGE = re.compile(rf"({_CLOCK_PATTERN}) ?(?:[-\u2013]|to) ?({_CLOCK_PATTERN})", re.IGNORECASE)
_DATE_TEXT = re.compile(r".*(\d{4}|\d[-/.]\w+[-/.]\d\d).*")
_NON_CASE = re.compile(
    r"\W*(lunch( break)?|break|pause|(room )?closed|no (cases|list)|cleaning|meeting|open|available)\W*", re.IGNORECASE
)
_DATE_AFTER_DAY = re.compile(r"[-/.]\d| (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]* 20\d\d", re.IGNORECASE)
_PRINT_DATE = re.compile(
    r"\b(print|run|generat|export|updat|revis|creat|issued|as of|stand\b|gedruckt|imprim).*", re.IGNORECASE
)
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)(?:s|r|rs|day|sday|nesday|rsday|urday)?\b", re.IGNORECASE)


def expand_typed_lists(tables: Sequence[MappedTable]) -> None:
    """Give each row of `tables`, which have a row per case, the values that are written once for a group of rows.

    Raises:
        OptionError: Several lists book the same room, and nothing gives their days.
    """
    undated_rooms: set[str] = set()
    for table in tables:
        _apply_sections(table, is_only_table=len(tables) == 1)
        _fill_down(table)
        _normalize_time_cells(table)
        if table.layout.is_booking_list:
            is_break = table.parse_column("procedure", lambda cell: bool(_NON_CASE.fullmatch(cell)), False)
            table.reject_rows(np.array(is_break, dtype=bool), "the row is a break or a free slot")
        if table.layout.is_booking_list and table.options.purpose == "bookings" and not _has_dates(table):
            rooms = set(map(build_name_key, filter(None, table.get_cells("room"))))
            if rooms & undated_rooms:
                raise OptionError(
                    f"{table.name} has no date, and another list with no date books the same rooms; "
                    "write each list's date in its title, or select one with ",
                    Option("sheet"),
                )
            undated_rooms |= rooms


def _has_dates(table: MappedTable) -> bool:
    cells = (cell for role in table.roles if role in TIME_ROLES for cell in table.get_cells(role)[:_MAX_TITLED_ROWS])
    return any(role.endswith("date") for role in table.roles) or any(
        _DATE_TEXT.search(split_date_and_time(cell)[0]) for cell in cells
    )


def _apply_sections(table: MappedTable, *, is_only_table: bool) -> None:
    """Apply the day and the room in the title, and on section rows, to the rows below them."""
    sections = _find_section_rows(table)
    day = room = ""
    if table.row_count <= _MAX_TITLED_ROWS and (table.layout.is_booking_list or set(table.roles) & set(TIME_ROLES)):
        day = _find_day(table, table.raw.title)
        requested_day = table.options.day
        if day[:4].isdigit() and requested_day and is_only_table and not sections and not _has_dates(table):
            if day != requested_day.isoformat():
                table.add_warning(f"its title has the date {day}, but it is read as the list for {requested_day}.")
            day = requested_day.isoformat()
        room = next(filter(None, map(_find_room, reversed(table.raw.title))), "")
    if not (sections or day or room):
        return

    values: dict[str, list[str]] = {"date": [], "room": []}
    for index in range(table.row_count):
        if text := sections.get(index):
            section_day, section_room = _find_day(table, [text]), _find_room(text)
            if not (section_day or section_room) and table.get_cells("room")[index] and len(text.split()) <= 2:
                section_room = text
            day, room = section_day or day, section_room or room
            if section_day or section_room:
                table.section_rows.add(index)
            table.reject_row(index, "the row has only one value, so it is a heading or a remark")
        values["date"].append(day)
        values["room"].append(room)
    for role, cells in values.items():
        own_cells = ["" if index in sections else cell for index, cell in enumerate(table.get_cells(role))]
        has_own_values = any(own_cells) or (role == "date" and role not in table.roles and _has_dates(table))
        if any(cells) and not has_own_values:
            table.set_cells(role, cells)
            table.add_note(f"The {role} of each row was taken from the title or the heading above it.")


def _find_section_rows(table: MappedTable) -> dict[int, str]:
    """Return the text of each row that has one value, and so is not a case, in a table whose cases have several."""
    if len(table.roles) < _MIN_COLUMNS_FOR_SECTIONS:
        return {}
    first_cells, second_cells = table.raw.columns[:2]
    sections = {}
    for index, (first, second) in enumerate(zip(first_cells, second_cells, strict=True)):
        if first and second and first != second:
            continue
        text, *other_texts = {cells[index] for cells in table.raw.columns} - {""}
        # A procedure alone is a case that follows the row above.
        is_procedure = text == table.get_cells("procedure")[index] if "procedure" in table.roles else False
        if not other_texts and (not is_procedure or ROOM_NAME.match(text) or _find_day(table, [text])):
            sections[index] = text
    return sections


def _find_room(text: str) -> str:
    match = ROOM_NAME.search(text[:200])
    # In `Main OR 3 March 2027`, the number belongs to the date.
    return match[0] if match and not _DATE_AFTER_DAY.match(text, match.end()) else ""


def _find_day(table: MappedTable, lines: list[str]) -> str:
    """Return the one date in `lines` as the text of a date cell, or "" if there is none or there are several."""
    text = " | ".join(_PRINT_DATE.sub("", line[:200]) for line in lines)
    reference_day = table.options.day or date.today()  # noqa: DTZ011 - it only supplies a missing year or week
    if dates := find_dates_in_text(text, reference_day):
        return dates.pop() if len(dates) == 1 else ""
    weekdays = {name.lower() for name in _WEEKDAY.findall(text)}
    if len(weekdays) != 1 or table.options.day is None:
        return ""
    weekday = [name[:3] for name in WEEKDAYS].index(weekdays.pop())
    return (reference_day + timedelta(days=weekday - reference_day.weekday())).isoformat()


def _fill_down(table: MappedTable) -> None:
    """Replace ditto marks, and the blanks under a value that is written once for its group, with the value above."""
    start_cells = table.get_cells(next((role for role in _START_ROLES if role in table.roles), ""))
    is_room_blank = [not cell for cell in table.get_cells("room")]
    is_room_filled_down = False
    for role in (*_GROUP_ROLES, "surgeon", "anaesthetist", "service", "procedure"):
        cells = table.get_cells(role)
        if role not in table.roles or not (values := set(cells)) & {"", *DITTO_MARKS}:
            continue
        rows = [index for index in range(table.row_count) if index not in table.rejection_reasons]
        if role in _GROUP_ROLES:
            days = _list_day_keys(table, start_cells) if role != "date" else [""] * table.row_count
            fills_blanks = "" in values and _is_written_once(
                [cells[index] for index in rows], [days[index] for index in rows]
            )
        else:
            fills_blanks = (
                is_room_filled_down
                and role != "procedure"
                and all(is_room_blank[index] == (not cells[index]) for index in rows)
            )
        for above, index in pairwise(rows):
            # A room has one patient at a time, so a row that starts no later than the one above is not in its room.
            is_earlier = (
                role == "room"
                and fills_blanks
                and 0
                <= extract_clock_seconds(start_cells[above]) - extract_clock_seconds(start_cells[index])
                < _MIN_HALF_DAY_STEP_SECONDS
            )
            if cells[index] in DITTO_MARKS or (fills_blanks and not cells[index] and not is_earlier):
                cells[index] = cells[above]
        if fills_blanks:
            table.add_note(
                f"{table.format_heading(role)} is written once for each list, and applies to the rows below."
            )
            is_room_filled_down |= role == "room"


def _list_day_keys(table: MappedTable, start_cells: list[str]) -> list[str]:
    """Return text that is equal for the rows of one day at one hospital."""
    columns = [table.get_cells(role) for role in ("date", "site", "building")]
    start_dates = (
        match[0] if (match := _DATE_TEXT.search(split_date_and_time(cell)[0])) else "" for cell in start_cells
    )
    return list(map("|".join, zip(start_dates, *columns, strict=True)))


def _is_written_once(cells: list[str], days: list[str]) -> bool:
    """Return whether each value in `cells` heads one group of rows on its day, and the rest of its group is blank."""
    blank_count = cells.count("")
    labels = [(day, cell) for day, cell in zip(days, cells, strict=True) if cell]
    group_count = sum(bool(cell) and not below for cell, below in pairwise(cells))
    repeat_count = sum(cell == below != "" for cell, below in pairwise(cells))
    has_returning_label = len(list(groupby(labels))) > len(set(labels))
    # One blank in the last row is more likely to be a case with no room.
    has_groups = blank_count > 1 or bool(cells and cells[-1])
    return (
        has_groups
        and bool(cells[0])
        and not has_returning_label
        and group_count >= max(len(labels) / 3, 2 * repeat_count)
    )


def _normalize_time_cells(table: MappedTable) -> None:
    """Clear `TF` from the scheduled starts, and split ranges such as `08:00-10:15` into a start and an end."""
    for start_role, end_role in (("scheduled_start", "scheduled_end"), ("room_in", "room_out")):
        cells = table.get_cells(start_role)
        short_cells = {cell for cell in cells if len(cell) < len("2027-03-02 08:00") or " -" in cell or "m" in cell}
        ranges = {cell: match.groups() for cell in short_cells if (match := _CLOCK_RANGE.fullmatch(cell))}
        if ranges and end_role not in table.roles:
            table.set_cells(end_role, [ranges.get(cell, ("", ""))[1].strip() for cell in cells])
        replacements = {cell: start.strip() for cell, (start, _) in ranges.items()}
        if start_role == "scheduled_start":
            replacements |= dict.fromkeys(filter(TO_FOLLOW.fullmatch, short_cells), "")
        if replacements:
            table.set_cells(start_role, [replacements.get(cell, cell) for cell in cells])
