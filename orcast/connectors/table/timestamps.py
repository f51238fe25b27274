"""Conversion of date and time columns to timestamps.

`parse_datetime_columns` infers the date order and parses cells into wall-clock parts. `localize_times` applies the time
zone, including daylight saving transitions.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import BoolArray, FloatArray, IndexArray
from orcast.common.errors import Option, OptionError
from orcast.common.time import DAY, MINUTE
from orcast.config.import_config import DateOrder
from orcast.connectors.table.datetime_parsing import (
    ClockFormat,
    find_ambiguous_date_separator,
    infer_clock_format,
    parse_clock_time,
    parse_epoch_day,
    split_date_and_time,
)
from orcast.connectors.table.mapped_table import MappedTable, OptionalCellError, find_true_indices

# A few outliers do not override the majority order. Their rows are reported as unusable.
_MIN_DATES_PER_OUTLIER = 20
_MAX_NEARBY_DAYS = 14
_DAY_OR_MONTH_OPTION = Option("dates", ("day-first", "month-first"))

# Zone transitions occur on quarter-hour boundaries, so one lookup serves each quarter hour.
_QUARTER_HOUR_SECONDS = 15 * MINUTE
# Each ambiguous time doubles the number of combinations for its row.
_MAX_AMBIGUOUS_TIMES = 13

_BARE_NUMBER = re.compile(r"\d{1,4}(\.0)?|\d{1,2}[.,]\d+")
_SERIAL_DAY_DIGITS = 5

# The day, time of day and offset of one cell, as in `DateTimeParts`.
_CellParts = tuple[float, float, float]
_MISSING_PARTS = (math.nan, math.nan, math.nan)


class DateTimeParts(NamedTuple):
    """Columns of days since 1970, seconds since midnight and UTC offsets in seconds. A missing part is NaN."""

    days: FloatArray
    clocks: FloatArray
    offsets: FloatArray

    def fill_missing(self, other: "DateTimeParts") -> "DateTimeParts":
        return DateTimeParts(*map(coalesce_columns, self, other))


def parse_datetime_columns(table: MappedTable, time_roles: list[str]) -> dict[str, DateTimeParts]:
    """Parse the `date` column and those of `time_roles` that exist. Each time is combined with its `_date` column."""
    requested_roles = ["date", *(time_role + suffix for time_role in time_roles for suffix in ("", "_date"))]
    roles = [role for role in requested_roles if role in table.roles]
    separators = _find_ambiguous_dates(table, roles)
    order = table.options.dates or table.options.mapping.dates or _infer_date_order(table, roles, separators)
    if separators or table.raw.separator is None:
        _repair_swapped_dates(table, roles, _parse_valid_days(separators, order))
    parser = _DateTimeColumnParser(table, order)
    columns = {role: parser.parse_column(role) for role in roles}

    parts_by_role = {"date": columns["date"]} if "date" in columns else {}
    for time_role in time_roles:
        time_parts = columns.get(time_role)
        date_parts = columns.get(f"{time_role}_date")
        if time_parts and date_parts:
            parts_by_role[time_role] = time_parts.fill_missing(date_parts)
        elif available_parts := time_parts or date_parts:
            parts_by_role[time_role] = available_parts
    return parts_by_role


class _DateTimeColumnParser:
    """Parses columns, caching each distinct date and time of day, which are far fewer than the cells."""

    def __init__(self, table: MappedTable, order: DateOrder) -> None:
        self._table = table
        self._parse_day = cache(lambda text: parse_epoch_day(text, order))
        self._parse_clock = cache(self._parse_clock_in_zone)
        seasonal_dates = [datetime(2020, month, 1, tzinfo=table.options.zone) for month in (1, 7)]
        self._abbreviations = {f"{seasonal_date:%Z}": f"{seasonal_date:%z}" for seasonal_date in seasonal_dates}

    def parse_column(self, role: str) -> DateTimeParts:
        table = self._table
        initial_error_count = table.cell_error_count
        clock_format = (
            ClockFormat()
            if role.endswith("date")
            else infer_clock_format(table.get_cells(role), self._parse_day_and_clock)
        )
        parsed_cells = table.parse_column(role, partial(self._parse_cell, clock_format), _MISSING_PARTS)
        if table.cell_error_count > initial_error_count:
            _validate_bare_numbers(table, role, parsed_cells)

        numbers = np.fromiter(
            chain.from_iterable(parsed_cells), dtype=float, count=len(_MISSING_PARTS) * len(parsed_cells)
        )
        days, clocks, offsets = numbers.reshape(-1, len(_MISSING_PARTS)).T
        has_date = ~np.isnan(days)
        if has_date.sum() > 1 and not np.any(clocks > 0):
            clocks[has_date] = np.nan  # every time is midnight, so the column has only dates
        elif np.any(clocks[has_date] > 0) and np.isnan(clocks[has_date]).any():
            # Among Excel's serial dates with times, a whole number is midnight.
            clocks[[cell.isdigit() and len(cell) == _SERIAL_DAY_DIGITS for cell in table.get_cells(role)]] = 0
        return DateTimeParts(days, clocks, offsets)

    def _parse_cell(self, clock_format: ClockFormat, cell: str) -> _CellParts:
        date_text, clock_text = split_date_and_time(cell if ":" in cell else clock_format.normalize_cell(cell))
        day = self._parse_day(date_text)
        clock, offset = self._parse_clock(clock_text)
        if date_text and math.isnan(day) and not clock > 0:
            # In a time-only column, 1900-01-01 is Excel's 24:00. In a date column it is a null placeholder.
            if not clock_format.is_time_only:
                raise OptionalCellError("is a placeholder for a missing time")
            clock = 0
        return day, clock, offset

    def _parse_day_and_clock(self, cell: str) -> tuple[float, float]:
        date_text, clock_text = split_date_and_time(cell)
        try:
            return self._parse_day(date_text), self._parse_clock(clock_text)[0]
        except ValueError:
            return math.nan, math.nan

    def _parse_clock_in_zone(self, text: str) -> tuple[float, float]:
        """Parse a time of day, accepting an abbreviation such as CST only if it belongs to the import's time zone."""
        time, _, last_word = text.rpartition(" ")
        if last_word in self._abbreviations:
            return parse_clock_time(time + self._abbreviations[last_word])
        return parse_clock_time(text)


def _validate_bare_numbers(table: MappedTable, role: str, parsed_cells: list[_CellParts]) -> None:
    """Raise an error if many of a column's bare numbers are invalid as times of day.

    The column then holds decimal hours or minutes, and values such as 7.25 and 425 would be misread as times.
    """
    bare_number_cells = [
        parts for cell, parts in zip(table.get_cells(role), parsed_cells, strict=True) if _BARE_NUMBER.fullmatch(cell)
    ]
    unparsed_count = sum(parts is _MISSING_PARTS for parts in bare_number_cells)
    if max(1, len(bare_number_cells) / 10) < unparsed_count < len(bare_number_cells):
        raise OptionError(
            f"{table.name}: {table.format_heading(role)} has numbers that are not times of day; "
            "export it as hh:mm, or assign it another role with ",
            Option("mapping"),
        )


def _infer_date_order(table: MappedTable, roles: list[str], separators: dict[str, str]) -> DateOrder:
    """Infer the order of the dates in `separators`, from the columns with `roles`. Raise `OptionError` if ambiguous."""
    day_first = _parse_valid_days(separators, "day-first")
    month_first = _parse_valid_days(separators, "month-first")
    year_first = _parse_valid_days(separators, "year-first")

    def format_example(date: str) -> str:
        indices = (index for role in roles for index, cell in enumerate(table.get_cells(role)) if cell.startswith(date))
        return f"row {table.raw.row_numbers[next(indices)]} has {date.strip()}"

    only_day_first = sorted(day_first.keys() - month_first.keys())
    only_month_first = sorted(month_first.keys() - day_first.keys())
    minority, majority = sorted((len(only_day_first), len(only_month_first)))
    if minority * _MIN_DATES_PER_OUTLIER > majority:
        conflict = f"{format_example(only_day_first[0])} but {format_example(only_month_first[0])}"
        raise OptionError(f"{table.name}: {conflict}; specify ", _DAY_OR_MONTH_OPTION)
    if not majority:
        # Dates with dots are day-first by convention.
        ambiguous_dates = [
            date for date in day_first if day_first[date] != month_first[date] and separators[date] != "."
        ]
        if ambiguous_dates and (plausible_order := _find_plausible_order(table, day_first, month_first)):
            return plausible_order
        if ambiguous_dates:
            ambiguity = f"{format_example(ambiguous_dates[0])}, and day or month could be first"
            return _require_training_date_order(table, ambiguity, _DAY_OR_MONTH_OPTION)

    order: DateOrder = "month-first" if len(only_month_first) > len(only_day_first) else "day-first"
    selected_days = month_first if order == "month-first" else day_first
    if _is_year_first_plausible(selected_days, year_first, set(separators.values())):
        ambiguity = f"{format_example(next(iter(year_first)))}, and the year could be first or last"
        return _require_training_date_order(table, ambiguity, Option("dates", ("year-first", order)))
    if majority:
        table.date_order = order
    return order


def _find_plausible_order(
    table: MappedTable, day_first: dict[str, float], month_first: dict[str, float]
) -> DateOrder | None:
    """Return the only order that gives the requested day, or that puts three or more days in one fortnight."""
    readings: dict[DateOrder, dict[str, float]] = {"day-first": day_first, "month-first": month_first}
    if requested_day := table.options.day:
        epoch_day = parse_epoch_day(requested_day.isoformat(), "year-first")
        orders = [order for order, days in readings.items() if epoch_day in days.values()]
        reason = "only that gives the requested day"
    else:
        orders = [
            order
            for order, days in readings.items()
            if len(set(days.values())) > 2 and _compute_day_range(days) < _MAX_NEARBY_DAYS
        ]
        reason = "only then are they near each other"
    if len(orders) != 1 or table.options.training_config.dates not in (None, *orders):
        return None
    table.add_note(f"Its dates were read {orders[0]}, as {reason}.")
    return orders[0]


def _repair_swapped_dates(table: MappedTable, roles: list[str], text_days: dict[str, float]) -> None:
    """Undo Excel's conversion of dates in the wrong locale, which swaps day and month wherever the day is up to 12.

    The other dates stay text, and are given in `text_days`. The swap is undone if that brings the days closer.
    """
    dates = {cell[: len("yyyy-mm-dd")] for role in roles for cell in table.get_cells(role) if cell[4:5] == "-"}
    days = _parse_valid_days(dict.fromkeys((date for date in dates if date > "1971"), "-"), "year-first")
    swaps = {date: f"{date[:5]}{date[8:]}-{date[5:7]}" for date in days}
    swapped_days = _parse_valid_days(dict.fromkeys(swaps.values(), "-"), "year-first")
    if len(swapped_days) < len(days) or _compute_day_range(text_days | swapped_days) >= _compute_day_range(
        text_days | days
    ):
        return
    heading = table.format_heading(
        next(role for role in roles if any(cell[:10] in swaps for cell in table.get_cells(role)))
    )
    if text_days:
        for role in roles:
            table.set_cells(role, [swaps.get(cell[:10], cell[:10]) + cell[10:] for cell in table.get_cells(role)])
        table.add_warning(
            f"a spreadsheet had swapped day and month in the date cells of {heading}, and that was undone."
        )
    elif _compute_day_range(swapped_days) < _MAX_NEARBY_DAYS:
        table.add_warning(f"the dates in {heading} are whole months apart; check whether day and month are swapped.")


def _require_training_date_order(table: MappedTable, ambiguity: str, option: Option) -> DateOrder:
    """Return the date order of the model's training data, or raise an `OptionError` that asks for `option`.

    One day's schedule rarely determines the order, but a training export usually does.
    """
    order = table.options.training_config.dates
    if order is None:
        raise OptionError(f"{table.name}: {ambiguity}; specify ", option)
    table.add_note(f"Its dates were read {order}, as in the model's training data.")
    return order


def _find_ambiguous_dates(table: MappedTable, roles: list[str]) -> dict[str, str]:
    """Return the separator of each distinct date whose value depends on the date order."""
    # The date ends before the first colon, and there are far fewer distinct prefixes than cells.
    prefixes = {cell[: cell.find(":") + 1] or cell for role in roles for cell in table.get_cells(role)}
    dates = sorted({split_date_and_time(prefix)[0] for prefix in prefixes})
    return {date: separator for date in dates if (separator := find_ambiguous_date_separator(date))}


def _parse_valid_days(dates: dict[str, str], order: DateOrder) -> dict[str, float]:
    """Return the epoch day of each of `dates` that is valid in `order`."""
    days = {}
    for date in dates:
        with suppress(ValueError):
            days[date] = parse_epoch_day(date, order)
    return {date: day for date, day in days.items() if not math.isnan(day)}


def _is_year_first_plausible(
    selected_days: dict[str, float], year_first: dict[str, float], separators: set[str]
) -> bool:
    if not year_first or len(year_first) < len(selected_days):
        return False
    is_single_dashed_date = _compute_day_range(selected_days) == 0 and separators == {"-"}
    # Reading the day as the year spreads a few weeks of cases over decades.
    is_scattered = _compute_day_range(selected_days) > max(366, 3 * _compute_day_range(year_first))
    return is_single_dashed_date or is_scattered


def _compute_day_range(days: dict[str, float]) -> float:
    return max(days.values(), default=0) - min(days.values(), default=0)


class TimestampColumn(NamedTuple):
    """A column of timestamps.

    Attributes:
        seconds: Seconds since the epoch, or NaN if missing.
        offsets: The UTC offset in seconds with which to format each timestamp.
    """

    seconds: FloatArray
    offsets: FloatArray

    @classmethod
    def create_empty(cls, row_count: int) -> "TimestampColumn":
        return cls(np.full(row_count, np.nan), np.full(row_count, np.nan))

    def format_iso(self, rows: IndexArray) -> list[str]:
        """Format the timestamps at `rows` as ISO 8601, with "" for a missing one."""
        seconds = self.seconds[rows]
        offset_minutes = np.nan_to_num(self.offsets[rows] // MINUTE).astype(int)
        local_seconds = np.nan_to_num(seconds) + MINUTE * offset_minutes
        milliseconds = np.round(1000 * local_seconds).astype(np.int64)
        has_fractions = (milliseconds % 1000).any()
        clocks = np.datetime_as_string(milliseconds.astype("datetime64[ms]"), "ms" if has_fractions else "s")
        suffixes = {minutes: _format_utc_offset(minutes) for minutes in set(offset_minutes.tolist())}
        parts = zip(clocks.tolist(), offset_minutes.tolist(), np.isnan(seconds).tolist(), strict=True)
        return ["" if is_missing else clock + suffixes[minutes] for clock, minutes, is_missing in parts]

    def fill_missing(self, other: "TimestampColumn") -> "TimestampColumn":
        """Return a copy whose missing timestamps are taken from `other`."""
        is_missing = np.isnan(self.seconds)
        return TimestampColumn(
            np.where(is_missing, other.seconds, self.seconds), np.where(is_missing, other.offsets, self.offsets)
        )

    def clear_rows(self, mask: BoolArray) -> "TimestampColumn":
        """Return a copy in which the rows selected by `mask` are missing."""
        return TimestampColumn(np.where(mask, np.nan, self.seconds), self.offsets)

    def add_seconds(self, seconds: FloatArray) -> "TimestampColumn":
        return TimestampColumn(self.seconds + seconds, self.offsets)


def _format_utc_offset(minutes: int) -> str:
    sign = "-" if minutes < 0 else "+"
    hours, remainder = divmod(abs(minutes), 60)
    return f"{sign}{hours:02}:{remainder:02}"


def coalesce_columns(first: FloatArray, *others: FloatArray) -> FloatArray:
    """Return the first value in each row that is not NaN, like SQL's COALESCE."""
    result = first
    for other in others:
        result = np.where(np.isnan(result), other, result)
    return result


def compute_zone_offsets(table: MappedTable, local_times: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the UTC offsets in seconds of the wall-clock `local_times`, before and after any zone transition.

    The two arrays differ only in a skipped or repeated hour.
    """
    epoch = datetime(1970, 1, 1, tzinfo=table.options.zone)

    def look_up_offsets(wall_seconds: FloatArray, fold: int) -> FloatArray:
        distinct_seconds, indices = np.unique(wall_seconds, return_inverse=True)
        times = ((epoch + timedelta(seconds=seconds)).replace(fold=fold) for seconds in distinct_seconds.tolist())
        return np.array(list(map(_get_offset_seconds, times)), dtype=float)[indices]

    # Only a day with a transition needs a lookup for each quarter hour.
    seconds = np.nan_to_num(local_times).ravel()
    days, day_indices = np.unique(seconds // DAY, return_inverse=True)
    day_offsets = look_up_offsets(days * DAY, fold=0)
    has_transition = (day_offsets != look_up_offsets((days + 1) * DAY, fold=1))[day_indices]
    offsets_before, offsets_after = day_offsets[day_indices], day_offsets[day_indices]
    quarters = seconds[has_transition] // _QUARTER_HOUR_SECONDS * _QUARTER_HOUR_SECONDS
    offsets_before[has_transition] = look_up_offsets(quarters, fold=0)
    offsets_after[has_transition] = look_up_offsets(quarters, fold=1)
    return offsets_before.reshape(local_times.shape), offsets_after.reshape(local_times.shape)


def _get_offset_seconds(time: datetime) -> float:
    return (time.utcoffset() or timedelta()).total_seconds()


def localize_times(
    table: MappedTable,
    local_times: dict[str, FloatArray],
    explicit_offsets: dict[str, FloatArray],
    is_ordered: Callable[[dict[str, float]], bool],
) -> dict[str, TimestampColumn]:
    """Convert wall-clock times to timestamps, and reject the rows with a nonexistent time.

    Args:
        table: The table, whose options give the time zone.
        local_times: Wall-clock seconds since 1970-01-01, by role.
        explicit_offsets: The UTC offsets in the cells, by role. They have priority over the zone, unless NaN.
        is_ordered: Returns whether one row's timestamps are in a valid order. It disambiguates a repeated hour.

    Returns:
        The timestamps by role.

    Raises:
        OptionError: A row is ambiguous in a repeated hour, and `repeated_hour` is not set.
    """
    # These arrays have the shape (role count, row count).
    roles = list(local_times)
    wall_times = np.array([local_times[role] for role in roles])
    explicit_offset_matrix = np.array([explicit_offsets[role] for role in roles])
    zone_before, zone_after = compute_zone_offsets(table, wall_times)
    offsets_before = coalesce_columns(explicit_offset_matrix, zone_before)
    offsets_after = coalesce_columns(explicit_offset_matrix, zone_after)
    is_present = ~np.isnan(wall_times)

    for role, is_nonexistent in zip(roles, is_present & (offsets_before < offsets_after), strict=True):
        table.reject_rows(
            is_nonexistent, f"{table.format_heading(role)} is in the hour that {table.options.zone} skips in spring"
        )

    offsets = offsets_before.copy()
    is_ambiguous = is_present & (offsets_before > offsets_after)
    for index in find_true_indices(is_ambiguous.any(axis=0) & table.compute_usable_mask()):
        valid_choices = []
        for choice in _enumerate_offset_choices(
            offsets_before[:, index], offsets_after[:, index], is_ambiguous[:, index]
        ):
            times = dict(zip(roles, wall_times[:, index] - choice, strict=True))
            if is_ordered(times):
                valid_choices.append(choice)
        if len(valid_choices) > 1 and table.options.repeated_hour in (None, "skip"):
            _handle_ambiguous_row(table, index, role=roles[is_ambiguous[:, index].argmax()])
        elif valid_choices:
            offsets[:, index] = valid_choices[-1] if table.options.repeated_hour == "second" else valid_choices[0]
    return {
        role: TimestampColumn(wall_times[role_index] - offsets[role_index], offsets[role_index])
        for role_index, role in enumerate(roles)
    }


def _enumerate_offset_choices(
    offsets_before: FloatArray, offsets_after: FloatArray, is_ambiguous: BoolArray
) -> list[tuple[float, ...]]:
    """Return every combination of offsets for one row's times, earliest first."""
    if is_ambiguous.sum() > _MAX_AMBIGUOUS_TIMES:
        return [tuple(offsets_before), tuple(offsets_after)]
    choices_per_time = [
        (early,) if early == late else (early, late) for early, late in zip(offsets_before, offsets_after, strict=True)
    ]
    return list(product(*choices_per_time))


def _handle_ambiguous_row(table: MappedTable, index: int, role: str) -> None:
    reason = f"{table.format_heading(role)} is in the repeated hour when clocks go back"
    if table.options.repeated_hour != "skip":
        raise OptionError(
            f"{table.format_row_location(index)}: {reason}; specify ",
            Option("repeated_hour", ("first", "second", "skip")),
        )
    table.reject_row(index, reason)
