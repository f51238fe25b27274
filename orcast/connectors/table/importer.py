"""The table import pipeline: read the tables, infer column roles, validate every row, and produce records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError
from pydantic_core import to_json

from orcast.common.arguments import ProgressCallback
from orcast.common.errors import Option, OptionError, OrcastError, format_validation_error
from orcast.common.files import open_atomic_binary
from orcast.config.import_config import ImportConfig, save_import_config
from orcast.connectors.table.bookings import BookedStarts, unify_spellings
from orcast.connectors.table.cases import convert_case_table
from orcast.connectors.table.entries import convert_entry_table
from orcast.connectors.table.identity import SiblingCases
from orcast.connectors.table.layout import infer_layout, is_known_heading
from orcast.connectors.table.mapped_table import MappedTable, RecordFields
from orcast.connectors.table.options import BOOKING_ROLES, DURATION_ROLES, ImportOptions
from orcast.connectors.table.raw_table import RawTable
from orcast.connectors.table.reader import FileContent, read_arrow_table, read_tables
from orcast.connectors.table.report import ImportSummary, report_column_roles, summarize_import, write_mapping_template
from orcast.connectors.table.totals import reject_summary_rows
from orcast.connectors.table.typed_lists import expand_typed_lists
from orcast.schemas.records import MILESTONES, SPANS, CaseRecord, EventRecord, MedicationRecord, Record, VitalsRecord

if TYPE_CHECKING:
    import pyarrow as pa

_RECORD_CLASSES: dict[str, type[Record]] = {
    "case": CaseRecord,
    "event": EventRecord,
    "vitals": VitalsRecord,
    "medication": MedicationRecord,
}
_WRITE_BATCH_SIZE = 1_000
_MAX_LOOKUP_TABLE_ROWS = 200


@dataclass(frozen=True, slots=True)
class ValidatedTables:
    """The result of `validate_tables`. The records can be consumed once, by `iter_records` or by `write_records`.

    Attributes:
        fields: The fields of each record.
        import_config: The options that were used, for reading later tables in the same way.
        summary: What became of the rows.
    """

    fields: Iterator[RecordFields]
    import_config: ImportConfig
    summary: ImportSummary

    def iter_records(self) -> Iterator[Record]:
        """Iterate over the records as model objects."""
        return map(_build_record, self.fields)

    def write_records(self, output_path: Path) -> int:
        """Write the records to `output_path` as JSON Lines, and return their count.

        The import configuration is saved next to the file. For speed, no model objects are built.
        """
        record_count = 0
        with open_atomic_binary(output_path, private=True) as file:
            while lines := list(map(to_json, islice(self.fields, _WRITE_BATCH_SIZE))):
                file.write(b"\n".join(lines) + b"\n")
                record_count += len(lines)
        save_import_config(output_path, self.import_config)
        return record_count


def validate_tables(
    sources: Sequence[Path | FileContent | pa.Table],
    options: ImportOptions,
    on_progress: ProgressCallback,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    output_path: Path | None = None,
    for_training: bool = True,
) -> ValidatedTables:
    """Read and validate tables, and report their column roles and skipped rows.

    Args:
        sources: CSV, Excel or Parquet files, or Arrow tables.
        options: The import options.
        on_progress: Receives each line of the report.
        encoding: The encoding of text files. If None, it is detected.
        sheet: If given, read only this sheet of each workbook.
        output_path: The records file, next to which a mapping template and any long list of rejected rows are written.
            If None, nothing is written and every rejected row is reported.
        for_training: Whether to warn if the tables have no training target.

    Returns:
        The validated tables, from which the records can be read.

    Raises:
        OptionError: A table is ambiguous without another option.
        OrcastError: A file is unreadable, or no row is usable.
    """
    tables = _select_importable_tables(
        _read_sources(sources, options, encoding, sheet), options, on_progress, output_path
    )
    booked_starts: BookedStarts = {}
    cases_by_roles: dict[frozenset[str], SiblingCases] = {}
    fields = []
    for table in tables:
        reject_summary_rows(table)
    expand_typed_lists([table for table in tables if table.layout.kind == "cases"])
    unify_spellings(tables)
    for table in sorted(tables, key=_get_booking_precedence):
        if table.layout.kind == "cases":
            sibling_cases = cases_by_roles.setdefault(frozenset(table.roles), {})
            fields.append(convert_case_table(table, booked_starts, sibling_cases))
        else:
            fields.append(convert_entry_table(table, booked_starts))
        for note in table.notes:
            on_progress(f"{table.name}: {note}" if len(tables) > 1 else note)
    summary = summarize_import(tables, on_progress, output_path)
    if not any(table.compute_usable_mask().any() for table in tables):
        first_reason = "".join(f"; {reason}" for reason in summary.unusable_rows[:1])
        raise OrcastError(f"no row is usable, so nothing was written{first_reason}")
    if for_training and not any(map(_has_training_target, tables)):
        on_progress(
            "No columns give wheels in and out, or anaesthesia start and stop: these records can't train a model."
        )

    inferred_date_order = next((table.date_order for table in tables if table.date_order), None)
    return ValidatedTables(chain.from_iterable(fields), options.to_import_config(inferred_date_order), summary)


def _read_sources(
    sources: Sequence[Path | FileContent | pa.Table], options: ImportOptions, encoding: str | None, sheet: str | None
) -> list[RawTable]:
    is_heading = partial(is_known_heading, options=options)
    if not sources:
        raise OrcastError("there is no table to import")
    tables = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Path | FileContent):
            tables += read_tables(source, is_heading, encoding=encoding, sheet=sheet)
        else:
            tables += read_arrow_table(f"table {number}" if len(sources) > 1 else "the table", source, is_heading)
    return tables


def _build_record(fields: RecordFields) -> Record:
    try:
        return _RECORD_CLASSES[fields["kind"]].model_validate(fields)
    except ValidationError as error:
        raise OrcastError(f"case {fields['case_id']}: {format_validation_error(error)}") from None


def _select_importable_tables(
    raw_tables: list[RawTable], options: ImportOptions, on_progress: ProgressCallback, output_path: Path | None
) -> list[MappedTable]:
    """Infer the layout of `raw_tables`, report the column roles, and return the tables that can give records."""
    headings = {heading.casefold() for raw in raw_tables for heading in raw.headings}
    for heading, role in options.mapping.columns.items():
        if role and heading not in headings and not options.mapping.allow_missing_columns:
            raise OrcastError(f"the mapping names the column {heading!r}, which is not in {raw_tables[0].name}")

    tables = [MappedTable(raw, infer_layout(raw, options), options) for raw in raw_tables]
    importable_tables = []
    for table in tables:
        if _is_importable(table, is_only_table=len(tables) == 1):
            importable_tables.append(table)
            report_column_roles(table, on_progress)
        else:
            on_progress(f"{table.name}: left out, as its headings name no cases, events, vitals or medications.")
    if not options.mapping.columns:
        write_mapping_template(
            importable_tables or [table for table in tables if _has_headings(table)], on_progress, output_path
        )
    if not importable_tables:
        raise OptionError(
            f"{tables[0].name} has no heading for a time, a duration or a procedure; assign the column roles with ",
            Option("mapping"),
        )
    return importable_tables


def _is_importable(table: MappedTable, *, is_only_table: bool) -> bool:
    roles = _get_base_roles(table)
    if table.layout.kind != "cases" or roles & {*MILESTONES, "scheduled_start"}:
        return True
    descriptions = roles & {"procedure", "procedure_codes", *DURATION_ROLES}
    if not descriptions:
        return False
    if is_only_table or roles & {"case_id", "date"}:
        return True
    # A workbook's other sheets are often code lookup tables, or averages by service.
    return table.row_count > _MAX_LOOKUP_TABLE_ROWS and len(descriptions) > 2


def _has_headings(table: MappedTable) -> bool:
    """Return whether the first row is a header. A row with numbers is data, and may identify a patient."""
    return not any(heading[:1].isdigit() for heading in table.raw.headings)


def _get_booking_precedence(table: MappedTable) -> tuple[bool, int]:
    """Return the sort key that decides which table books a case: case tables first, then by booking field count."""
    is_entry_table = table.layout.kind != "cases"
    booking_fields = set(table.roles) & set(BOOKING_ROLES)
    return is_entry_table, -len(booking_fields)


def _has_training_target(table: MappedTable) -> bool:
    if table.layout.kind != "cases":
        return True
    roles = _get_base_roles(table)
    measured_spans = {DURATION_ROLES[role] for role in roles if role in DURATION_ROLES}
    return any(span.name in measured_spans or {span.start, span.stop} <= roles for span in SPANS.values())


def _get_base_roles(table: MappedTable) -> set[str]:
    """Return the roles of `table` without `_date` suffixes, so that a date column alone counts as its time's role."""
    return {role.removesuffix("_date") for role in table.roles}
