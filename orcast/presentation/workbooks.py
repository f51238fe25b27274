"""Formatted Excel workbooks, built from Arrow tables or from rows."""

from __future__ import annotations

import io
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from xlsxwriter import Workbook
from xlsxwriter.format import Format
from xlsxwriter.worksheet import Worksheet

from orcast.common.errors import OrcastError
from orcast.common.files import open_atomic_binary

if TYPE_CHECKING:
    import pyarrow as pa

MAX_ROWS = 1_048_575  # Excel's limit, minus the header row

_MAX_SHEET_NAME_LENGTH = 31
_INVALID_SHEET_NAME_PATTERN = re.compile(r"[\[\]:*?/\\'\x00-\x1f]")
_BATCH_SIZE = 5_000
_WIDTH_SAMPLE_ROWS = 500
_MAX_COLUMN_WIDTH = 60
_FILTER_BUTTON_WIDTH = 4


class Sheet(NamedTuple):
    """A worksheet's contents. `columns` has each column's heading and Excel number format."""

    columns: Sequence[tuple[str, str]]
    rows: Iterable[Sequence[Any]]
    row_count: int

    @classmethod
    def from_table(cls, table: pa.Table) -> Sheet:
        def iter_rows() -> Iterator[Sequence[Any]]:
            for batch in table.to_batches(_BATCH_SIZE):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

        return cls([(field.name, _get_number_format(field)) for field in table.schema], iter_rows(), table.num_rows)


def get_time_format(timezone: str | None) -> str:
    """Return the number format of times in `timezone`."""
    return 'yyyy-mm-dd hh:mm "UTC"' if timezone == "UTC" else "yyyy-mm-dd hh:mm"


def write_workbook(path: Path, sheets: Mapping[str, pa.Table]) -> None:
    """Write `build_workbook(sheets)` to `path` atomically."""
    with open_atomic_binary(path) as file:
        file.write(build_workbook(sheets))


def build_workbook(sheets: Mapping[str, pa.Table | Sheet]) -> bytes:
    """Return an .xlsx file with one worksheet per table and a frozen header row.

    Text is never written as a formula or a hyperlink. Excel has no time zones, so each time is written as local time in
    its column's zone. A field's metadata can set the number format, as in `pa.field("Chance", pa.float64(),
    metadata={"format": "0%"})`.

    Args:
        sheets: The tables, by worksheet name.

    Raises:
        OrcastError: If a table has more than `MAX_ROWS` rows.
    """
    contents = {name: sheet if isinstance(sheet, Sheet) else Sheet.from_table(sheet) for name, sheet in sheets.items()}
    for sheet in contents.values():
        if sheet.row_count > MAX_ROWS:
            raise OrcastError(
                f"an Excel sheet holds at most {MAX_ROWS:,} rows, and the table has {sheet.row_count:,}; "
                "write .csv or .parquet"
            )
    content = io.BytesIO()
    # Rows are buffered in temporary files, since the cells of a large sheet would not fit in memory.
    with tempfile.TemporaryDirectory() as temp_directory:
        workbook = Workbook(content, {"constant_memory": True, "tmpdir": temp_directory, "remove_timezone": True})
        for name, sheet in contents.items():
            _write_sheet(workbook, workbook.add_worksheet(_sanitize_sheet_name(name, workbook)), sheet)
        workbook.close()
    return content.getvalue()


def _sanitize_sheet_name(requested_name: str, workbook: Workbook) -> str:
    """Return `requested_name`, adjusted to be valid in Excel and unique in `workbook`."""
    existing_names = {name.lower() for name in workbook.sheetnames}
    valid_name = _INVALID_SHEET_NAME_PATTERN.sub(" ", requested_name).strip() or "Sheet"
    name = valid_name[:_MAX_SHEET_NAME_LENGTH]
    suffix_number = 1
    while name.lower() in existing_names:
        suffix_number += 1
        suffix = f" ({suffix_number})"
        name = valid_name[: _MAX_SHEET_NAME_LENGTH - len(suffix)] + suffix
    return name


def _write_sheet(workbook: Workbook, worksheet: Worksheet, sheet: Sheet) -> None:
    heading_style = workbook.add_format({"bold": True, "bottom": 1})
    styles = [workbook.add_format({"num_format": number_format}) for _, number_format in sheet.columns]
    rows = iter(sheet.rows)
    first_rows = list(islice(rows, _WIDTH_SAMPLE_ROWS))
    for column_index, (heading, number_format) in enumerate(sheet.columns):
        width = _compute_column_width(heading, number_format, [cells[column_index] for cells in first_rows])
        worksheet.set_column(column_index, column_index, width)
        _write_cell(worksheet, 0, column_index, heading, heading_style)
    worksheet.freeze_panes(1, 0)
    if sheet.row_count:
        worksheet.autofilter(0, 0, sheet.row_count, len(sheet.columns) - 1)
    worksheet.set_landscape()
    worksheet.fit_to_pages(1, 0)
    worksheet.repeat_rows(0)

    for row, cells in enumerate(chain(first_rows, rows), start=1):
        for column_index, cell in enumerate(cells):
            if cell is not None:
                _write_cell(worksheet, row, column_index, cell, styles[column_index])


def _write_cell(sheet: Worksheet, row: int, column: int, cell: Any, style: Format) -> None:
    if isinstance(cell, bool):
        sheet.write_boolean(row, column, cell, style)
    elif isinstance(cell, int | float):
        if math.isfinite(cell):
            sheet.write_number(row, column, cell, style)
    elif isinstance(cell, date):
        sheet.write_datetime(row, column, cell, style)
    else:
        text = str(cell)
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would copy it into the file as markup
            text += " "
        sheet.write_string(row, column, text, style)


def _get_number_format(field: pa.Field) -> str:
    import pyarrow as pa

    if field.metadata and b"format" in field.metadata:
        return str(field.metadata[b"format"].decode())
    if pa.types.is_timestamp(field.type):
        return get_time_format(field.type.tz)
    if pa.types.is_date(field.type):
        return "yyyy-mm-dd"
    return "General"


def _compute_column_width(heading: str, number_format: str, cells: Iterable[Any]) -> int:
    lengths = [len(heading) + _FILTER_BUTTON_WIDTH]
    for cell in cells:
        display_text = number_format if isinstance(cell, datetime) else str(cell)
        lengths.append(len(display_text) + 2)
    return min(max(lengths), _MAX_COLUMN_WIDTH)
