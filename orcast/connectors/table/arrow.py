"""Conversion of Parquet files and Arrow tables to rows of text. Import it lazily, as pyarrow is slow to import."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from orcast.common.errors import OrcastError
from orcast.connectors.table.raw_table import MAX_BYTES, MAX_CELLS

_BATCH_ROWS = 1_000


def iter_parquet_rows(path: Path, content: bytes) -> Iterator[tuple[str, ...]]:
    """Yield the column names and then the rows of the Parquet data `content`. `path` identifies it in errors."""
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        cell_count = file.metadata.num_rows * file.metadata.num_columns
        byte_count = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        if cell_count > MAX_CELLS or byte_count > MAX_BYTES:
            raise OrcastError(f"{path} contains more than {MAX_CELLS:,} cells or {MAX_BYTES:,} bytes; split it")
        yield tuple(file.schema_arrow.names)
        yield from _iter_batch_rows(_enforce_size_limit(path, file.iter_batches(_BATCH_ROWS)))
    except (pa.ArrowException, OSError) as error:
        raise OrcastError(f"{path} is not a readable Parquet file: {error}") from None


def iter_arrow_rows(name: str, table: pa.Table) -> Iterator[tuple[str, ...]]:
    """Yield the column names and then the rows of `table`. `name` identifies it in errors."""
    yield tuple(table.column_names)
    try:
        yield from _iter_batch_rows(table.to_batches(_BATCH_ROWS))
    except pa.ArrowException as error:
        raise OrcastError(f"{name} has a column that can't be read as text: {error}") from None


def _enforce_size_limit(path: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield `batches` up to `MAX_BYTES`. Dictionary encoding makes a file's declared size an underestimate."""
    byte_count = 0
    for batch in batches:
        byte_count += batch.nbytes
        if byte_count > MAX_BYTES:
            raise OrcastError(f"{path} decompresses to more than {MAX_BYTES:,} bytes; split it")
        yield batch


def _iter_batch_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, ...]]:
    for batch in batches:
        yield from zip(*map(_format_column, batch.columns), strict=True)


def _format_column(column: pa.Array) -> list[str]:
    if pa.types.is_dictionary(column.type):
        column = _decode_dictionary(column)
    data_type = column.type
    if pa.types.is_duration(data_type):
        return ["" if cell is None else f"{cell.total_seconds()} s" for cell in column.to_pylist()]
    if pa.types.is_nested(data_type):
        return ["; ".join(map(str, cell or ())) for cell in column.to_pylist()]
    if pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_fixed_size_binary(data_type):
        return [(cell or b"").decode(errors="backslashreplace") for cell in column.to_pylist()]
    if pa.types.is_float64(data_type):
        # Arrow's cast would format a long numeric id in scientific notation.
        return ["" if cell is None else repr(cell).removesuffix(".0") for cell in column.to_pylist()]
    cells: list[str] = column.cast(pa.string()).fill_null("").to_pylist()
    return cells


def _decode_dictionary(categorical: pa.DictionaryArray) -> pa.Array:
    values = categorical.dictionary
    if pa.types.is_string_view(values.type):  # Polars uses string views, which `take` does not support
        values = values.cast(pa.string())
    return values.take(categorical.indices)
