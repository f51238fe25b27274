"""Readers for delimited text, Excel (.xlsx, .xls) and Parquet files, and for Arrow tables.

The format of a file is detected from its content, not its name.
"""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING, NamedTuple

import chardet

from orcast.common.errors import Option, OptionError, OrcastError
from orcast.connectors.table.raw_table import (
    HEADING_SEARCH_ROWS,
    MAX_BYTES,
    HeadingPredicate,
    RawTable,
    build_raw_table,
    score_heading_row,
)
from orcast.connectors.table.workbook import read_workbook

if TYPE_CHECKING:
    import pyarrow as pa


_SEPARATORS = "\t;|,"  # the first wins a tie
_SAMPLED_CHARACTERS = 100_000
_MARKUP = re.compile(r"\s*(<(!|\?xml|(html|head|meta|body|table|style|div|link|title)\b)|MIME-Version:)", re.IGNORECASE)

_XLSX_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_PARQUET_MAGIC = b"PAR1"


class FileContent(NamedTuple):
    """A file in memory, such as an upload. `name` identifies it in messages."""

    name: str
    content: bytes


def read_tables(
    path: Path | FileContent, is_heading: HeadingPredicate, *, encoding: str | None = None, sheet: str | None = None
) -> list[RawTable]:
    """Read the non-empty tables of a file: one table, or one for each visible sheet of a workbook.

    Args:
        path: The file.
        is_heading: Returns a truthy value for a known heading. It locates the header below any title rows.
        encoding: The encoding of a text file. If None, it is detected.
        sheet: If given, read only this sheet of a workbook.

    Raises:
        OrcastError: The file is empty, unreadable or too large.
    """
    if isinstance(path, FileContent):
        content, path = path.content, Path(path.name)
    else:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise OrcastError(f"{path} is larger than {MAX_BYTES:,} bytes; split it")
    if content.startswith((_XLSX_MAGIC, _XLS_MAGIC)):
        tables = read_workbook(path, content, is_heading, sheet)
    elif content.startswith(_PARQUET_MAGIC):
        from orcast.connectors.table.arrow import iter_parquet_rows

        tables = [build_raw_table(str(path), iter_parquet_rows(path, content), is_heading)]
    else:
        tables = [_read_delimited_table(path, content, is_heading, encoding)]
    return _select_non_empty_tables(str(path), tables)


def read_arrow_table(name: str, source: pa.Table, is_heading: HeadingPredicate) -> list[RawTable]:
    """Read the Arrow table `source` like its Parquet file. `name` identifies it in messages."""
    from orcast.connectors.table.arrow import iter_arrow_rows

    return _select_non_empty_tables(name, [build_raw_table(name, iter_arrow_rows(name, source), is_heading)])


def _select_non_empty_tables(name: str, tables: list[RawTable]) -> list[RawTable]:
    if non_empty_tables := [table for table in tables if table.row_numbers or table.misaligned_rows]:
        return non_empty_tables
    if any(table.headings for table in tables):
        raise OrcastError(f"{name} has no rows of data")
    raise OrcastError(f"{name} is empty")


def _read_delimited_table(path: Path, content: bytes, is_heading: HeadingPredicate, encoding: str | None) -> RawTable:
    encoding = encoding or _detect_encoding(content)
    try:
        top_lines = [line[:_SAMPLED_CHARACTERS] for line in islice(_open_text(content, encoding), HEADING_SEARCH_ROWS)]
        if _MARKUP.match("".join(top_lines)):
            raise OrcastError(
                f"{path} is an HTML or XML page, whatever its name; open it in Excel and save it as .xlsx"
            )
        separator = max(_SEPARATORS, key=lambda separator: _score_separator(top_lines, separator, is_heading))
        table = build_raw_table(str(path), _iter_csv_rows(path, _open_text(content, encoding), separator), is_heading)
    except (UnicodeError, LookupError):
        raise OptionError(
            f"{path} is not text in the encoding {encoding}; specify its encoding with ", Option("encoding")
        ) from None
    except csv.Error as error:
        raise OrcastError(f"{path} is not a table: {error}") from None
    table.separator = separator
    table.encoding = encoding
    return table


def _detect_encoding(content: bytes) -> str:
    # chardet examines only the first few kilobytes, so pass it the header and the non-ASCII lines.
    sample = b"".join(line for number, line in enumerate(io.BytesIO(content)) if number == 0 or not line.isascii())
    return chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"] or "utf-8"


def _open_text(content: bytes, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content.removeprefix(codecs.BOM_UTF8)), encoding, newline="")


def _score_separator(lines: list[str], separator: str, is_heading: HeadingPredicate) -> tuple[int, int]:
    """Score `separator` by the most known headings in a row, then by the median count of non-empty cells."""
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    scores = [score_heading_row(score, is_heading) for score in rows]
    if not scores:
        return 0, 0
    return max(score.known_count for score in scores), median_high(score.filled_count for score in scores)


def _iter_csv_rows(path: Path, lines: io.TextIOWrapper, separator: str) -> Iterator[list[str]]:
    row_number = 1
    try:
        # In strict mode an unclosed quotation mark is an error, and does not absorb the following rows.
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            yield row
            row_number += 1
    except csv.Error as error:
        raise OrcastError(
            f"{path}, row {row_number}: a quotation mark is misplaced or a cell is too long ({error})"
        ) from None
