"""Writes results in the format that a path's suffix names: nested rows as JSON Lines, or a flat table."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from orcast.common.file_formats import get_table_format
from orcast.common.files import open_atomic_binary

if TYPE_CHECKING:
    import pyarrow as pa

ResultRow = dict[str, Any]


def write_results(path: Path, lines: Iterable[ResultRow], build_table: Callable[[], pa.Table], sheet: str) -> None:
    """Write `lines` to `path` if it is JSON Lines, and otherwise the table that `build_table` returns."""
    if get_table_format(path) == "jsonl":
        with open_atomic_binary(path, private=True) as file:
            file.writelines(to_json(line) + b"\n" for line in lines)
        return
    from orcast.presentation.tables import write_table

    write_table(path, build_table(), sheet)
