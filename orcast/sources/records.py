"""Reads records from files, directories, archives, spreadsheets, DataFrames and memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic_core import to_json

from orcast.archive.reader import ArchiveDataset, is_archive, list_files_in_range, read_archived_records, read_manifest
from orcast.charts.chart import END_OF_TIME, Chart, build_charts
from orcast.charts.history import compute_actual_minutes, filter_bookings_and_boundaries, get_booking_at_start
from orcast.charts.reader import RecordChunk, merge_charts, read_charts, report_rejections, split_file
from orcast.common.arguments import AnyPath, ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.files import list_visible_files
from orcast.config.import_config import ImportConfig, load_import_config
from orcast.config.sites import Site
from orcast.presentation.text import format_count
from orcast.schemas import record_files
from orcast.schemas.records import CaseRecord, Record, Span, parse_record
from orcast.sources.date_range import ALL_DATES, DateRange
from orcast.sources.record_tables import unflatten_row
from orcast.sources.tables import (
    EXPORT_SUFFIXES,
    DataFrame,
    Export,
    ExportReader,
    ImportedRecords,
    TableOptions,
    to_arrow_table,
)

if TYPE_CHECKING:
    from orcast.connectors.notes.settings import NoteSettings
    from orcast.connectors.table.report import ImportSummary
    from orcast.models.data_profile import InputRequirements


_RECORDS_SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson")
# The approximate ratio of an archive file's uncompressed size to its size on disk.
_ARCHIVE_COMPRESSION_RATIO = 10
# A case lasts at most two days, and its working day may differ from the UTC date by one.
_ARCHIVE_MARGIN_DAYS = 3

Records: TypeAlias = (
    "AnyPath | DataFrame | Iterable[Record | Mapping[str, Any]] | Iterable[AnyPath | DataFrame] | DateSelection"
)

# A DataFrame with these columns holds records. Any other is read as an export.
_RECORD_COLUMNS = {"kind", "case_id", "documented_at"}


def list_archive_chunks(directory: Path, date_range: DateRange, *, skip_measurements: bool) -> list[RecordChunk]:
    """Return the archive files that the cases in `date_range` need, as chunks.

    With `skip_measurements`, the files of vitals and medications are omitted.
    """
    read_manifest(directory)  # Rejects a newer format version, whose layout may differ.
    expanded_range = date_range.expand_bounds(_ARCHIVE_MARGIN_DAYS)
    # A booking can precede its case by months, and a correction can follow it by months.
    required_ranges: dict[ArchiveDataset, DateRange] = {
        "cases": ALL_DATES,
        "events": DateRange(first=expanded_range.first),
    }
    if not skip_measurements:
        required_ranges |= {"vitals": expanded_range, "medications": expanded_range}
    paths = [
        path
        for dataset, bounds in required_ranges.items()
        for path in list_files_in_range(directory, dataset, bounds.first, bounds.last)
    ]
    return [
        RecordChunk(partial(read_archived_records, path), _ARCHIVE_COMPRESSION_RATIO * path.stat().st_size)
        for path in paths
    ]


def list_input_files(directory: Path, on_progress: ProgressCallback) -> list[Path]:
    """Return the records files under `directory`, or its spreadsheets if it has no records file.

    A spreadsheet beside a records file is usually its source, so reading both would duplicate the cases.
    """
    records = _list_files_with_suffixes(directory, _RECORDS_SUFFIXES)
    spreadsheets = _list_files_with_suffixes(directory, EXPORT_SUFFIXES)
    if not (records or spreadsheets):
        raise OrcastError(
            f"{directory} has no records file, which is one whose name ends in .jsonl, and no spreadsheet"
        )
    if records and spreadsheets:
        on_progress(
            f"Of {directory}, only the records files are read."
            f" It also has {format_count(len(spreadsheets), 'spreadsheet')},"
            f" such as {spreadsheets[0].name}; name any that should be read too."
        )
    return records or spreadsheets


def is_input_file(path: Path, inputs: Iterable[Path]) -> bool:
    """Return whether `path` is one of `inputs`, or a file that would be read from a directory among them."""
    path = path.resolve()
    for input_path in map(Path.resolve, inputs):
        if path == input_path:
            return True
        if (
            path.is_file()
            and path.is_relative_to(input_path)
            and path in list_input_files(input_path, on_progress=lambda message: None)
        ):
            return True
    return False


def _list_files_with_suffixes(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    def is_excel_lock(path: Path) -> bool:
        return any(part.startswith("~") for part in path.relative_to(directory).parts)

    paths = list_visible_files(directory)
    return [path for path in paths if path.name.lower().endswith(suffixes) and not is_excel_lock(path)]


@dataclass(frozen=True)
class DateSelection:
    """The subset of `records` whose cases fall in `date_range`."""

    records: Records
    date_range: DateRange


def between(records: Records, first_day: str | date | None = None, last_day: str | date | None = None) -> DateSelection:
    """Select the cases of a range of days. Any entry point accepts the result in place of records.

    A case belongs to the day on which it began, or else was scheduled. That is the site's working day if the entry
    point has the settings, and otherwise the UTC date. From an archive, only the files that those cases need are read.

    Args:
        records: A path, a DataFrame, records, or a list of those.
        first_day: The first day to include, as a date or as "2027-03-02". None is unbounded.
        last_day: The last day to include. None is unbounded.

    Returns:
        A lazy selection of `records`.

    Raises:
        OrcastError: A date is malformed, or `first_day` is after `last_day`.

    Examples:
        >>> estimates = orcast.predict(orcast.between("records.jsonl", first_day="2000-01-01"), "model")
        >>> len(estimates) == len(orcast.predict("records.jsonl", "model"))
        True
    """
    date_range = DateRange.from_bounds(first_day, last_day)
    if isinstance(records, DateSelection):
        intersection = DateRange(
            max(date_range.first, records.date_range.first), min(date_range.last, records.date_range.last)
        )
        return DateSelection(records.records, intersection)
    return DateSelection(records, date_range)


class RecordSource:
    """A caller's `records` argument, which can be read once.

    Args:
        records: A path, a DataFrame, records, a list of those, or a `DateSelection`.
        sites: The sites in the settings.
        on_progress: Receives progress messages and warnings.
        table: Options for reading any spreadsheet in `records`.
        expectations: If given, spreadsheets are read with the model's import configuration, and missing fields are
            reported.
        bookings_only: Accept a spreadsheet with no actual times.
        skip_measurements: Skip vitals and medications.
        keep_staff_names: Do not replace a spreadsheet's staff names with pseudonyms.
        day: The day that a spreadsheet of bookings is expected to be for.
        notes: If given, bookings gain the fields that a language model extracts from their notes.
    """

    def __init__(
        self,
        records: Records,
        sites: Mapping[str, Site],
        on_progress: ProgressCallback,
        table: TableOptions,
        *,
        expectations: InputRequirements | None = None,
        bookings_only: bool = False,
        skip_measurements: bool = False,
        keep_staff_names: bool = False,
        day: date | None = None,
        notes: NoteSettings | None = None,
    ) -> None:
        selection = between(records)
        self._items = _to_item_list(selection.records)
        self._date_range = selection.date_range
        self.name = _describe_input(self._items) + str(self._date_range)
        self._sites = sites
        self._on_progress = on_progress
        self.reader = ExportReader(sites, on_progress, table, expectations, bookings_only, keep_staff_names, day)
        self.import_summary: ImportSummary | None = None  # Set when the spreadsheets are read.
        self.actual_minutes: dict[str, float | None] = {}  # By case id. Set by `read_bookings`.
        self._skip_measurements = skip_measurements
        self._note_settings = notes
        self._import_config = ImportConfig()

    @property
    def unusable_rows(self) -> list[str]:
        """The location and reason of each spreadsheet row that was left out."""
        return self.import_summary.unusable_rows if self.import_summary else []

    def get_import_config(self) -> ImportConfig:
        """Return the configuration with which the records were imported. Call it after reading them."""
        return self._import_config.merge_overrides(self.reader.load_explicit_import_config())

    def iter_records(self) -> Iterator[Record]:
        """Return an iterator over the selected records, in input order."""
        if self._date_range == ALL_DATES:
            return self._iter_all_records(lambda chunk: chunk.read_records())
        # A case's day depends on all its records, so files are read twice to avoid buffering them.
        in_memory_records, chunks = self._split_records_and_chunks()
        buffered_records = list(in_memory_records)
        buffered_records += [
            record for chunk in chunks if not chunk.size_bytes for record in chunk.read_records()
        ]  # A pipe can be read only once.

        def iter_all_records() -> Iterator[Record]:
            return chain(
                buffered_records, chain.from_iterable(chunk.read_records() for chunk in chunks if chunk.size_bytes)
            )

        selected = set(
            self._filter_by_date(self._build_charts(record for record in iter_all_records() if record.kind != "vitals"))
        )
        return (record for record in iter_all_records() if record.case_id in selected)

    def read_charts(self, while_waiting: Callable[[], object] = lambda: None) -> dict[str, Chart]:
        """Return the charts by case id. `while_waiting` is called while child processes read large files."""
        if self._note_settings:
            charts = self._build_charts(self._enrich_bookings(self.iter_records(), self._note_settings))
        else:
            records, chunks = self._split_records_and_chunks()
            charts = build_charts(records, skip_rejected=True)
            merge_charts(read_charts(chunks, while_waiting), into=charts)
            charts = self._filter_by_date(report_rejections(charts, self._on_progress))
        self._warn_about_missing_fields(
            [booking for chart in charts.values() if (booking := chart.get_booking(END_OF_TIME))]
        )
        return charts

    def read_bookings(self, span: Span) -> list[CaseRecord]:
        """Return the booking that was current at each case's start, in order of the cases' first records."""
        records = self._iter_all_records(lambda chunk: chunk.read_records())
        if self._date_range == ALL_DATES:  # Filtering by date needs every milestone.
            records = filter_bookings_and_boundaries(records, span)
        charts = self._filter_by_date(self._build_charts(records))
        bookings = [get_booking_at_start(chart, span) for chart in charts.values()]
        self.actual_minutes = {case_id: compute_actual_minutes(chart, span) for case_id, chart in charts.items()}
        if self._note_settings:
            bookings = [
                record for record in self._enrich_bookings(bookings, self._note_settings) if record.kind == "case"
            ]
        self._warn_about_missing_fields(bookings)
        return bookings

    def _build_charts(self, records: Iterable[Record]) -> dict[str, Chart]:
        return report_rejections(build_charts(records, skip_rejected=True), self._on_progress)

    def _enrich_bookings(self, records: Iterable[Record], notes: NoteSettings) -> Iterator[Record]:
        from orcast.connectors.notes.extractor import enrich_records  # Its HTTP client is slow to import.

        return enrich_records(records, notes, self._on_progress)

    def _warn_about_missing_fields(self, bookings: list[CaseRecord]) -> None:
        if expectations := self.reader.expectations:
            for warning in expectations.check_bookings(bookings):
                self._on_progress(warning)

    def _filter_by_date(self, charts: dict[str, Chart]) -> dict[str, Chart]:
        if self._date_range == ALL_DATES:
            return charts
        selected = {
            case_id: chart for case_id, chart in charts.items() if self._date_range.contains_case(chart, self._sites)
        }
        if not selected:
            raise OrcastError(f"there is no case in {self.name}")
        return selected

    def _split_records_and_chunks(self) -> tuple[Iterable[Record], list[RecordChunk]]:
        """Return an iterator over in-memory records, and a list that is filled with file chunks as it is consumed."""
        chunks: list[RecordChunk] = []

        def defer_chunk(chunk: RecordChunk) -> Iterable[Record]:
            chunks.append(chunk)
            return []

        return self._iter_all_records(defer_chunk), chunks

    def _iter_all_records(self, read_chunk: Callable[[RecordChunk], Iterable[Record]]) -> Iterator[Record]:
        """Yield every record, calling `read_chunk` for each chunk of a records file."""
        # Exports are read together, since one may hold the events of another's cases.
        exports: list[Export] = []
        if isinstance(self._items, ImportedRecords):
            self._import_config = self._items.import_config
        for position, item in enumerate(self._items, 1):
            if isinstance(item, Record):
                yield item
            elif isinstance(item, Mapping):
                yield _parse_record_fields(item, f"record {position}")
            elif isinstance(item, str | PathLike):
                for chunk in self._list_chunks(Path(item), exports):
                    yield from read_chunk(chunk)
            elif isinstance(item, DataFrame):
                yield from _read_data_frame(item, exports)
            else:
                raise OrcastError(f"item {position} is a {type(item).__name__}, not a record, a path or a DataFrame")
        if exports:
            result = self.reader.read_records(exports)
            self._import_config = self._import_config.merge_overrides(result.import_config)
            self.import_summary = result.summary
            yield from result.records

    def _list_chunks(self, path: Path, exports: list[Export]) -> list[RecordChunk]:
        """Return the chunks of the file or directory at `path`. Spreadsheets are appended to `exports` instead."""
        if not path.exists():
            raise OrcastError(f"{path} does not exist")
        if is_archive(path):
            return list_archive_chunks(path, self._date_range, skip_measurements=self._skip_measurements)
        if path.is_dir():
            return [
                chunk
                for file in list_input_files(path, self._on_progress)
                for chunk in self._list_chunks(file, exports)
            ]
        if path.suffix.lower() in EXPORT_SUFFIXES:
            exports.append(path)
            return []
        self._import_config = self._import_config.merge_overrides(load_import_config(path))
        if self._skip_measurements:  # Transferring charts between processes would cost as much as it saves.
            return [RecordChunk(partial(record_files.read_records, path, skip_measurements=True), path.stat().st_size)]
        return split_file(path)


def list_input_paths(records: Records) -> list[Path]:
    """Return the files and directories in `records`."""
    items = _to_item_list(between(records).records)
    return [Path(item) for item in items if isinstance(item, str | PathLike)] if isinstance(items, Sequence) else []


def _to_item_list(records: Records) -> Iterable[object]:
    is_single_item = isinstance(records, str | PathLike | DataFrame | Mapping | Record)
    return records if isinstance(records, Iterable) and not is_single_item else [records]


def _describe_input(items: Iterable[object]) -> str:
    if isinstance(items, Sequence) and len(items) == 1 and isinstance(items[0], str | PathLike):
        return str(items[0])
    return "the input"


def _read_data_frame(frame: DataFrame, exports: list[Export]) -> Iterator[Record]:
    table = to_arrow_table(frame)
    if not set(table.column_names) >= _RECORD_COLUMNS:
        exports.append(table)
        return
    rows = (row for batch in table.to_batches(10_000) for row in batch.to_pylist())
    for position, row in enumerate(rows, 1):
        yield _parse_record_fields(unflatten_row(row), f"row {position}")


def _parse_record_fields(fields: Mapping[str, Any], location: str) -> Record:
    """Parse `fields` through JSON, so that validation is identical to that of a line in a file."""
    try:
        return parse_record(to_json(dict(fields), fallback=str))
    except OrcastError as error:
        raise OrcastError(f"{location}: {error}") from None
