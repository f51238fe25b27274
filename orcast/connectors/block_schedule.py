"""Reads a block schedule from a sheet with one row for each block."""

import math
import re
from collections.abc import Mapping
from datetime import time
from pathlib import Path

from orcast.common.errors import OrcastError
from orcast.common.numbers import parse_number
from orcast.config.sites import WEEKDAYS
from orcast.connectors.pseudonyms import pseudonymize_staff
from orcast.connectors.table.datetime_parsing import parse_clock_time, split_date_and_time
from orcast.connectors.table.raw_table import RawTable
from orcast.connectors.table.reader import read_tables
from orcast.schemas.blocks import WEEKS_OF_MONTH, Block

MAX_BLOCKS = 10_000

_HEADINGS_BY_COLUMN = {
    "site": ("site", "hospital", "campus", "facility"),
    "room": ("room", "or", "theatre", "theater", "or room", "or suite", "operating room"),
    "weekday": ("weekday", "day", "day of week", "day of the week"),
    "weeks": ("weeks", "week", "weeks of month", "weeks of the month", "week of month", "week of the month"),
    "start": ("start", "from", "start time", "block start"),
    "end": ("end", "to", "until", "end time", "block end"),
    "hours": ("hours", "time", "times", "session"),
    "service": ("service", "specialty", "speciality", "department"),
    "surgeon": ("surgeon", "consultant"),
}
_COLUMN_BY_HEADING = {heading: column for column, headings in _HEADINGS_BY_COLUMN.items() for heading in headings}
_NOON = time(12)
_SESSIONS = {
    "am": (None, _NOON),
    "morning": (None, _NOON),
    "pm": (_NOON, None),
    "afternoon": (_NOON, None),
    "all day": (None, None),
    "full day": (None, None),
}
_NAMED_WEEKS = {
    "all": WEEKS_OF_MONTH,
    "every": WEEKS_OF_MONTH,
    "weekly": WEEKS_OF_MONTH,
    "odd": (1, 3, 5),
    "even": (2, 4),
}
_RANGE_SEPARATOR = r"\s*(?:-|\u2013|\bto\b)\s*"


def read_block_schedule(path: Path) -> dict[str | None, list[Block]]:
    """Read the blocks in the CSV, Excel or Parquet file at `path`.

    Returns:
        The blocks by the value of their `site` column, which is None if the sheet has no such column.

    Raises:
        OrcastError: A column is missing or a cell is invalid. The message names the row and the column.
    """
    tables = read_tables(path, lambda heading: _find_column(heading) is not None)
    table = max(tables, key=lambda candidate: sum(_find_column(heading) is not None for heading in candidate.headings))
    columns = [_find_column(heading) for heading in table.headings]
    _validate_table(table, columns)
    blocks_by_site: dict[str | None, list[Block]] = {}
    for row_number, cells in table.iter_rows():
        row = {column: cell for column, cell in zip(columns, cells, strict=True) if column and cell}
        try:
            blocks_by_site.setdefault(row.get("site"), []).append(_parse_block(row))
        except ValueError as error:
            raise OrcastError(f"{table.name}, row {row_number}: {error}") from None
    return blocks_by_site


def _find_column(heading: str) -> str | None:
    return _COLUMN_BY_HEADING.get(" ".join(re.findall(r"[a-z]+", heading.casefold())))


def _validate_table(table: RawTable, columns: list[str | None]) -> None:
    for column in _HEADINGS_BY_COLUMN:
        if columns.count(column) > 1:
            raise OrcastError(f"{table.name} has {columns.count(column)} columns for {column!r}; expected one")
    if not ({"room", "weekday"} <= set(columns) and {"service", "surgeon"} & set(columns)):
        raise OrcastError(f"{table.name} needs the columns 'room', 'weekday', and 'service' or 'surgeon'")
    if table.misaligned_rows:
        raise OrcastError(f"{table.name}, row {table.misaligned_rows[0]}: there are more cells than headings")
    if len(table.row_numbers) > MAX_BLOCKS:
        raise OrcastError(f"{table.name} has {len(table.row_numbers):,} blocks; the limit is {MAX_BLOCKS:,}")


def _parse_block(row: Mapping[str, str]) -> Block:
    if "room" not in row or not {"service", "surgeon"} & row.keys():
        raise ValueError("a block needs a room, and a service or a surgeon")
    start, end, hours = _parse_hours(row.get("hours", "all day"))
    start = _parse_time("start", row["start"]) if "start" in row else start
    end = _parse_time("end", row["end"]) if "end" in row else end
    if start and end and end <= start:
        raise ValueError(f"the end, {end:%H:%M}, is not after the start, {start:%H:%M}; use the 24-hour clock")
    return Block(
        room=row["room"],
        weekday=_parse_weekday(row.get("weekday", "")),
        service=row.get("service", ""),
        surgeon=row.get("surgeon", ""),
        surgeon_pseudonym=pseudonymize_staff(row["surgeon"]) if "surgeon" in row else "",
        weeks=_parse_weeks(row.get("weeks", "all")),
        start=start,
        end=end,
        hours=hours,
    )


def _parse_weekday(text: str) -> int:
    prefix = text.casefold().rstrip(".").removesuffix("s")
    indices = [index for index, name in enumerate(WEEKDAYS) if name.startswith(prefix)]
    if len(indices) != 1:
        raise ValueError(f"weekday is {text!r}; expected one day's name, such as Monday or Mon")
    return indices[0]


def _parse_weeks(text: str) -> tuple[int, ...]:
    """Parse text such as "1,3", "1st & 3rd", "1-4", "odd" or "all"."""
    normalized = re.sub(r"(?<=\d)(st|nd|rd|th)|\bweeks?\b", "", text.casefold()).strip()
    if normalized in _NAMED_WEEKS:
        return _NAMED_WEEKS[normalized]
    weeks: set[int] = set()
    for part in filter(None, re.split(r"[\s,;.&+/]+|\band\b", re.sub(_RANGE_SEPARATOR, "-", normalized))):
        if not (match := re.fullmatch(r"([1-5])(?:-([1-5]))?", part)):
            weeks.clear()
            break
        weeks.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not weeks:
        raise ValueError(f"weeks is {text!r}; expected weeks of the month from 1 to 5, such as 1,3, or all")
    return tuple(sorted(weeks))


def _parse_hours(text: str) -> tuple[time | None, time | None, float | None]:
    """Parse a session name, a range of times or a number of hours into a start, an end and a length."""
    if text.casefold() in _SESSIONS:
        return (*_SESSIONS[text.casefold()], None)
    if len(bounds := re.split(_RANGE_SEPARATOR, text)) == 2:
        return _parse_time("hours", bounds[0]), _parse_time("hours", bounds[1]), None
    try:
        hours = parse_number(text)
    except ValueError:
        hours = None
    if hours is None or not 0 < hours <= 24:
        raise ValueError(f"hours is {text!r}; expected a range such as 07:30-15:00, AM, PM, or a number of hours")
    return None, None, hours


def _parse_time(column: str, text: str) -> time:
    if re.fullmatch(r"\d{1,4}", text):
        clock_text = f"{text}:00" if len(text) <= 2 else f"{text[:-2]}:{text[-2:]}"
    else:
        clock_text = split_date_and_time(text)[1]
    try:
        seconds, _ = parse_clock_time(clock_text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 86_400:
        raise ValueError(f"{column} is {text!r}; expected a time of day such as 07:30")
    return time(*divmod(int(seconds) // 60, 60))
