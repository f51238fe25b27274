"""The preview of a dropped table: its first rows, the role of each column, and what became of its rows."""

from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from orcast.common.errors import OptionError, OrcastError
from orcast.config.import_config import DateOrder
from orcast.connectors.table.headings import infer_heading_role
from orcast.connectors.table.importer import validate_tables
from orcast.connectors.table.layout import infer_layout, is_known_heading
from orcast.connectors.table.options import ImportOptions
from orcast.connectors.table.raw_table import RawTable
from orcast.connectors.table.reader import FileContent, read_tables

_PREVIEW_ROWS = 8
_MAX_SHEETS = 10
_MAX_COLUMNS = 100
_MAX_CELL_LENGTH = 60
_MAX_LISTED_ISSUES = 50
_CONTROL_NAMES = {
    "mapping": "the menus above the columns",
    "dates": "the order of its dates",
    "sheet": "a file that has only that sheet",
    "encoding": "Excel, by saving it as .xlsx",
}


class ColumnPreview(BaseModel):
    heading: str
    role: str = Field(description='Its role, or "" if it is unused')
    is_saved: bool = Field(description="The site's mapping gives the role")
    cells: list[str] = Field(description="Its first cells")


class SheetPreview(BaseModel):
    name: str
    row_numbers: list[int]
    columns: list[ColumnPreview]


class TablePreview(BaseModel):
    """How a file is read with the site's mapping."""

    sheets: list[SheetPreview] = Field(default_factory=list, description="One for each different set of headings")
    error: str | None = Field(default=None, description="Why the file cannot be used")
    row_counts: str | None = None
    warnings: list[str] = Field(default_factory=list)
    unusable: list[str] = Field(default_factory=list, description="The first rows and cells that were left out")
    statuses: dict[str, Literal["cancelled", "active"] | None] = Field(
        default_factory=dict, description="The values that may mean a cancellation, with any saved answer"
    )
    dates: DateOrder | None = Field(default=None, description="The saved order of day and month")


def format_page_error(error: OrcastError) -> str:
    """Return the message of `error`, naming the page's controls in place of the options that it has."""
    if not isinstance(error, OptionError):
        return str(error)
    return "".join(
        part
        if isinstance(part, str)
        else _CONTROL_NAMES.get(part.name) or f"{part.format_for_command_line()} on the command line"
        for part in error.parts
    )


def build_table_preview(file: FileContent, options: ImportOptions) -> TablePreview:
    """Read `file` and describe the result. A failure is reported in `error`, with as much as could be read."""
    preview = TablePreview(dates=options.mapping.dates)
    try:
        tables = read_tables(file, partial(is_known_heading, options=options))
        tables_by_headings = {tuple(table.headings): table for table in reversed(tables)}
        distinct_tables = [table for table in tables if tables_by_headings[tuple(table.headings)] is table]
        preview.sheets = [_build_sheet_preview(table, options) for table in distinct_tables[:_MAX_SHEETS]]
        cells = (
            {cell.casefold(): cell for table in tables for column in table.columns for cell in set(column)}
            if options.mapping.statuses
            else {}
        )
        preview.statuses = {cells[key]: answer for key, answer in options.mapping.statuses.items() if key in cells}
        # No record is kept, so no pseudonym is needed.
        options = replace(options, mapping=options.mapping.model_copy(update={"keep_staff_names": True}))
        summary = validate_tables([file], options, on_progress=lambda message: None).summary
    except OrcastError as error:
        preview.error = format_page_error(error)
        return preview
    preview.row_counts = summary.row_counts
    preview.warnings = summary.warnings[:_MAX_LISTED_ISSUES]
    preview.unusable = [*summary.unusable_rows, *summary.unusable_cells][:_MAX_LISTED_ISSUES]
    preview.statuses |= {
        status: options.mapping.statuses.get(status.casefold())
        for status in summary.unknown_statuses[:_MAX_LISTED_ISSUES]
    }
    return preview


def _build_sheet_preview(table: RawTable, options: ImportOptions) -> SheetPreview:
    saved_roles = options.mapping.columns
    try:
        roles = infer_layout(table, options).roles
    except OrcastError:  # `validate_tables` reports it, and the headings alone give the user a starting point.
        roles = [candidate.role if (candidate := infer_heading_role(heading)) else "" for heading in table.headings]
    columns = [
        ColumnPreview(
            heading=heading,
            role=saved_roles.get(heading.casefold(), role),
            is_saved=heading.casefold() in saved_roles,
            cells=[cell[:_MAX_CELL_LENGTH] for cell in cells[:_PREVIEW_ROWS]],
        )
        for heading, role, cells in zip(table.headings, roles, table.columns, strict=True)
        if heading or any(cells)
    ]
    return SheetPreview(
        name=table.name, row_numbers=list(table.row_numbers[:_PREVIEW_ROWS]), columns=columns[:_MAX_COLUMNS]
    )
