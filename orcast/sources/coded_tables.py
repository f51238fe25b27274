"""Reads the procedure code model's input tables: cases with their codes, and relative values."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.numbers import parse_number
from orcast.connectors.table.reader import read_tables
from orcast.models.codes.model import CodedCase
from orcast.models.codes.queries import CodeQuery, sort_primary_first
from orcast.models.preop.features import parse_attribute
from orcast.presentation.text import format_count

_TEXT_COLUMNS = ("note", "diagnosis", "surgeon", "case_type")
_NUMERIC_COLUMNS = ("age", "scheduled_minutes")
_COLUMNS = (
    "procedure",
    "code",
    "value",
    "case_id",
    "patient_key",
    "hospital",
    "minutes",
    *_TEXT_COLUMNS,
    *_NUMERIC_COLUMNS,
)
_COLUMN_ALIASES = {"codes": "code", "procedure_code": "code", "procedure_codes": "code", "rvu": "value"}


def read_training_cases(
    path: Path, relative_values: Path | None, encoding: str | None, on_progress: ProgressCallback
) -> list[CodedCase]:
    """Read the rows of `path` that have a code, with each row's primary code first.

    Args:
        path: A table with the columns `procedure` and `code`.
        relative_values: A table of codes and values. The code with the highest value is primary.
        encoding: The text encoding, or None to detect it.
        on_progress: Receives the counts of skipped rows and of codes with no value.
    """
    values = read_relative_values(relative_values)
    all_cases = read_cases(path, ["procedure", "code"], encoding)
    cases = [case._replace(codes=sort_primary_first(case.codes, values)) for case in all_cases if case.codes]
    if not cases:
        raise OrcastError(f"{path}: no row has a code")
    if len(cases) < len(all_cases):
        on_progress(f"Left out {format_count(len(all_cases) - len(cases), 'row')} with no code")
    codes_without_value = {code for case in cases for code in case.codes} - set(values)
    if relative_values and codes_without_value:
        on_progress(f"{len(codes_without_value):,} codes are not in {relative_values}; they rank below those that are")
    return cases


def read_cases(path: Path, required_columns: Sequence[str], encoding: str | None) -> list[CodedCase]:
    """Read every non-empty row of `path`, which must have each of `required_columns` exactly once."""
    cases = []
    for row_number, row in _iter_rows(path, required_columns, encoding):
        context: dict[str, str | float] = {name: row[name] for name in _TEXT_COLUMNS if name in row}
        context |= {
            name: value for name in _NUMERIC_COLUMNS if (value := _parse_numeric_cell(path, row_number, row, name))
        }
        codes = sort_primary_first(re.split("[;,|]", row.get("code", "")), {})
        query = CodeQuery(row.get("procedure", ""), context)
        minutes = _parse_numeric_cell(path, row_number, row, "minutes")
        cases.append(
            CodedCase(
                row_number, row.get("case_id"), row.get("patient_key"), query, codes, minutes, row.get("hospital")
            )
        )
    return cases


def read_relative_values(path: Path | None) -> dict[str, float]:
    """Read the highest value of each code from the table at `path`. Return {} if `path` is None."""
    if path is None:
        return {}
    values = dict[str, float]()
    for row_number, row in _iter_rows(path, ["code", "value"], None):
        # Published tables repeat a code for each modifier.
        if "code" in row and (value := _parse_numeric_cell(path, row_number, row, "value")) is not None:
            values[row["code"]] = max(value, values.get(row["code"], value))
    return values


def _iter_rows(
    path: Path, required_columns: Sequence[str], encoding: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's number and its non-empty cells by column name."""
    tables = read_tables(path, lambda heading: _normalize_heading(heading) in _COLUMNS, encoding=encoding)
    table = max(
        tables, key=lambda candidate: len(set(map(_normalize_heading, candidate.headings)) & set(required_columns))
    )
    names = [_normalize_heading(heading) for heading in table.headings]
    for name in required_columns:
        if names.count(name) != 1:
            raise OrcastError(f"{table.name} needs one column headed {name!r}, and has {names.count(name)}")
    if table.misaligned_rows:
        raise OrcastError(
            f"{table.name}, row {table.misaligned_rows[0]}: more cells than headings; put its text in quotes"
        )
    for row_number, cells in table.iter_rows():
        yield row_number, {name: cell for name, cell in zip(names, cells, strict=True) if cell}


def _normalize_heading(heading: str) -> str:
    name = "_".join(re.findall(r"[^\W_]+", heading.casefold()))
    return _COLUMN_ALIASES.get(name, name)


def _parse_numeric_cell(path: Path, row_number: int, row: dict[str, str], name: str) -> float | None:
    if name not in row:
        return None
    # An age may be text, such as "3 years 4 months".
    if name == "age" and isinstance(years := parse_attribute(row[name]), float):
        return years
    try:
        return parse_number(row[name])
    except ValueError as error:
        raise OrcastError(f"{path}, row {row_number}: {name} {error}") from None
