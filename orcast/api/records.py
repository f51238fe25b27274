"""Entry points that import, read and write records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from orcast.common.arguments import AnyPath, ProgressCallback, print_to_stderr
from orcast.config.import_config import save_import_config
from orcast.schemas import record_files
from orcast.schemas.records import Record
from orcast.sources.loading import load_optional_sites
from orcast.sources.record_tables import build_record_table
from orcast.sources.records import Records, RecordSource
from orcast.sources.tables import (
    DataFrame,
    ExportReader,
    ImportedRecords,
    TableOptions,
    to_arrow_table,
)

if TYPE_CHECKING:
    import pyarrow as pa


def import_table(
    tables: AnyPath | DataFrame | Iterable[AnyPath | DataFrame],
    *,
    config: AnyPath | None = None,
    say: ProgressCallback = print_to_stderr,
    **options: Unpack[TableOptions],
) -> ImportedRecords:
    """Convert a hospital's export of cases, events, vitals or medications to records.

    Args:
        tables: A CSV, Excel or Parquet file, a DataFrame, or a list of those.
        config: The settings file. It can supply the time zone in place of `timezone`.
        say: Receives each column's role and each skipped row. Defaults to printing on standard error.
        **options: The options of `orcast import table`: `timezone`, `mapping`, `site`, `sheet`, `dates`, `decimal`,
            `encoding` and `repeated_hour`.

    Returns:
        A list of records, which also carries the import configuration for `train`.

    Raises:
        OrcastError: A table is unreadable or ambiguous, or has local times and no time zone.

    Examples:
        >>> import pandas as pd
        >>> export = pd.DataFrame({
        ...     "Case": ["c1"],
        ...     "Procedure": ["Total knee replacement"],
        ...     "Wheels in": ["2027-03-02 07:30"],
        ...     "Wheels out": ["2027-03-02 09:40"],
        ... })
        >>> booking, wheels_in, wheels_out = orcast.import_table(export, timezone="America/Chicago")
        >>> wheels_in.name, wheels_out.occurred_at - wheels_in.occurred_at
        ('room_in', datetime.timedelta(seconds=7800))
    """
    inputs = [tables] if isinstance(tables, str | PathLike | DataFrame) else tables
    exports = [Path(table) if isinstance(table, str | PathLike) else to_arrow_table(table) for table in inputs]
    result = ExportReader(load_optional_sites(config), say, options).read_records(exports)
    return ImportedRecords(result.records, result.import_config)


def read_records(
    records: Records,
    *,
    config: AnyPath | None = None,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> Iterator[Record]:
    """Iterate over records, reading them as every other entry point does.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        config: The settings file, for a spreadsheet's time zone.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        An iterator over the records, in input order.

    Raises:
        OrcastError: The input is invalid. The message names the file and line.

    Examples:
        >>> first = next(orcast.read_records("records.jsonl"))
        >>> first.kind, first.site
        ('case', 'main')
    """
    return RecordSource(records, load_optional_sites(config), say, table).iter_records()


def to_table(
    records: Records,
    *,
    config: AnyPath | None = None,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> pa.Table:
    """Convert records to a flat table, which every entry point accepts as records.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        config: The settings file. With it or `timezone`, times are local; otherwise they are in UTC.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        A row for each record. Each attribute, signal and code has a column, such as `attributes.age`, `values.hr` or
        `procedure_codes.1`. If an attribute has both numbers and text, the text is in `attributes.age:text`.

    Raises:
        OrcastError: The input is invalid.

    Examples:
        >>> records = orcast.to_table("records.jsonl").to_pandas()
        >>> sorted(set(records.kind))
        ['case', 'event', 'medication', 'vitals']
    """
    source = RecordSource(records, load_optional_sites(config), say, table)
    timezone = source.reader.resolve_timezone()
    return build_record_table(source.iter_records(), timezone.key if timezone else "UTC")


def write_records(path: AnyPath, records: Iterable[Record]) -> int:
    """Write records as JSON Lines, atomically.

    Args:
        path: The file to create or replace.
        records: The records to write.

    Returns:
        The number of records written.

    Examples:
        >>> bookings = (record for record in orcast.read_records("records.jsonl") if record.kind == "case")
        >>> orcast.write_records("bookings.jsonl", bookings) > 0
        True
    """
    count = record_files.write_records(Path(path), records)
    if isinstance(records, ImportedRecords):
        save_import_config(Path(path), records.import_config)
    return count
