"""Reading of Excel workbooks, with limits on their size in memory."""

import io
import re
import warnings
import zlib
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile, ZipInfo

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from orcast.common.errors import OrcastError
from orcast.connectors.table.datetime_parsing import format_clock_time
from orcast.connectors.table.raw_table import MAX_BYTES, MAX_CELLS, HeadingPredicate, RawTable, build_raw_table

_STRIKE_ELEMENT = re.compile(rb"""<(?:\w{1,20}:)?strike(?! val=["'](?:0|false))""")
MAX_COMPRESSION_RATIO = 200

_ALWAYS_ALLOWED_BYTES = 50_000_000
_LONG_STRING_BYTES = 200
_CHUNK_BYTES = 2**22
_OVERLAP_BYTES = 64  # covers a cell reference that spans two chunks

# These patterns scan the raw bytes, as parsing the XML would take longer than the import.
_COLUMN_LETTERS = re.compile(rb"""r\s*=\s*["']([A-Za-z]{1,9})\d""")
_HIGH_ROW_NUMBER = re.compile(rb"""r\s*=\s*["'][A-Za-z]*(\d{4,12})""")
_MIN_HIGH_ROW_NUMBER = 1_000
_SHARED_STRING = re.compile(rb"<(?:\w{1,20}:)?si[\s/>]")
_SHARED_STRING_REFERENCE = re.compile(rb"""t=["']s["'][^<]{0,200}<[\w:]{1,22}>0*(\d{1,9})<""")

_SAMPLED_ROWS = 1_000
_HALF_SECOND = timedelta(seconds=0.5)

_CellPosition = tuple[int, int]  # row, column


def read_workbook(path: Path, content: bytes, is_heading: HeadingPredicate, sheet_name: str | None) -> list[RawTable]:
    """Read the sheet `sheet_name` of the workbook `content` or, if that is None, every visible sheet."""
    tables = {
        name: build_raw_table(f"{path}, sheet {name}", rows, is_heading)
        for name, rows in _iter_sheets(path, content, sheet_name)
    }
    for name, table in tables.items():
        table.title.insert(0, name)
    if content.startswith(b"PK"):
        try:
            _mark_struck_cells(content, tables)
        except (BadZipFile, KeyError, OSError, SyntaxError, TypeError, ValueError, IndexError):
            raise OrcastError(
                f"{path} has strikethrough, and its formatting is unreadable; save it again in Excel"
            ) from None
    return list(tables.values())


def _mark_struck_cells(content: bytes, tables: dict[str, RawTable]) -> None:
    """Set `struck_cells` of `tables`. Calamine ignores fonts, and openpyxl is slow, so it is used only if needed."""
    with ZipFile(io.BytesIO(content)) as archive:
        chunks = (chunk for member in archive.infolist() for chunk in _iter_chunks(archive, member))
        if not any(b"strike" in chunk and _STRIKE_ELEMENT.search(chunk) for chunk in chunks):
            return
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # openpyxl warns about each extension that it does not support.
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, rich_text=True)
        for name, table in tables.items():
            workbook[name].reset_dimensions()
            for cell in (cell for row in workbook[name].iter_rows() for cell in row if cell.value is not None):
                runs = cell.value if isinstance(cell.value, list) else [cell]
                are_runs_struck = [bool(getattr(run, "font", cell.font).strike) for run in runs]
                if any(are_runs_struck):
                    table.struck_cells.setdefault(cell.row, {})[cell.column - 1] = all(are_runs_struck)


def _iter_sheets(path: Path, content: bytes, sheet_name: str | None) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """Yield the name and rows of the sheet `sheet_name` or, if that is None, of every visible sheet."""
    try:
        if content.startswith(b"PK"):
            _validate_workbook_size(path, content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            raise OrcastError(f"{path} has no sheet {sheet_name!r}; it has {', '.join(workbook.sheet_names)}")
        for sheet in sheets:
            if sheet.name == sheet_name or (sheet_name is None and sheet.visible == SheetVisibleEnum.Visible):
                yield sheet.name, _iter_sheet_rows(workbook.get_sheet_by_name(sheet.name, load_merged_cells=True))
    except (CalamineError, BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise OrcastError(f"{path} is not a readable workbook (corrupt or password-protected): {error}") from None


def _iter_sheet_rows(sheet: CalamineSheet) -> Iterator[list[str]]:
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    _fill_merged_cells(rows, sheet.merged_cell_ranges)
    datetime_columns = {
        index for row in rows[:_SAMPLED_ROWS] for index, cell in enumerate(row) if type(cell) is datetime
    }
    # Release each row once it is converted, so that a large sheet is not in memory twice.
    rows.reverse()
    while rows:
        row = rows.pop()
        cells = [cell if type(cell) is str else _format_cell(cell) for cell in row]
        for index in datetime_columns:
            if type(row[index]) is date:  # Excel stores midnight as a bare date
                cells[index] += " 00:00:00"
        yield cells


def _fill_merged_cells(rows: list[list[Any]], ranges: list[tuple[_CellPosition, _CellPosition]]) -> None:
    """Copy the value of each merged range from its top-left cell, where Excel stores it, to all of its cells."""
    column_count = len(rows[0]) if rows else 0
    remaining_cell_count = len(rows) * column_count
    for (top, left), (bottom, right) in ranges:
        width = min(right + 1, column_count) - left
        if width <= 0:
            continue
        for row in rows[top : bottom + 1]:
            row[left : right + 1] = [rows[top][left]] * width
            remaining_cell_count -= width
        if remaining_cell_count < 0:
            raise CalamineError("its merged cells overlap")


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"  # the digits that Excel shows
    if isinstance(cell, datetime):
        return _round_to_second(cell).isoformat(" ")
    if isinstance(cell, time):
        return _round_to_second(datetime.combine(date.min, cell)).time().isoformat()
    if isinstance(cell, timedelta):
        return format_clock_time(cell.total_seconds())
    if isinstance(cell, CellError):
        return cell.value
    return str(cell)


def _round_to_second(value: datetime) -> datetime:
    """Round `value` to the second. Excel stores times as fractions of a day, so 07:05 can be read as 07:04:59.999."""
    if not value.microsecond:
        return value
    return (value + _HALF_SECOND).replace(microsecond=0)


class _SheetExtent(NamedTuple):
    """The memory footprint of a sheet. Calamine stores a dense rectangle, and copies a shared string into each cell."""

    column_count: int
    row_count: int
    copied_bytes: int


def _validate_workbook_size(path: Path, content: bytes) -> None:
    """Reject an .xlsx file that is small on disk but would exhaust memory, before Calamine opens it."""
    with ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise OrcastError(f"{path} is not an .xlsx workbook; unpack it, or save it as .xlsx or CSV")
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        max_plausible_bytes = max(MAX_COMPRESSION_RATIO * len(content), _ALWAYS_ALLOWED_BYTES)
        if unpacked_bytes > min(max_plausible_bytes, MAX_BYTES):
            raise OrcastError(
                f"{path} decompresses to {unpacked_bytes:,} bytes, over the limit for a workbook of its size; "
                "save it as CSV"
            )

        long_string_sizes = _measure_long_shared_strings(archive)
        for member in archive.infolist():
            extent = _measure_extent(_iter_chunks(archive, member), long_string_sizes)
            unpacked_bytes += extent.copied_bytes
            if unpacked_bytes > MAX_BYTES:
                raise OrcastError(f"{path} contains more than {MAX_BYTES:,} bytes of text; split it")
            if extent.column_count * extent.row_count > MAX_CELLS:
                raise OrcastError(
                    f"{path} has a sheet that reaches row {extent.row_count:,} and column {extent.column_count:,}, "
                    f"more than {MAX_CELLS:,} cells; delete the cells outside the table"
                )


def _measure_long_shared_strings(archive: ZipFile) -> dict[bytes, int]:
    """Return the size in bytes of each long shared string, keyed by its index as cells reference it."""
    name = next((name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")), None)
    if name is None:
        return {}
    _, *texts = _SHARED_STRING.split(archive.read(name))
    return {b"%d" % number: len(text) for number, text in enumerate(texts) if len(text) > _LONG_STRING_BYTES}


def _iter_chunks(archive: ZipFile, member: ZipInfo) -> Iterator[bytes]:
    with archive.open(member) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _measure_extent(chunks: Iterator[bytes], long_string_sizes: dict[bytes, int]) -> _SheetExtent:
    column_letters = {b"A"}
    last_row = _MIN_HIGH_ROW_NUMBER
    copied_bytes = 0
    overlap = b""
    for chunk in chunks:
        column_letters.update(_COLUMN_LETTERS.findall(overlap + chunk))
        row_numbers = set(_HIGH_ROW_NUMBER.findall(overlap + chunk))
        last_row = max([last_row, *map(int, row_numbers)])
        if long_string_sizes:
            copied_bytes += sum(long_string_sizes.get(number, 0) for number in _SHARED_STRING_REFERENCE.findall(chunk))
        overlap = chunk[-_OVERLAP_BYTES:]
    return _SheetExtent(max(map(_parse_column_letters, column_letters)), last_row, copied_bytes)


def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based number of a column: 1 for A, 27 for AA."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + letter - ord("A") + 1
    return number
