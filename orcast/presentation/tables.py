"""Writing of Arrow tables as CSV, TSV, Excel, Parquet or JSON Lines."""

import codecs
import csv
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pydantic_core import to_json

from orcast.common.file_formats import FileFormat, get_table_format
from orcast.common.files import open_atomic_binary

_BATCH_SIZE = 5_000
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_table(path: Path, table: pa.Table, sheet_name: str) -> None:
    """Write `table` atomically, in the format that the suffix of `path` selects.

    Args:
        path: The output file.
        table: The rows to write.
        sheet_name: The name of the worksheet, if the format is Excel.

    Raises:
        OrcastError: If the suffix is unsupported, or `table` has too many rows for Excel.
    """
    file_format = get_table_format(path)
    with open_atomic_binary(path, private=True) as file:
        write_table_to_stream(file, file_format, table, sheet_name)


def write_table_to_stream(file: BinaryIO, file_format: FileFormat, table: pa.Table, sheet_name: str) -> None:
    """Write `table` to the open binary `file` in `file_format`."""
    if file_format == "xlsx":
        from orcast.presentation.workbooks import build_workbook

        file.write(build_workbook({sheet_name: table}))
    elif file_format == "parquet":
        import pyarrow.parquet as pq

        pq.write_table(table, file)
    elif file_format == "jsonl":
        for batch in table.to_batches(_BATCH_SIZE):
            file.writelines(to_json(row) + b"\n" for row in batch.to_pylist())
    else:
        _write_delimited(file, table, separator="\t" if file_format == "tsv" else ",")


def _write_delimited(file: BinaryIO, table: pa.Table, separator: str) -> None:
    # Without a byte order mark, Excel on Windows decodes with the local code page. ASCII is the same in all of them.
    if not _is_ascii(table):
        file.write(codecs.BOM_UTF8)
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    csv.writer(text, delimiter=separator).writerow(map(_escape_formula, table.column_names))
    # Quoting protects cells in locales where spreadsheets split at semicolons.
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(_iter_escaped_rows(table))
    text.detach()


def _is_ascii(table: pa.Table) -> bool:
    text_columns = (column for column in table.columns if not pa.types.is_primitive(column.type))
    values = chain(table.column_names, *(column.to_pylist() for column in text_columns))
    return all(str(value).isascii() for value in values)


def _iter_escaped_rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(_BATCH_SIZE):
        columns = [map(_escape_formula, column.to_pylist()) for column in batch.columns]
        yield from zip(*columns, strict=True)


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
