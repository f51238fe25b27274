"""Converts hospitals' exports to records: CSV, Excel and Parquet files, and DataFrames."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypedDict, runtime_checkable
from zoneinfo import ZoneInfo

from orcast.common.arguments import AnyPath, ProgressCallback, parse_timezone
from orcast.common.errors import Option, OptionError
from orcast.common.file_formats import validate_records_file_name
from orcast.common.numbers import DecimalSeparator
from orcast.config.import_config import DateOrder, ImportConfig
from orcast.config.sites import Site
from orcast.schemas.records import Record

if TYPE_CHECKING:
    import pyarrow as pa

    from orcast.connectors.table.importer import ValidatedTables
    from orcast.connectors.table.options import ImportOptions, Purpose, RepeatedHour
    from orcast.connectors.table.report import ImportSummary
    from orcast.models.data_profile import InputRequirements


Export: TypeAlias = "Path | pa.Table"

EXPORT_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".parquet")
_MISSING_TIMEZONE_PARTS = ("name the hospital's time zone with ", Option("timezone"), " or ", Option("config"))


class TableOptions(TypedDict, total=False):
    """Keyword arguments that control how an export is read. An omitted option is inferred, or requested if ambiguous.

    Attributes:
        timezone: The time zone of times that have no offset. Defaults to the site's in the settings.
        mapping: A TOML file that maps columns to roles.
        site: The site's name. Defaults to the only site in the settings, or "main".
        sheet: Read only this sheet of a workbook.
        dates: The field order of dates such as 01/03/22.
        decimal: The decimal mark in numbers such as 1.234 and 1,234.
        encoding: The encoding of a text file, such as "cp1250".
        repeated_hour: Which occurrence of 01:30 is meant when daylight saving time ends.
        purpose: Whether a bare `Start`, `End` or `Duration` is scheduled ("bookings") or actual ("log").
    """

    timezone: str | ZoneInfo | None
    mapping: AnyPath | None
    site: str | None
    sheet: str | None
    dates: DateOrder | None
    decimal: DecimalSeparator | None
    encoding: str | None
    repeated_hour: RepeatedHour | None
    purpose: Purpose | None


class ImportedRecords(list[Record]):
    """A list of records with the `import_config` that produced it, which a model trained on the list stores."""

    def __init__(self, records: Iterable[Record], import_config: ImportConfig) -> None:
        super().__init__(records)
        self.import_config = import_config


class ImportResult(NamedTuple):
    """The records in some exports, the configuration that read them, and what became of their rows."""

    records: Iterator[Record]
    import_config: ImportConfig
    summary: ImportSummary


@dataclass(frozen=True)
class ExportReader:
    """Reads exports. Explicit options take precedence over the settings, and those over the model's configuration.

    Attributes:
        sites: The sites in the settings.
        on_progress: Receives the column roles, warnings and skipped rows.
        options: The caller's options.
        expectations: The import configuration and known staff of the model that will use the records.
        bookings_only: Accept a table with no actual times. One with no times at all needs no time zone.
        keep_staff_names: Do not replace staff names with pseudonyms.
        day: The day that a list of bookings is expected to be for.
    """

    sites: Mapping[str, Site]
    on_progress: ProgressCallback
    options: TableOptions
    expectations: InputRequirements | None = None
    bookings_only: bool = False
    keep_staff_names: bool = False
    day: date | None = None

    def __post_init__(self) -> None:
        if unknown := sorted(self.options.keys() - TableOptions.__annotations__.keys()):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")

    def read_records(self, exports: Sequence[Export]) -> ImportResult:
        """Validate `exports` together and return their records."""
        tables = self._validate_tables(exports, output_path=None)
        records = tables.iter_records() if self.resolve_timezone() else _reject_start_times(tables.iter_records())
        return ImportResult(records, tables.import_config, tables.summary)

    def write_records(self, paths: Sequence[Path], output_path: Path) -> int:
        """Write the records of `paths` to `output_path`, with a draft mapping beside it. Return the record count."""
        validate_records_file_name(output_path)
        return self._validate_tables(paths, output_path=output_path).write_records(output_path)

    def load_explicit_import_config(self) -> ImportConfig:
        """Return the configuration in the `mapping` option, which a model stores even for records imported earlier."""
        if not (path := self.options.get("mapping")):
            return ImportConfig()
        from orcast.connectors.table.options import ColumnMapping as ColumnMapping
        from orcast.connectors.table.options import convert_mapping_to_config

        return convert_mapping_to_config(ColumnMapping.load(Path(path)))

    def resolve_timezone(self) -> ZoneInfo | None:
        """Return the time zone from the options, the settings or the model, in that order, or None."""
        if explicit_value := self._get_explicit_timezone():
            return explicit_value
        model_timezone = self._get_model_import_config().timezone
        return parse_timezone(model_timezone) if model_timezone and not self.sites else None

    def _get_explicit_timezone(self) -> ZoneInfo | None:
        if name := self.options.get("timezone"):
            return parse_timezone(name)
        if site := self.sites.get(self.options.get("site") or ""):
            return site.timezone
        timezones = {item.timezone for item in self.sites.values()}
        return timezones.pop() if len(timezones) == 1 else None

    def _resolve_site_name(self) -> str:
        if (explicit_value := self.options.get("site")) is not None:
            return explicit_value
        if not self.sites:
            return self._get_model_import_config().site or "main"
        return next(iter(self.sites)) if len(self.sites) == 1 else "main"

    def _get_model_import_config(self) -> ImportConfig:
        return self.expectations.build_import_config() if self.expectations else ImportConfig()

    def _validate_tables(self, exports: Sequence[Export], output_path: Path | None) -> ValidatedTables:
        from orcast.connectors.table.importer import validate_tables

        timezone = self.resolve_timezone()
        if timezone is None and not self.bookings_only:
            raise OptionError(*_MISSING_TIMEZONE_PARTS)
        if timezone and not self._get_explicit_timezone():
            self.on_progress(f"Times are taken to be in {timezone.key}, like those that the model was trained on.")
        return validate_tables(
            exports,
            self._build_importer_options(timezone or ZoneInfo("UTC")),
            self.on_progress,
            encoding=self.options.get("encoding"),
            sheet=self.options.get("sheet"),
            output_path=output_path,
            for_training=not self.bookings_only,
        )

    def _build_importer_options(self, timezone: ZoneInfo) -> ImportOptions:
        from orcast.connectors.table.options import ColumnMapping as ColumnMapping
        from orcast.connectors.table.options import ImportOptions

        path = self.options.get("mapping")
        mapping = ColumnMapping.load(Path(path)) if path else ColumnMapping()
        if self.keep_staff_names:
            mapping = mapping.model_copy(update={"keep_staff_names": True})
        return ImportOptions(
            zone=timezone,
            mapping=mapping,
            site=self._resolve_site_name(),
            dates=self.options.get("dates"),
            decimal=self.options.get("decimal"),
            repeated_hour=self.options.get("repeated_hour"),
            training_config=self._get_model_import_config(),
            is_known_staff=self.expectations.is_known_staff if self.expectations else None,
            purpose=self.options.get("purpose"),
            day=self.day,
            sites=self.sites,
        )


def _reject_start_times(records: Iterable[Record]) -> Iterator[Record]:
    """Yield `records`, and raise `OrcastError` at a scheduled start, which needs a time zone."""
    for record in records:
        if record.kind == "case" and record.scheduled_start:
            raise OptionError("the table has start times; ", *_MISSING_TIMEZONE_PARTS)
        yield record


@runtime_checkable
class DataFrame(Protocol):
    """Any object that exports an Arrow stream, such as a pandas, Polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def to_arrow_table(frame: Any) -> pa.Table:
    """Convert `frame` to an Arrow table without importing its library."""
    import pyarrow as pa

    if not hasattr(frame, "iloc"):
        return pa.table(frame)
    # A named pandas index, such as a case id, becomes a column.
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_convert_pandas_column(column) for _, column in frame.items()]
    return pa.Table.from_arrays(columns, names=[str(name) for name in frame.columns])


def _convert_pandas_column(column: Any) -> pa.Array:
    import pyarrow as pa

    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # A spreadsheet's column may mix numbers and text, as in rooms 1, 2 and "Hybrid".
        return pa.array(column.astype("string"), from_pandas=True)
