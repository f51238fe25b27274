"""A table whose columns are accessed by role, and helpers for building record fields from its columns.

A million rows give five million records, so cells are validated by column, and each distinct value only once.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np

from orcast.common.arrays import BoolArray, FloatArray, IndexArray
from orcast.common.limits import MAX_NAME_LENGTH
from orcast.config.import_config import DateOrder
from orcast.connectors.pseudonyms import compute_pseudonym, load_secret_key
from orcast.connectors.table.layout import TableLayout
from orcast.connectors.table.options import ImportOptions
from orcast.connectors.table.raw_table import RawTable

# The fields of one record, named as in `schemas.records`.
RecordFields = dict[str, Any]
# For each field, its value in every row, or None if it is missing.
FieldColumns = dict[str, list[Any]]

_BLOCK_ROWS = 2_000
_MAX_LISTED_ROWS = 10
_START_ROLES = ("room_in", "anaesthesia_start", "room_minutes", "anaesthesia_minutes", "procedure_start")

Value = TypeVar("Value")

# An unkeyed hash of these cells could be reversed by enumerating names.
_PERSONAL_ROLES = ("patient", "surgeon", "anaesthetist")
_ID_BYTES = 8


class OptionalCellError(ValueError):
    """A cell is invalid, but its row is usable without it."""


class MappedTable:
    """A table whose columns are accessed by role, such as `room_in`, and that tracks rejected rows.

    Each stage of an import parses whole columns and rejects invalid rows. A row's index is 0-based from the first data
    row; its number is the one that a spreadsheet shows.

    Attributes:
        roles: The roles that the table has.
        rejection_reasons: The first reason given for each rejected row, by row index.
        section_rows: The rejected rows that give the day or the room of the rows below them.
        cell_error_count: The number of distinct cells that could not be parsed.
        merged_count: The number of rows that were merged into another row's case.
        cancelled_count: The number of cancelled cases.
        notes: Assumptions and changes to report to the user.
        warnings: Doubts that the user should check, which are also shown beside the result.
        unknown_statuses: The values that may or may not mean a cancellation.
        spellings: For each role that has names, the canonical form of each spelling.
        date_order: The date order, if the table's own dates determine it.
    """

    def __init__(self, raw: RawTable, layout: TableLayout, options: ImportOptions) -> None:
        self.raw = raw
        self.layout = layout
        self.options = options
        self.name = raw.name
        self.row_count = len(raw.row_numbers)
        self.roles = [role for role in layout.roles if role]
        self.rejection_reasons: dict[int, str] = {}
        self.section_rows: set[int] = set()
        self.cell_error_count = 0
        self.merged_count = 0
        self.cancelled_count = 0
        self.notes = list(layout.notes)
        self.warnings = list(layout.warnings)
        self.unknown_statuses: list[str] = []
        self.spellings: dict[str, dict[str, str]] = {}
        self.date_order: DateOrder | None = None
        self._dropped_cells: list[tuple[int, str]] = []

    @cached_property
    def pseudonym_key(self) -> str:
        """The secret for pseudonyms. It is loaded lazily, as loading may create the key file."""
        return load_secret_key()

    def get_cells(self, role: str) -> list[str]:
        """Return the column with `role`, or a column of empty cells if there is none."""
        if role not in self.roles:
            return [""] * self.row_count
        return self.raw.columns[self.layout.roles.index(role)]

    def set_cells(self, role: str, cells: list[str]) -> None:
        """Replace the column with `role`, or append one."""
        if role in self.roles:
            self.raw.columns[self.layout.roles.index(role)] = cells
            return
        self.raw.headings.append(role)
        self.raw.columns.append(cells)
        self.layout.roles.append(role)
        self.roles.append(role)

    def list_unused_columns(self) -> list[tuple[str, list[str]]]:
        """Return the heading and cells of each column that has no role, unless the mapping excludes it."""
        columns = zip(self.layout.roles, self.raw.headings, self.raw.columns, strict=True)
        mapped_headings = self.options.mapping.columns
        return [
            (heading, cells)
            for role, heading, cells in columns
            if not role and heading.casefold() not in mapped_headings
        ]

    def is_essential(self, role: str) -> bool:
        """Return whether a row is unusable if its cell for `role` is invalid. Other invalid cells are dropped."""
        first_role = next((name for name in _START_ROLES if name in self.roles), "")
        return self.layout.kind != "cases" or role in ("case_id", "date", first_role, f"{first_role}_date")

    def compute_filled_mask(self, role: str) -> BoolArray:
        return np.fromiter(map(bool, self.get_cells(role)), dtype=bool)

    def format_heading(self, role: str) -> str:
        """Return the quoted heading of the column with `role`, or `role` itself if there is none."""
        if role not in self.roles:
            return role
        return repr(self.raw.headings[self.layout.roles.index(role)])

    def format_row_location(self, index: int) -> str:
        return f"{self.name}, row {self.raw.row_numbers[index]}"

    def find_prefixed_roles(self, prefix: str) -> list[str]:
        return sorted(role for role in self.roles if role.startswith(prefix))

    def create_nan_column(self) -> FloatArray:
        """Create an array with NaN for each row."""
        return np.full(self.row_count, np.nan)

    def parse_column(self, role: str, parse: Callable[[str], Value], default: Value) -> list[Value]:
        """Parse the column with `role`, calling `parse` once for each distinct cell.

        Args:
            role: The role of the column.
            parse: Converts a non-empty cell. A `ValueError` drops the cell, and rejects its row if `role` is essential
                and the error is not an `OptionalCellError`. The error text follows the heading in the report.
            default: The value for an empty or invalid cell.

        Returns:
            The value for each row.
        """
        cells = self.get_cells(role)
        values = {"": default}
        errors = {}
        for cell in filter(None, dict.fromkeys(cells)):
            try:
                values[cell] = parse(cell)
            except ValueError as error:
                values[cell] = default
                errors[cell] = error
        if errors:
            self.cell_error_count += len(errors)
            is_essential = self.is_essential(role)
            for index, cell in enumerate(cells):
                if cell_error := errors.get(cell):
                    is_fatal = is_essential and not isinstance(cell_error, OptionalCellError)
                    discard = self.reject_row if is_fatal else self.drop_cell
                    discard(index, f"{self.format_heading(role)} {cell_error}")
        return list(map(values.__getitem__, cells))

    def parse_entry_name(self, cell: str) -> str:
        """Parse `cell` as the name of an event, signal, drug or action, applying the mapping."""
        return parse_label(self.options.map_entry_name(cell))

    def add_note(self, text: str) -> None:
        """Record an assumption or change to report to the user. Duplicates are ignored."""
        if text not in self.notes:
            self.notes.append(text)

    def add_warning(self, text: str) -> None:
        self.warnings.append(text)

    def warn_about_rows(self, mask: BoolArray, text: str) -> None:
        """Add the warning `text` with the numbers of the usable rows in `mask`, if there are any."""
        if mask.any() and (indices := find_true_indices(mask & self.compute_usable_mask())):
            numbers = ", ".join(str(self.raw.row_numbers[index]) for index in indices[:_MAX_LISTED_ROWS])
            remainder = f" and {len(indices) - _MAX_LISTED_ROWS:,} more" if len(indices) > _MAX_LISTED_ROWS else ""
            self.add_warning(f"{'row' if len(indices) == 1 else 'rows'} {numbers}{remainder}: {text}.")

    def require_column(self, role: str) -> None:
        """Reject the rows whose cell for `role` is empty."""
        self.reject_rows(~self.compute_filled_mask(role), f"{self.format_heading(role)} is empty")

    def reject_rows(self, mask: BoolArray, reason: str) -> None:
        for index in find_true_indices(mask):
            self.reject_row(index, reason)

    def reject_row(self, index: int, reason: str) -> None:
        self.rejection_reasons.setdefault(index, reason)

    def drop_cells(self, mask: BoolArray, reason: str) -> None:
        for index in find_true_indices(mask):
            self.drop_cell(index, reason)

    def drop_cell(self, index: int, reason: str) -> None:
        self._dropped_cells.append((index, reason))

    def compute_usable_mask(self) -> BoolArray:
        mask = np.ones(self.row_count, dtype=bool)
        mask[list(self.rejection_reasons)] = False
        return mask

    def list_unusable_rows(self) -> list[tuple[int, str]]:
        """Return the row number and reason of each rejected or misaligned row."""
        misaligned = [
            (row_number, "the row has more cells than there are headings") for row_number in self.raw.misaligned_rows
        ]
        rejected = [
            (self.raw.row_numbers[index], reason)
            for index, reason in self.rejection_reasons.items()
            if index not in self.section_rows
        ]
        return sorted(misaligned + rejected)

    def list_dropped_cells(self) -> list[tuple[int, str]]:
        """Return the row number and reason of each dropped cell in a row that is not rejected."""
        return sorted(
            (self.raw.row_numbers[index], reason)
            for index, reason in self._dropped_cells
            if index not in self.rejection_reasons
        )


def find_true_indices(mask: BoolArray) -> list[int]:
    return np.flatnonzero(mask).tolist()


def parse_label(cell: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Validate `cell` against `max_length`, and strip the `.0` that a float export appends to an integer."""
    if len(cell) > max_length:
        raise ValueError(f"is longer than {max_length:,} characters")
    if cell.endswith(".0") and cell[:-2].isdigit():
        return cell[:-2]
    return cell


def get_row_fields(columns: FieldColumns, index: int) -> RecordFields:
    """Return the fields of row `index` that are not None."""
    return {name: value for name, column in columns.items() if (value := column[index]) is not None}


def iter_row_blocks(rows: Sequence[int]) -> Iterator[IndexArray]:
    """Yield `rows` in blocks, so that timestamp formatting is vectorized with bounded memory."""
    for start in range(0, len(rows), _BLOCK_ROWS):
        yield np.array(rows[start : start + _BLOCK_ROWS], dtype=np.intp)


def compute_patient_keys(table: MappedTable) -> list[str | None]:
    """Return the pseudonym of each row's patient, or None where there is none."""
    if "patient" not in table.roles:
        return [None] * table.row_count
    key = table.pseudonym_key
    return table.parse_column("patient", lambda cell: compute_pseudonym(parse_label(cell), key), None)


def generate_case_ids(table: MappedTable, existing_ids: Container[str]) -> list[str]:
    """Generate a case id for each row from a hash of its mapped cells, so that it does not depend on other rows.

    Identical rows are distinguished by a counter, which skips the ids in `existing_ids`.
    """
    roles = sorted(set(table.roles) - set(_PERSONAL_ROLES))
    occurrence_counts = Counter[str]()
    ids = []
    for cells in zip(compute_patient_keys(table), *map(table.get_cells, roles), strict=True):
        prefix = "row-" + blake2b(repr(cells).encode(), digest_size=_ID_BYTES).hexdigest()
        while True:
            occurrence_counts[prefix] += 1
            case_id = f"{prefix}-{occurrence_counts[prefix]}"
            if case_id not in existing_ids:
                break
        ids.append(case_id)
    return ids


def hash_to_buckets(keys: list[str], bucket_count: int) -> IndexArray:
    """Map each of `keys` to a stable, pseudo-random integer in [0, `bucket_count`)."""
    digests = (blake2b(key.encode(), digest_size=_ID_BYTES).digest() for key in keys)
    return np.array([int.from_bytes(digest) % bucket_count for digest in digests], dtype=np.intp)
