"""Reading and writing records as JSON Lines files."""

import gzip
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from orcast.common.errors import OrcastError
from orcast.common.file_formats import validate_records_file_name
from orcast.common.files import GZIP_ERRORS, open_atomic_text
from orcast.common.limits import MAX_RECORD_BYTES
from orcast.schemas.records import Record, parse_measurement_case_id, parse_record, serialize_record


def read_records(
    path: Path, character_range: range = range(sys.maxsize), *, skip_measurements: bool = False
) -> Iterator[Record]:
    """Yield the records of a JSON Lines file.

    Args:
        path: The file. It is decompressed if its suffix is `.gz`.
        character_range: Only lines that start at a character offset in this range are parsed.
        skip_measurements: Whether to skip vitals and medications, except one that is the first record of its case.

    Raises:
        OrcastError: If the file is not UTF-8, is truncated, or has an invalid line.
    """
    open_file = gzip.open if path.suffix == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            records = _parse_lines(
                path, iter(partial(file.readline, MAX_RECORD_BYTES + 1), ""), character_range, skip_measurements
            )
            # Parsing in batches is a sixth faster than alternating between the parser and the consumer.
            while batch := list(islice(records, 200)):
                yield from batch
    except UnicodeDecodeError:
        raise OrcastError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except GZIP_ERRORS:
        raise OrcastError(f"{path} is a truncated or invalid gzip file") from None


def _parse_lines(path: Path, lines: Iterable[str], character_range: range, skip_measurements: bool) -> Iterator[Record]:
    position = 0
    seen_case_ids: set[str] = set()
    for line_number, line in enumerate(lines, 1):
        if position >= character_range.stop:
            return
        is_selected = position >= character_range.start and not line.isspace()
        position += len(line)
        if not is_selected or (skip_measurements and parse_measurement_case_id(line) in seen_case_ids):
            continue
        try:
            record = parse_record(line)
        except OrcastError as error:
            raise OrcastError(f"{path}, line {line_number}: {error}") from None
        if skip_measurements:
            seen_case_ids.add(record.case_id)
        yield record


def write_records(path: Path, records: Iterable[Record]) -> int:
    """Stream `records` atomically to an owner-only JSON Lines file at `path`, and return the record count."""
    validate_records_file_name(path)
    record_count = 0
    with open_atomic_text(path, private=True) as file:
        for record in records:
            file.write(serialize_record(record) + "\n")
            record_count += 1
    return record_count
