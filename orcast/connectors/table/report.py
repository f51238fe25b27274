"""The report of an import: column roles, skipped rows, and a mapping file template."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from orcast.common.arguments import ProgressCallback
from orcast.common.files import is_stream, open_atomic_text
from orcast.common.numbers import is_number, parse_number
from orcast.config.import_config import normalize_heading
from orcast.connectors.table.mapped_table import MappedTable
from orcast.connectors.table.options import quote_toml

_TEMPLATE_HEADER = """\
# The role that orcast inferred for each column. Edit this, and import again with --mapping.
# A role of "" leaves a column out. Map only what was known before surgery, and no names or record numbers.
#   The case:  case_id, date, site, building, room, procedure, procedure_codes, diagnosis, note, service, surgeon,
#              anaesthetist, urgency, anaesthesia_type, last_case, cancelled, attributes.ANY_NAME,
#              patient (becomes a pseudonym), scheduled_start, scheduled_end, documented_at
#   Times:     room_in, anaesthesia_start, intubation, procedure_start, closing, procedure_finish, extubation,
#              anaesthesia_stop, room_out, events.ANY_NAME; add _date for a time's own date column
#   Durations: scheduled_minutes, room_minutes, anaesthesia_minutes, procedure_minutes; or _hours, or _seconds
#   A row for each entry: event, signal, drug, value, dose, unit, action, signals.ANY_NAME, occurred_at, documented_at
version = 1

[columns]
"""
_SUGGESTIONS_HEADER = (
    "\n# These were left out. To use one, delete the # before it, but only if it was known before surgery.\n"
)

# These patterns apply to a normalized heading, whose words are joined by underscores.
_RECORD_NUMBER_HEADING = re.compile(r"(^|_)(mrn|bsn|nhs|ssn)(_|$)|^(pati[eë]nt(en)?|pat|pt)_?(id|key|code|no|nr|num|#)")
_PERSONAL_HEADING = re.compile(
    r"name|naam|(^|_)(nom|nombre|dob|zip|mail)(_|$)|birth|geboorte|geburt|naissance|nacimiento"
    r"|addres|adres|phone|telefo|post_?code|email|^(patient|patiënt|paciente)$"
    r"|nurse|verpleegk|pflegek|infirmi|enfermer|doctor|physician|surgeon|chirurg|resident|assistant|staff|_by$"
)
_CLOCK = re.compile(r"\d:\d\d")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}")
_PERSON_NAME = re.compile(r"[^\W\d]{2,}(, ?| [A-Z]\.? | (?=[A-Z]))[^\W\d]{2,}|^(Dr|Mr|Mrs|Ms)\b")

_MAX_EXAMPLES = 6
_MAX_CATEGORIES = 30
_MIN_CASES_PER_EXAMPLE = 5  # a rarer value could identify a patient
_MAX_EXAMPLE_LENGTH = 30
_MAX_MEASUREMENT = 9_999  # a larger number may be an identifier
_MAX_NAME_LENGTH = 100
_SAMPLED_ROWS = 20_000

_MAX_LISTED_ROWS = 20
_MAX_NOTED_ROWS = 4
_MAX_HEADING_WIDTH = 40


class _RowIssue(NamedTuple):
    table: str
    row: int
    reason: str


class ImportSummary(NamedTuple):
    """What became of the rows of an import.

    Attributes:
        row_counts: A sentence that accounts for every row.
        warnings: Readings and values that the user should check.
        unusable_rows: The location and reason of each rejected row.
        unusable_cells: The location and reason of each cell that was dropped from a usable row.
        unknown_statuses: The values that may mean a cancellation. A mapping's `statuses` can settle them.
    """

    row_counts: str
    warnings: list[str]
    unusable_rows: list[str]
    unusable_cells: list[str]
    unknown_statuses: list[str]

    def format_notes(self, result_name: str) -> list[str]:
        """Return the sentences to show beside a "plan" or "review", whose reader does not see the import's messages."""
        notes = [self.row_counts, *self.warnings]
        for issues, subject in ((self.unusable_rows, "Rows"), (self.unusable_cells, "Cells")):
            if issues:
                suffix = "; and more" if len(issues) > _MAX_NOTED_ROWS else ""
                notes.append(
                    f"{subject} that cannot be read are missing from this {result_name}: "
                    f"{'; '.join(issues[:_MAX_NOTED_ROWS])}{suffix}."
                )
        return notes


def report_column_roles(table: MappedTable, on_progress: ProgressCallback) -> None:
    """Report the kind of `table` and the role of each column to `on_progress`."""
    summary = f"{table.name}: {table.row_count:,} rows of {table.layout.kind}"
    if table.raw.encoding not in (None, "ascii", "utf-8", "UTF-8-SIG"):
        summary += f", read as {table.raw.encoding}"
    on_progress(summary)
    headings = [heading[:_MAX_HEADING_WIDTH] for heading in table.raw.headings]
    width = max(map(len, headings))
    for index, (heading, role) in enumerate(zip(headings, table.layout.roles, strict=True)):
        conflict = table.layout.role_conflicts.get(index)
        skip_label = f"(left out: {conflict})" if conflict else "(left out)"
        if heading:
            on_progress(f"  {heading:<{width}}  ->  {role or skip_label}")
        elif any(table.raw.columns[index]):
            on_progress(f"  Column {index + 1} has no heading, and was left out.")


def write_mapping_template(tables: list[MappedTable], on_progress: ProgressCallback, output_path: Path | None) -> None:
    """Write a mapping template next to `output_path`, unless that is None or a stream, or the template exists."""
    path = _build_sidecar_path(output_path, "mapping.toml")
    if path is None or not tables:
        return
    if not path.exists():  # an existing file may have been edited
        with open_atomic_text(path, private=True) as file:
            file.write(_build_mapping_template(tables))
    on_progress(f"To change any of this, edit {path} and import again with --mapping {path}")


def summarize_import(
    tables: list[MappedTable], on_progress: ProgressCallback, output_path: Path | None
) -> ImportSummary:
    """Report the warnings, rejected rows, dropped cells and row counts of `tables` to `on_progress`, and return them.

    If there are more than `_MAX_LISTED_ROWS` and `output_path` is a file, the full list is written next to it.
    """

    def format_issue(issue: _RowIssue) -> str:
        location = f"{issue.table}, row {issue.row}" if len(tables) > 1 else f"row {issue.row}"
        return f"{location}: {issue.reason}"

    row_issues = [_RowIssue(table.name, *issue) for table in tables for issue in table.list_unusable_rows()]
    cell_issues = [_RowIssue(table.name, *issue) for table in tables for issue in table.list_dropped_cells()]
    is_long_list = max(len(row_issues), len(cell_issues)) > _MAX_LISTED_ROWS
    path = _build_sidecar_path(output_path, "unusable.csv") if is_long_list else None
    for issues, noun, suffix in ((row_issues, "row", ""), (cell_issues, "cell", ", of rows that were kept")):
        if not issues:
            continue
        on_progress(f"{len(issues):,} unusable {noun if len(issues) == 1 else noun + 's'} left out{suffix}:")
        listed_issues = issues[:_MAX_LISTED_ROWS] if path else issues
        for issue in listed_issues:
            on_progress(f"  {format_issue(issue)}")
        if len(listed_issues) < len(issues):
            on_progress(f"  and {len(issues) - len(listed_issues):,} more; all are in {path}")
    if path:
        _write_issues(path, row_issues, cell_issues)
    warnings = [
        f"Warning: {table.name}: {warning}" if len(tables) > 1 else f"Warning: {warning}"
        for table in tables
        for warning in table.warnings
    ]
    row_counts = _format_row_counts(tables, len(row_issues))
    for line in (*warnings, row_counts):
        on_progress(line)
    statuses = list(dict.fromkeys(status for table in tables for status in table.unknown_statuses))
    return ImportSummary(
        row_counts, warnings, list(map(format_issue, row_issues)), list(map(format_issue, cell_issues)), statuses
    )


def _format_row_counts(tables: list[MappedTable], rejected_count: int) -> str:
    counts = Counter[str]()
    for table in tables:
        label = "kept" if table.layout.kind == "cases" else f"kept as {table.layout.kind}"
        counts[label] += table.row_count - len(table.rejection_reasons) - table.merged_count - table.cancelled_count
        counts["cancelled"] += table.cancelled_count
        counts["merged into another row's case"] += table.merged_count
        counts["used as headings"] += len(table.section_rows)
    parts = [f"{count:,} {label}" for label, count in counts.items() if count]
    row_count = counts.total() + rejected_count
    total = "1 row" if row_count == 1 else f"{row_count:,} rows"
    return f"Of {total}: {', '.join([*parts, f'{rejected_count:,} left out'])}."


def _write_issues(path: Path, row_issues: list[_RowIssue], cell_issues: list[_RowIssue]) -> None:
    with open_atomic_text(path) as file:
        file.write("\N{BYTE ORDER MARK}")  # for Excel on Windows
        writer = csv.writer(file)
        writer.writerow(["table", "row", "reason"])
        # The prefixes prevent a spreadsheet from evaluating a cell as a formula.
        writer.writerows((f"in {name}", row_number, f"because {reason}") for name, row_number, reason in row_issues)
        writer.writerows(
            (f"in {name}", row_number, f"only one cell, because {reason}") for name, row_number, reason in cell_issues
        )


def _build_sidecar_path(output_path: Path | None, suffix: str) -> Path | None:
    """Return the path with `suffix` next to `output_path`, or None if that is None, a pipe or a device."""
    if output_path is None or is_stream(output_path):
        return None
    return output_path.with_name(f"{output_path.stem}.{suffix}")


class _RoleSuggestion(NamedTuple):
    heading: str
    role: str
    contents: str


def _build_mapping_template(tables: list[MappedTable]) -> str:
    """Return a TOML mapping with the role of each used column, and a commented suggestion for each skipped one."""
    # Tables may share a heading, ignoring case. Each role of that heading is stored with its first spelling.
    headings_by_casefold: dict[str, dict[str, str]] = {}
    suggestions: dict[str, _RoleSuggestion] = {}
    for table in tables:
        for heading, role, cells in zip(table.raw.headings, table.layout.roles, table.raw.columns, strict=True):
            if heading and any(cells):
                headings_by_casefold.setdefault(heading.casefold(), {}).setdefault(role, heading)
            if heading and not role:
                suggestions.setdefault(heading.casefold(), _suggest_role(table, heading, cells))

    mapped_lines = []
    for heading_casefold, headings_by_role in headings_by_casefold.items():
        # A heading with several roles is commented out, so that its role is inferred again.
        comment = "# " if len(headings_by_role) > 1 else ""
        for role, heading in headings_by_role.items():
            if role:
                mapped_lines.append(f"{comment}{quote_toml(heading)} = {quote_toml(role)}\n")
                suggestions.pop(heading_casefold, None)
    suggestion_lines = [
        f"# {quote_toml(suggestion.heading)} = {quote_toml(suggestion.role)}  # {suggestion.contents}\n"
        for suggestion in suggestions.values()
    ]
    if suggestion_lines:
        suggestion_lines.insert(0, _SUGGESTIONS_HEADER)
    return "".join([_TEMPLATE_HEADER, *mapped_lines, *suggestion_lines])


def _suggest_role(table: MappedTable, heading: str, cells: list[str]) -> _RoleSuggestion:
    """Suggest a role for a skipped column, and summarize `cells` without revealing identifying values."""
    key = normalize_heading(heading)
    name = key[:_MAX_NAME_LENGTH] or "unnamed"
    is_case_table = table.layout.kind == "cases"
    counts = Counter(cell[:_MAX_NAME_LENGTH] for cell in cells[:: 1 + len(cells) // _SAMPLED_ROWS] if cell)
    if _RECORD_NUMBER_HEADING.search(key) and is_case_table:
        return _RoleSuggestion(heading, "patient", "record numbers, which would become pseudonyms")
    if _RECORD_NUMBER_HEADING.search(key) or _PERSONAL_HEADING.search(key):
        return _RoleSuggestion(heading, "", "may identify someone")
    if not counts:
        return _RoleSuggestion(heading, "", "empty")
    if _matches_majority(counts, _CLOCK):
        return _RoleSuggestion(heading, f"events.{name}" if is_case_table else "", "times")
    if _matches_majority(counts, _DATE):
        return _RoleSuggestion(heading, "", "dates")

    numbers = _parse_distinct_numbers(counts)
    if numbers and max(map(abs, numbers)) <= _MAX_MEASUREMENT:
        family = {"cases": "attributes", "events": "attributes", "vitals": "signals"}.get(table.layout.kind)
        contents = f"numbers from {min(numbers):g} to {max(numbers):g}" if len(numbers) > 1 else "one number"
        return _RoleSuggestion(heading, f"{family}.{name}" if family else "", contents)
    if numbers:
        return _RoleSuggestion(heading, "", "long numbers, perhaps identifiers")
    return _RoleSuggestion(
        heading, f"attributes.{name}" if is_case_table else "", _summarize_texts(counts, include_examples=is_case_table)
    )


def _matches_majority(counts: Counter[str], pattern: re.Pattern[str]) -> bool:
    return sum(count for cell, count in counts.items() if pattern.search(cell)) > counts.total() / 2


def _parse_distinct_numbers(counts: Counter[str]) -> list[float]:
    """Return the distinct numbers in `counts` if most cells are numeric, and otherwise []."""
    cells = [cell for cell in counts if is_number(cell)]
    if sum(counts[cell] for cell in cells) <= counts.total() / 2:
        return []
    try:
        return [parse_number(cell, "comma") if "," in cell else parse_number(cell) for cell in cells]
    except ValueError:  # too large to be anything but an identifier
        return [float("inf")]


def _summarize_texts(counts: Counter[str], *, include_examples: bool) -> str:
    summary = "one text" if len(counts) == 1 else f"{len(counts):,} different texts"
    if not include_examples or len(counts) > _MAX_CATEGORIES or _matches_majority(counts, _PERSON_NAME):
        return summary
    common_values = [cell for cell, count in counts.most_common(_MAX_EXAMPLES) if count >= _MIN_CASES_PER_EXAMPLE]
    examples = ", ".join(quote_toml(cell[:_MAX_EXAMPLE_LENGTH]) for cell in common_values)
    return f"{summary}, such as {examples}" if examples else summary
