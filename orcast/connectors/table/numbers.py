"""Parsing of numeric and duration columns.

An ambiguous number such as `1,234` is resolved from the table's other numbers.
A duration is a number, `1:30` or `1h 30m`.
"""

import re
from functools import partial

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.errors import Option, OptionError
from orcast.common.numbers import DecimalSeparator, find_decimal_separators, is_number, parse_number
from orcast.connectors.table.headings import MINUTES_PER_UNIT
from orcast.connectors.table.mapped_table import MappedTable

_NUMERIC_ROLE = re.compile(r"attributes\.|signals\.|value|dose|.*_(minutes|hours)")

_CLOCK_DURATION = re.compile(
    r"(?:(?P<days>\d{1,3}) days?,? )?"
    r"(?P<hours>\d{1,4}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"(?: ?h(?:rs?)?)?"
)
_UNIT_SUFFIX_DURATION = re.compile(
    r"(?:(?P<hours>[\d.,]+) ?(?:h|hrs?|hours?|std)\.? ?)?"
    r"(?:(?P<minutes>[\d.,]+)(?![\d.,]| ?s) ?(?:m|mins?|minutes?|minuten|')?\.? ?)?"
    r"(?:(?P<seconds>[\d.,]+) ?(?:s|secs?|seconds?))?"
)
_MINUTES_PER_PART = MINUTES_PER_UNIT | {"days": 24 * 60}
_MAX_DURATION_CELL_LENGTH = 40
_MAX_DURATION_MINUTES = 1e7
# A median outside this range suggests that the unit is hours or seconds.
_MIN_MEDIAN_MINUTES = 8
_MAX_MEDIAN_MINUTES = 900


class NumberParser:
    """Parses the cells of the column with `role`, and infers its decimal separator at the first ambiguous cell."""

    def __init__(self, table: MappedTable, role: str) -> None:
        self._table = table
        self._role = role
        self._decimal_separator = table.options.decimal

    def parse_cell(self, cell: str) -> float:
        """Parse `cell`. Raise `ValueError` for a non-number, or `OptionError` if its separator is ambiguous."""
        if self._decimal_separator is None and _has_separator(cell) and len(find_decimal_separators(cell)) > 1:
            self._decimal_separator = self._infer_decimal_separator(cell)
        return parse_number(cell, self._decimal_separator)

    def _infer_decimal_separator(self, cell: str) -> DecimalSeparator:
        """Infer the separator from this column, then from all numeric columns, then from the training data."""
        table = self._table
        separators = self._find_unambiguous_separators([self._role])
        if len(separators) != 1:
            separators = self._find_unambiguous_separators([role for role in table.roles if _NUMERIC_ROLE.match(role)])
        if len(separators) == 1:
            return separators.pop()
        # In a comma-delimited or typed file, a point is a decimal point.
        if not separators and "." in cell and table.raw.separator in (",", None):
            return "point"
        if separator := table.options.training_config.decimal:
            table.add_note(f"Its numbers were read with a decimal {separator}, as in the model's training data.")
            return separator
        index = next(index for index, other in enumerate(table.get_cells(self._role)) if cell in other)
        raise OptionError(
            f"{table.format_row_location(index)}: {cell} in {table.format_heading(self._role)} could have a decimal "
            "or a thousands separator; specify ",
            Option("decimal", ("point", "comma")),
        )

    def _find_unambiguous_separators(self, roles: list[str]) -> set[DecimalSeparator]:
        """Return the decimal separators of the unambiguous cells in the columns with `roles`."""
        cells = {cell for role in roles for cell in self._table.get_cells(role) if _has_separator(cell)}
        return {separators[0] for separators in map(find_decimal_separators, cells) if len(separators) == 1}


def _has_separator(cell: str) -> bool:
    return "," in cell or "." in cell


def parse_duration_column(table: MappedTable, span: str) -> FloatArray:
    """Parse a duration column into minutes, with NaN for missing values.

    Args:
        table: The table.
        span: "scheduled", "room", "anaesthesia" or "procedure".

    Raises:
        OptionError: The column has no stated unit, and its median is implausible as minutes.
    """
    unit = next((unit for unit in MINUTES_PER_UNIT if f"{span}_{unit}" in table.roles), None)
    if unit is None:
        return table.create_nan_column()
    role = f"{span}_{unit}"
    minutes = np.array(table.parse_column(role, partial(_parse_duration, NumberParser(table, role), unit), np.nan))

    is_unit_assumed = role not in table.layout.explicit_unit_roles and any(map(is_number, set(table.get_cells(role))))
    if is_unit_assumed and (minutes > 0).any():
        median_minutes = np.median(minutes[minutes > 0])
        if not _MIN_MEDIAN_MINUTES <= median_minutes <= _MAX_MEDIAN_MINUTES:
            raise OptionError(
                f"{table.name}: {table.format_heading(role)} names no unit, and its median of {median_minutes:g} is "
                f"implausible as minutes; assign it the role {span}_hours, {span}_minutes or {span}_seconds with ",
                Option("mapping"),
            )
    return minutes


def _parse_duration(number_parser: NumberParser, column_unit: str, cell: str) -> float:
    if len(cell) > _MAX_DURATION_CELL_LENGTH:
        raise ValueError("is not a duration")
    if is_number(cell):
        amounts = {column_unit: number_parser.parse_cell(cell)}
    elif match := _CLOCK_DURATION.fullmatch(cell):
        amounts = {unit: float(text) for unit, text in match.groupdict().items() if text}
    elif match := _UNIT_SUFFIX_DURATION.fullmatch(cell.lower()):
        amounts = {unit: number_parser.parse_cell(text) for unit, text in match.groupdict().items() if text}
    else:
        raise ValueError("is not a duration")
    minutes = sum(amount * _MINUTES_PER_PART[unit] for unit, amount in amounts.items())
    if minutes < 0:
        raise ValueError("is negative")
    if minutes > _MAX_DURATION_MINUTES:
        raise ValueError("is too large")
    return round(minutes, 4)
