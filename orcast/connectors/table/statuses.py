"""Detection of cancelled rows, from status columns, remarks in any other column, and strikethrough."""

import numpy as np

from orcast.common.arrays import BoolArray
from orcast.connectors.table.mapped_table import MappedTable
from orcast.connectors.table.options import FALSE_TOKENS, TRUE_TOKENS
from orcast.connectors.vocabulary import classify_remark, classify_status, has_cancellation_word, tokenize_heading

# The key in a mapping's `statuses` that says what strikethrough means.
STRIKETHROUGH_STATUS = "(struck through)"

_MAX_STATUS_LENGTH = 80
_MAX_QUOTED_STATUSES = 8
_REMARK_ROLES = ("", "note", "procedure", "scheduled_start", "room")
_DETAIL_WORDS = {"reason", "date", "dt", "time", "code", "by", "at"}


def find_cancelled_rows(table: MappedTable, has_started: BoolArray) -> BoolArray:
    """Return the mask of cancelled rows. A value of unknown meaning cancels nothing, and is reported as a question.

    Args:
        table: A table with a row per case.
        has_started: The rows whose times prove that the case took place, so that their status is not questioned.
    """
    is_cancelled = _find_struck_rows(table, has_started)
    for heading, role, cells in zip(table.raw.headings, table.layout.roles, table.raw.columns, strict=True):
        is_status_column = role == "cancelled"
        is_excluded = table.options.mapping.columns.get(heading.casefold()) == ""
        if not is_status_column and (role not in _REMARK_ROLES or is_excluded or not has_cancellation_word(cells)):
            continue
        meanings = {
            cell: table.options.mapping.statuses.get(cell[:_MAX_STATUS_LENGTH].casefold())
            or (_classify_status_cell(heading, cell) if is_status_column else classify_remark(cell))
            for cell in set(cells) - {""}
        }
        is_marked = _mask_cells(cells, {cell for cell, meaning in meanings.items() if meaning == "cancelled"})
        is_unknown = _mask_cells(cells, {cell for cell, meaning in meanings.items() if meaning is None})
        if is_status_column:
            table.warn_about_rows(is_marked & has_started, f"{heading!r} says cancelled, but the times are kept")
        else:
            table.warn_about_rows(is_marked & ~has_started, f"read as cancelled, because {heading!r} says so")
        is_cancelled |= is_marked
        _ask_about_values(table, heading, cells, is_unknown & ~has_started & ~is_cancelled, is_status_column)
    return is_cancelled & ~has_started


def _mask_cells(cells: list[str], values: set[str]) -> BoolArray:
    return np.array([cell in values for cell in cells], dtype=bool) if values else np.zeros(len(cells), dtype=bool)


def _classify_status_cell(heading: str, cell: str) -> str | None:
    """Classify `cell`. `1` or `X` is a yes only under a heading that does not say "status"."""
    words = tokenize_heading(heading)
    token = cell.lower().removesuffix(".0")
    if "status" not in words and token in TRUE_TOKENS | FALSE_TOKENS:
        return "cancelled" if token in TRUE_TOKENS else "booked"
    is_cancellation_detail = "cancelled" in words and bool(words & _DETAIL_WORDS) and token != "none"
    return classify_status(cell) or ("cancelled" if is_cancellation_detail else None)


def _ask_about_values(table: MappedTable, heading: str, cells: list[str], mask: BoolArray, is_status: bool) -> None:
    values = list(
        dict.fromkeys(cells[index][:_MAX_STATUS_LENGTH] for index in np.flatnonzero(mask & table.compute_usable_mask()))
    )
    table.unknown_statuses += values
    # A remark may identify a patient, so only statuses are quoted.
    quoted_values = ", ".join(map(repr, values[:_MAX_QUOTED_STATUSES]))
    cause = f"has an unknown status ({quoted_values})" if is_status else "mentions a cancellation"
    table.warn_about_rows(mask, f"{heading!r} {cause}, and is read as going ahead")


def _find_struck_rows(table: MappedTable, has_started: BoolArray) -> BoolArray:
    """Return the rows in which the procedure, or most cells, are struck through."""
    is_struck = np.zeros(table.row_count, dtype=bool)
    if not table.raw.struck_cells or table.options.mapping.statuses.get(STRIKETHROUGH_STATUS) == "active":
        return is_struck
    is_partly_struck = is_struck.copy()
    for index, row_number in enumerate(table.raw.row_numbers):
        if struck_columns := table.raw.struck_cells.get(row_number):
            filled_count = sum(bool(cells[index]) for cells in table.raw.columns)
            roles = {role for column, role in enumerate(table.layout.roles) if struck_columns.get(column)}
            is_struck[index] = "procedure" in roles or sum(struck_columns.values()) > filled_count / 2
            is_partly_struck[index] = True
    table.warn_about_rows(is_struck & ~has_started, "struck through, and so read as cancelled")
    table.warn_about_rows(is_partly_struck & (~is_struck | has_started), "has text that is struck through, but is kept")
    if is_struck.any() and STRIKETHROUGH_STATUS not in table.options.mapping.statuses:
        table.unknown_statuses.append(STRIKETHROUGH_STATUS)
    return is_struck
