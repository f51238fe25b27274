"""Detection of an output format from a file name's suffix."""

import re
from pathlib import Path
from typing import Literal

from orcast.common.errors import OrcastError

FileFormat = Literal["csv", "tsv", "xlsx", "parquet", "jsonl"]

_FORMAT_BY_SUFFIX: dict[str, FileFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
# Excludes dates, and the suffixes that scripts give to temporary files.
_FORMAT_SUFFIX_PATTERN = re.compile(r"\.(?!(tmp|part|new|out)$)[a-z]{2,7}")


def get_table_format(path: Path) -> FileFormat:
    """Return the table format that the suffix of `path` selects.

    Call it before any expensive work, so that an unsupported suffix fails early.

    Raises:
        OrcastError: If the suffix names an unsupported format.
    """
    if file_format := _detect_format(path):
        return file_format
    raise OrcastError(
        f"{path}: orcast does not write {path.suffix} files; end the name with .xlsx, .csv, .parquet or .jsonl"
    )


def validate_records_file_name(path: Path) -> None:
    """Raise `OrcastError` unless the suffix of `path` selects JSON Lines."""
    if _detect_format(path) != "jsonl":
        raise OrcastError(f"{path}: records are written only as JSON Lines; end the name with .jsonl")


def _detect_format(path: Path) -> FileFormat | None:
    """Return None for an unsupported format. A name with no format suffix, such as /dev/stdout, selects JSON Lines."""
    suffix = path.suffix.lower()
    if not _FORMAT_SUFFIX_PATTERN.fullmatch(suffix):
        return "jsonl"
    return _FORMAT_BY_SUFFIX.get(suffix)
