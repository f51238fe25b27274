"""Converts records to a flat Arrow table, and its rows back to the fields of records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from orcast.schemas.records import Record

if TYPE_CHECKING:
    import pyarrow as pa

_LEADING_COLUMNS = ("kind", "case_id", "documented_at")
# Each key of these fields has a column, such as `attributes.age`. So has each item of `procedure_codes`, from 1.
_NESTED_FIELDS = ("attributes", "values", "procedure_codes")
# An Arrow column has one type, so an attribute of mixed types has a column for each, such as `attributes.age:text`.
_SUFFIX_BY_TYPE: dict[type, str] = {str: ":text", bool: ":boolean"}


def flatten_record(record: Record) -> dict[str, Any]:
    """Return the scalar cells of `record`, by column name."""
    cells = {name: getattr(record, name) for name in _LEADING_COLUMNS}
    for name, value in record:
        if name in _NESTED_FIELDS:
            items = value.items() if isinstance(value, dict) else enumerate(value, 1)
            cells.update((f"{name}.{key}", item) for key, item in items)
        elif value is not None:
            cells[name] = value
    return cells


def unflatten_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `flatten_record`. Null cells are omitted."""
    fields: dict[str, Any] = {}
    for column, cell in row.items():
        name, _, key = column.partition(".")
        if cell is None:
            continue
        if not key or name not in _NESTED_FIELDS:
            fields[column] = cell
        elif name == "procedure_codes":
            fields[name] = [*fields.get(name, ()), cell]
        else:
            fields.setdefault(name, {})[key.removesuffix(_SUFFIX_BY_TYPE.get(type(cell), ""))] = cell
    return fields


def build_record_table(records: Iterable[Record], timezone: str) -> pa.Table:
    """Return a row for each of `records`, with times in `timezone`."""
    import pyarrow as pa

    rows = [flatten_record(record) for record in records]
    columns = {}
    for name in dict.fromkeys([*_LEADING_COLUMNS, *(name for row in rows for name in row)]):
        cells = [row.get(name) for row in rows]
        cell_types = {type(cell) for cell in cells if cell is not None}
        if len(cell_types) <= 1:
            columns[name] = pa.array(cells, pa.timestamp("us", timezone) if datetime in cell_types else None)
            continue
        for cell_type in sorted(cell_types, key=str):
            column_name = name + _SUFFIX_BY_TYPE.get(cell_type, "")
            columns[column_name] = pa.array([cell if type(cell) is cell_type else None for cell in cells])
    return pa.table(columns)
