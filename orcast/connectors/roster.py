"""Reads a staff roster from a spreadsheet. Errors name the row and column, and never quote a person's name."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from orcast.common.errors import Option, OptionError, OrcastError, format_validation_error
from orcast.common.limits import MAX_ROSTER_BYTES, MAX_ROSTER_DAYS_AHEAD, MAX_SHIFTS_PER_DAY
from orcast.common.time import to_utc_datetime
from orcast.config.import_config import DateOrder
from orcast.config.sites import WEEKDAYS, Site
from orcast.connectors.table.datetime_parsing import (
    find_ambiguous_date_separator,
    parse_clock_time,
    parse_epoch_day,
    split_date_and_time,
)
from orcast.connectors.table.raw_table import RawTable
from orcast.connectors.table.reader import read_tables
from orcast.schemas.staff import Roster, Shift

_HEADINGS = {
    "staff_id": ("staff id", "id", "employee id", "employee number", "staff number", "provider id"),
    "name": ("name", "staff", "staff name", "provider", "person", "employee", "employee name"),
    "start": ("start", "shift start", "start time", "from"),
    "end": ("end", "shift end", "end time", "to", "until", "finish"),
    "date": ("date", "day", "shift date"),
    "site": ("site", "hospital"),
    "role": ("role", "grade"),
    "room": ("room", "theatre", "or"),
    "services": ("services", "service", "specialties", "specialty"),
    "call_order": ("call order",),
    "on_call": ("on call",),
    "notice_minutes": ("notice minutes", "notice"),
}
_COLUMN_BY_HEADING = {heading: column for column, headings in _HEADINGS.items() for heading in headings}
_ABSENCE_WORDS = frozenset({"off", "leave", "annual leave", "holiday", "vacation", "sick"})
_BOOLEANS = dict.fromkeys(("yes", "y", "true", "1", "x"), True) | dict.fromkeys(("no", "n", "false", "0", ""), False)
_WEEKDAY_INDICES = {text: index for index, name in enumerate(WEEKDAYS) for text in (name, name[:3])}
_DEFAULT_NOTICE_MINUTES = 30
_EPOCH = date(1970, 1, 1)
# Each repeating row is validated on the seven dates from this one.
_SAMPLE_MONDAY = date(2001, 1, 1)


class _LocalTime(NamedTuple):
    """A parsed cell. `offset_seconds` is NaN if the cell has no UTC offset."""

    day: date | None
    seconds: float
    offset_seconds: float

    def to_datetime(self, day: date, site: Site) -> datetime:
        zone = site.timezone if math.isnan(self.offset_seconds) else timezone(timedelta(seconds=self.offset_seconds))
        local_time = datetime(day.year, day.month, day.day, tzinfo=zone) + timedelta(seconds=self.seconds)
        return to_utc_datetime(local_time.timestamp())


@dataclass(frozen=True, slots=True)
class _ShiftRow:
    """One row. With no `day` it repeats on `weekday`, or daily if that is None too."""

    location: str
    site_name: str
    day: date | None
    weekday: int | None
    start: _LocalTime
    end: _LocalTime
    fields: dict[str, Any]

    def build_shift(self, day: date, site: Site) -> Shift:
        day = self.start.day or day
        start = self.start.to_datetime(day, site)
        end = self.end.to_datetime(self.end.day or day, site)
        if end <= start and self.end.day is None:
            end = self.end.to_datetime(day + timedelta(days=1), site)
        try:
            return Shift(start=start, end=end, **self.fields)
        except ValidationError as error:
            raise OrcastError(f"{self.location}: {format_validation_error(error)}") from None


class RosterTable:
    """A validated roster file, from which the `Roster` of any site and date can be built."""

    def __init__(self, rows: Iterable[_ShiftRow], sites: Mapping[str, Site]) -> None:
        self._sites = sites
        self._rows: dict[tuple[str, date | None], list[_ShiftRow]] = defaultdict(list)
        for row in rows:
            self._rows[row.site_name, row.day].append(row)
        for site_name, day in list(self._rows):
            for sample_day in [day] if day else (_SAMPLE_MONDAY + timedelta(days=offset) for offset in range(7)):
                self.build_shifts(site_name, sample_day)

    @property
    def site_names(self) -> list[str]:
        return sorted({site_name for site_name, _ in self._rows})

    def build_shifts(self, site_name: str, day: date) -> list[Shift]:
        """Return the shifts that start on `day`. A person's dated rows replace their repeating rows."""
        dated_rows = self._rows.get((site_name, day), [])
        dated_ids = {row.fields["staff_id"] for row in dated_rows}
        rows = dated_rows + [
            row
            for row in self._rows.get((site_name, None), [])
            if row.weekday in (None, day.weekday()) and row.fields["staff_id"] not in dated_ids
        ]
        if len(rows) > MAX_SHIFTS_PER_DAY:
            raise OrcastError(f"{rows[-1].location}: the day has more than {MAX_SHIFTS_PER_DAY:,} shifts")
        located_shifts = sorted(
            ((row.build_shift(day, self._sites[site_name]), row.location) for row in rows),
            key=lambda pair: (pair[0].staff_id, pair[0].start),
        )
        shifts = [shift for shift, _ in located_shifts[:1]]
        for (previous, previous_location), (shift, location) in pairwise(located_shifts):
            if shift == previous:
                continue
            is_same_duty = (shift.notice_minutes is None) == (previous.notice_minutes is None)
            if shift.staff_id == previous.staff_id and shift.start < previous.end and is_same_duty:
                raise OrcastError(f"{location}: the shift overlaps the same person's shift in {previous_location}")
            shifts.append(shift)
        return shifts

    def build_roster(self, site_name: str, day: date, as_of: float) -> Roster | None:
        """Return the message for `day` that takes effect at the timestamp `as_of`, or None if it has no shift."""
        shifts = self.build_shifts(site_name, day)
        if not shifts:
            return None
        return Roster(site=site_name, as_of=to_utc_datetime(as_of), day=day.isoformat(), shifts=shifts)

    def build_upcoming_rosters(self, site_name: str, timestamp: float) -> list[Roster]:
        """Return the rosters from the day before `timestamp` to `MAX_ROSTER_DAYS_AHEAD` after it, as of then."""
        today = self._sites[site_name].get_working_day(timestamp)
        days = (today + timedelta(days=offset) for offset in range(-1, MAX_ROSTER_DAYS_AHEAD + 1))
        return [roster for day in days if (roster := self.build_roster(site_name, day, timestamp))]


def read_roster(
    path: Path, sites: Mapping[str, Site], *, dates: DateOrder | None = None, default_site: str | None = None
) -> RosterTable:
    """Read a roster from a CSV, Excel or Parquet file.

    Args:
        path: The file. Sheets with none of the roster's headings are ignored.
        sites: The site settings, which give the time zones and roles.
        dates: The field order of dates such as 01/03/27. It is needed only if the file's dates fit two orders.
        default_site: The site of rows that have none. Defaults to the only one in `sites`.

    Raises:
        OrcastError: The file is unreadable or too large, a required column is missing, or a row is invalid.
    """
    if not sites:
        raise OptionError("a roster needs the sites' time zones: give ", Option("config"))
    if path.stat().st_size > MAX_ROSTER_BYTES:
        raise OrcastError(f"{path} is larger than {MAX_ROSTER_BYTES:,} bytes, the limit for a roster")
    tables = read_tables(path, _find_column)
    roster_tables = [table for table in tables if any(map(_find_column, table.headings))] or tables
    default_site = default_site or (next(iter(sites)) if len(sites) == 1 else None)
    rows = [row for table in roster_tables for row in _parse_table(table, sites, dates, default_site)]
    if not rows:
        raise OrcastError(f"{path} has no shifts")
    return RosterTable(rows, sites)


def _find_column(heading: str) -> str | None:
    return _COLUMN_BY_HEADING.get(" ".join(re.findall(r"[a-z]+", heading.lower())))


def _parse_table(
    table: RawTable, sites: Mapping[str, Site], dates: DateOrder | None, default_site: str | None
) -> list[_ShiftRow]:
    column_names = list(map(_find_column, table.headings))
    _validate_columns(table, column_names)
    cells_by_row = {
        f"{table.name}, row {row_number}": defaultdict(str, zip(column_names, cells, strict=True))
        for row_number, cells in table.iter_rows()
    }
    date_order = dates or _infer_date_order(table.name, cells_by_row.values())
    rows = []
    for location, cells in cells_by_row.items():
        if {cells["start"].lower(), cells["end"].lower()} <= {"", *_ABSENCE_WORDS}:
            continue
        try:
            rows.append(_parse_row(location, cells, sites, date_order, default_site))
        except ValueError as error:
            raise OrcastError(f"{location}: {error}") from None
    return rows


def _validate_columns(table: RawTable, column_names: list[str | None]) -> None:
    if not {"start", "end"} <= set(column_names) or not {"staff_id", "name"} & set(column_names):
        raise OrcastError(f"{table.name} is not a roster: it needs the columns staff_id or name, start, and end")
    for name in _HEADINGS:
        if column_names.count(name) > 1:
            raise OrcastError(f"{table.name} has {column_names.count(name)} columns for {name}; expected one")
    if table.misaligned_rows:
        raise OrcastError(f"{table.name}, row {table.misaligned_rows[0]}: the row has more cells than headings")


def _infer_date_order(table_name: str, rows: Iterable[Mapping[str | None, str]]) -> DateOrder:
    """Return the only field order in which every date in `rows` exists."""
    texts = {split_date_and_time(cells[column])[0] for cells in rows for column in ("date", "start", "end")}
    ambiguous_texts = sorted(filter(find_ambiguous_date_separator, texts))
    days_by_order: dict[DateOrder, tuple[float, ...]] = {}
    orders: tuple[DateOrder, ...] = ("day-first", "month-first")
    for order in orders:
        try:
            days_by_order[order] = tuple(parse_epoch_day(text, order) for text in ambiguous_texts)
        except ValueError:
            continue
    if len(set(days_by_order.values())) > 1:
        raise OptionError(
            f"{table_name}: dates such as {ambiguous_texts[0]} are ambiguous; write them as YYYY-MM-DD, or give ",
            Option("dates", orders),
        )
    return next(iter(days_by_order), "day-first")


def _parse_row(
    location: str,
    cells: Mapping[str | None, str],
    sites: Mapping[str, Site],
    date_order: DateOrder,
    default_site: str | None,
) -> _ShiftRow:
    site_name = cells["site"] or default_site
    if site_name is None or site_name not in sites:
        raise ValueError(f"site must be one of {', '.join(sites)}")
    if not (cells["staff_id"] or cells["name"]):
        raise ValueError("the row has no staff_id or name")
    if sites[site_name].staffing.find_role(cells["role"] or None) is None:
        raise ValueError(f"the role is not built in; define it under [sites.{site_name}.staffing.roles]")
    start, end = (_parse_time(column, cells[column], date_order) for column in ("start", "end"))
    weekday = _WEEKDAY_INDICES.get(cells["date"].lower())
    # A start with a UTC offset can be on another date at the site.
    day = start.day and start.to_datetime(start.day, sites[site_name]).astimezone(sites[site_name].timezone).date()
    if day is None and weekday is None and cells["date"]:
        day = _parse_day("date", split_date_and_time(cells["date"])[0], date_order)
        if day is None:
            raise ValueError("date is not a date or a weekday")
    if day is None and end.day is not None:
        raise ValueError("end has a date, and start has none")
    is_on_call = _BOOLEANS.get(cells["on_call"].lower())
    if is_on_call is None:
        raise ValueError("on_call must be yes or no")
    notice_minutes = cells["notice_minutes"] or _DEFAULT_NOTICE_MINUTES
    has_notice = is_on_call or (bool(cells["notice_minutes"]) and not cells["on_call"] and notice_minutes != "0")
    fields = {
        "staff_id": cells["staff_id"] or cells["name"],
        "name": (cells["staff_id"] and cells["name"]) or None,
        "role": cells["role"] or None,
        "room": cells["room"] or None,
        "services": [name.strip() for name in re.split(r"[;,|]", cells["services"]) if name.strip()],
        "call_order": cells["call_order"] or None,
        "notice_minutes": notice_minutes if has_notice else None,
    }
    return _ShiftRow(location, site_name, day, weekday, start, end, fields)


def _parse_day(column: str, text: str, date_order: DateOrder) -> date | None:
    try:
        epoch_day = parse_epoch_day(text, date_order)
    except ValueError as error:
        raise ValueError(f"{column} {error}") from None
    return None if math.isnan(epoch_day) else _EPOCH + timedelta(days=epoch_day)


def _parse_time(column: str, cell: str, date_order: DateOrder) -> _LocalTime:
    date_text, clock_text = ("", cell) if re.fullmatch(r"\d{1,4}", cell) else split_date_and_time(cell)
    try:
        seconds, offset_seconds = parse_clock_time(clock_text)
    except ValueError as error:
        raise ValueError(f"{column} {error}") from None
    if math.isnan(seconds):
        raise ValueError(f"{column} has no time of day")
    return _LocalTime(_parse_day(column, date_text, date_order), seconds, offset_seconds)
