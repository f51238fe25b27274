"""Construction of a text table from a file's rows: heading detection and cell normalization."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple

from orcast.common.errors import OrcastError

HeadingPredicate = Callable[[str], object]

_DATA_CELL = re.compile(r"\d{3}|\d[:/.-]\d|^\d+$")

MAX_BYTES = 2_000_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 100_000_000
HEADING_SEARCH_ROWS = 50  # the header must be within this many rows

_BATCH_ROWS = 5_000
_NULL_TOKENS = frozenset({"null", "(null)", "<null>", "n/a", "#n/a", "na", "<na>", "nan", "nat", "\\n", "-", "--"})
_MAX_NULL_TOKEN_LENGTH = max(map(len, _NULL_TOKENS))
# ANSI colour codes, control characters and zero-width spaces.
_INVISIBLE_CHARACTERS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff]")
_FULL_WIDTH_TO_ASCII = dict(zip(range(0xFF01, 0xFF5F), range(ord("!"), ord("~") + 1), strict=True))

_NumberedRow = tuple[int, Sequence[str]]


@dataclass(slots=True)
class RawTable:
    """A table of normalized text, stored by column.

    Attributes:
        name: The name in messages.
        headings: The heading of each column.
        columns: The cells of each column. A null value is "".
        row_numbers: The 1-based spreadsheet number of each row.
        misaligned_rows: The numbers of the rows that were skipped for having more cells than headings.
        separator: The delimiter, for a text file.
        encoding: The encoding, for a text file.
        title: The sheet's name, if any, and the text of each row above the header.
        struck_cells: By row number and column index, whether all or only part of a cell is struck through.
    """

    name: str
    headings: list[str]
    columns: list[list[str]]
    row_numbers: "array[int]"
    misaligned_rows: list[int] = field(default_factory=list)
    separator: str | None = None
    encoding: str | None = None
    title: list[str] = field(default_factory=list)
    struck_cells: dict[int, dict[int, bool]] = field(default_factory=dict)

    def iter_rows(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Iterate over the number and the cells of each row."""
        return zip(self.row_numbers, zip(*self.columns, strict=True), strict=True)


class HeadingScore(NamedTuple):
    """How much a row resembles a header: its counts of distinct known headings and of distinct non-empty cells."""

    known_count: int
    filled_count: int


def normalize_cell(cell: str) -> str:
    """Normalize the Unicode form and whitespace of `cell`. A null token such as `NULL` becomes ""."""
    if not (cell.isascii() and cell.isprintable()) or "  " in cell:
        cell = unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", cell))
        cell = " ".join(cell.translate(_FULL_WIDTH_TO_ASCII).split())
    cell = cell.strip()
    if len(cell) <= _MAX_NULL_TOKEN_LENGTH and cell.lower() in _NULL_TOKENS:
        return ""
    return cell


class _NormalizedCellCache(dict[str, str]):
    """Normalizes and interns each distinct cell once, since exports are highly repetitive."""

    def __missing__(self, cell: str) -> str:
        self[cell] = normalized = normalize_cell(cell)
        return normalized


def score_heading_row(row: Sequence[str], is_heading: HeadingPredicate) -> HeadingScore:
    """Score how much `row` resembles a header."""
    cells = {cell for cell in map(normalize_cell, row[:MAX_COLUMNS]) if cell}
    return HeadingScore(known_count=sum(1 for cell in cells if is_heading(cell)), filled_count=len(cells))


def build_raw_table(name: str, rows: Iterable[Sequence[str]], is_heading: HeadingPredicate) -> RawTable:
    """Find the header in `rows`, and build a table from the rows below it. Title rows above it are dropped.

    Args:
        name: The table's name in messages.
        rows: The rows of the file.
        is_heading: Returns a truthy value for a known heading.

    Raises:
        OrcastError: The table exceeds `MAX_COLUMNS` or `MAX_CELLS`.
    """
    numbered_rows = enumerate(rows, 1)
    top_rows = list(islice(numbered_rows, HEADING_SEARCH_ROWS))
    index = _find_heading_row([score_heading_row(row, is_heading) for _, row in top_rows])
    if index is None:
        return RawTable(name, [], [], array("q"))
    headings, indices = _extract_headings([row for _, row in top_rows], index, is_heading)
    heading_rows = [top_rows[index][1] for index in indices]
    if max(map(len, heading_rows)) > MAX_COLUMNS:
        raise OrcastError(f"{name} has more than {MAX_COLUMNS:,} columns")

    table = RawTable(name, headings, [[] for _ in headings], array("q"))
    table.title = [
        " ".join(dict.fromkeys(map(normalize_cell, row[:MAX_COLUMNS]))) for _, row in top_rows[: indices.start]
    ]
    first_rows = top_rows[indices.stop :]
    # Some exports have a trailing separator on every row except the header.
    max_row_length = max(len(headings), _compute_modal_row_length(first_rows))
    _append_rows(table, chain(first_rows, numbered_rows), heading_rows, max_row_length)
    return table


def _extract_headings(
    rows: list[Sequence[str]], best_index: int, is_heading: HeadingPredicate
) -> tuple[list[str], range]:
    """Return the headings in row `best_index`, merged with any adjacent header row, and the header's row range."""

    def normalize_row(index: int) -> list[str]:
        return [normalize_cell(cell) for cell in rows[index][:MAX_COLUMNS]]

    for upper_index in (best_index - 1, best_index):
        if not 0 <= upper_index < len(rows) - 1:
            continue
        if headings := _merge_heading_rows(normalize_row(upper_index), normalize_row(upper_index + 1), is_heading):
            return headings, range(upper_index, upper_index + 2)
    return normalize_row(best_index), range(best_index, best_index + 1)


def _find_heading_row(scores: list[HeadingScore]) -> int | None:
    """Return the index of the first row with the most known headings or, if none has any, the first over half full."""
    if any(score.known_count for score in scores):
        return scores.index(max(scores))
    max_filled_count = max((score.filled_count for score in scores), default=0)
    return next((index for index, score in enumerate(scores) if score.filled_count > max_filled_count / 2), None)


def _compute_modal_row_length(rows: list[_NumberedRow]) -> int:
    lengths = Counter(len(row) for _, row in rows if any(row))
    return max(lengths, key=lengths.__getitem__, default=0)


def _append_rows(
    table: RawTable, rows: Iterator[_NumberedRow], heading_rows: list[Sequence[str]], max_row_length: int
) -> None:
    width = len(table.headings)
    normalize = _NormalizedCellCache().__getitem__
    row_count = 0
    while batch := list(islice(rows, _BATCH_ROWS)):
        row_count += len(batch)
        if row_count * width > MAX_CELLS:
            raise OrcastError(f"{table.name} has more than {MAX_CELLS:,} cells; split it")
        accepted_rows = []
        for row_number, row in batch:
            # Paged reports repeat their headings.
            if row in heading_rows or not any(map(normalize, row)):
                continue
            if len(row) != width:
                if len(row) > max_row_length or any(map(normalize, row[width:])):
                    table.misaligned_rows.append(row_number)
                    continue
                padding = [""] * (width - len(row))
                row = [*row[:width], *padding]
            accepted_rows.append(row)
            table.row_numbers.append(row_number)
        for column, cells in zip(table.columns, zip(*accepted_rows, strict=True), strict=False):
            column.extend(map(normalize, cells))


def _merge_heading_rows(upper: list[str], lower: list[str], is_heading: HeadingPredicate) -> list[str] | None:
    """Merge a two-row header, such as `Scheduled` and `Actual` above `Start` and `End`.

    Return None if `upper` or `lower` is a title, a row of units or a data row.
    """
    if any(_DATA_CELL.search(cell) for cell in (*upper, *lower)) or _is_title(upper, lower):
        return None
    pairs = _pair_with_groups(upper, lower)
    lower_counts = Counter(lower)
    headings = []
    is_more_specific = False
    for group, subheading in pairs:
        combined = f"{group} {subheading}"
        if not group or not subheading or group == subheading:
            headings.append(subheading or group)
        elif is_heading(combined):
            headings.append(combined)
            is_more_specific = is_more_specific or bool(is_heading(subheading))
        elif is_heading(subheading) and lower_counts[subheading] == 1:
            headings.append(subheading)  # the group heading, such as `Details`, adds no information
        else:
            headings.append(combined)

    known_count = _count_known_headings(headings, is_heading)
    single_row_count = max(_count_known_headings(upper, is_heading), _count_known_headings(lower, is_heading))
    if known_count > single_row_count or (known_count == single_row_count and is_more_specific):
        return headings
    return None


def _is_title(upper: list[str], lower: list[str]) -> bool:
    """Return whether `upper` is a title: a single text that starts above the first column of `lower`."""
    first_column = next((index for index, cell in enumerate(lower) if cell), 0)
    return len(set(upper) - {""}) == 1 and any(upper[: first_column + 1]) and len(set(lower) - {""}) > 2


def _pair_with_groups(upper: list[str], lower: list[str]) -> list[tuple[str, str]]:
    """Pair each cell of `lower` with its group heading in `upper`.

    From a workbook, a merged cell is already in each of its columns. In a text export it is only in the first, so it is
    propagated to the right.
    """
    pairs = list(zip_longest(upper, lower, fillvalue=""))
    if any(left and left == right for left, right in pairwise(upper)):
        return pairs
    for index in range(1, len(pairs)):
        group, subheading = pairs[index]
        previous_group, previous_subheading = pairs[index - 1]
        is_one_word = subheading != "" and " " not in subheading.removesuffix(" Time").removesuffix(" time")
        if not group and previous_subheading and is_one_word:
            pairs[index] = (previous_group, subheading)
    return pairs


def _count_known_headings(headings: list[str], is_heading: HeadingPredicate) -> int:
    return sum(1 for heading in set(headings) if heading and is_heading(heading))
