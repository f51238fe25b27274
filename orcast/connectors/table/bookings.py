"""Parsing of the booking fields of each row, and estimation of when each booking was documented."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from orcast.common import limits
from orcast.common.arrays import BoolArray, FloatArray, IndexArray
from orcast.common.errors import OrcastError
from orcast.common.names import find_canonical_names
from orcast.common.numbers import is_number
from orcast.common.time import DAY, HOUR
from orcast.connectors.pseudonyms import is_staff_id, pseudonymize_staff
from orcast.connectors.table.mapped_table import (
    FieldColumns,
    MappedTable,
    OptionalCellError,
    RecordFields,
    compute_patient_keys,
    find_true_indices,
    get_row_fields,
    parse_label,
)
from orcast.connectors.table.numbers import NumberParser
from orcast.connectors.table.options import FALSE_TOKENS, LABEL_ROLES, TEXT_ROLES, TRUE_TOKENS
from orcast.connectors.table.schedule import qualify_rooms
from orcast.connectors.table.timestamps import TimestampColumn, compute_zone_offsets
from orcast.connectors.vocabulary import EMERGENCY

_EXCEL_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_NUMERIC_ATTRIBUTES = ("attributes.age", "attributes.bmi")
_STAFF_ROLES = ("surgeon", "anaesthetist")
_UNASSIGNED = re.compile(r"\W*(tb[acd]|unknown|unassigned|none|pending|n\.?n|onbekend)?\W*", re.IGNORECASE)
_MAX_TEXT_LENGTHS = {
    "procedure": limits.MAX_TEXT_LENGTH,
    "diagnosis": limits.MAX_TEXT_LENGTH,
    "note": limits.MAX_NOTE_LENGTH,
}


# The start time, or NaN, of each case that already has a booking from this table or an earlier one.
BookedStarts = dict[str, float]


@dataclass(frozen=True, slots=True)
class RowBookings:
    """The booking fields and times of every row of a table."""

    case_ids: list[str]
    columns: FieldColumns
    documented_at: TimestampColumn
    scheduled_start: TimestampColumn

    def iter_fields(self, rows: IndexArray) -> Iterator[RecordFields]:
        """Yield the fields of the booking record for each index in `rows`."""
        times = zip(
            rows.tolist(), self.documented_at.format_iso(rows), self.scheduled_start.format_iso(rows), strict=True
        )
        for index, documented_at, scheduled_start in times:
            booking = {"kind": "case", "case_id": self.case_ids[index], "documented_at": documented_at}
            booking |= get_row_fields(self.columns, index)
            if scheduled_start:
                booking["scheduled_start"] = scheduled_start
            yield booking


def parse_booking_columns(table: MappedTable, scheduled_minutes: FloatArray, is_synthetic: BoolArray) -> FieldColumns:
    """Parse the booking fields that do not depend on a case id or a time.

    Args:
        table: The table.
        scheduled_minutes: The booked duration of each row, or NaN.
        is_synthetic: The rows with generated times. Their room becomes an attribute.
    """
    columns: FieldColumns = {}
    for role in (*LABEL_ROLES, *TEXT_ROLES):
        if role in table.roles:
            columns[role] = table.parse_column(role, partial(_parse_text, table, role), None)
    if "building" in table.roles and "room" in columns:
        columns["room"] = qualify_rooms(columns["room"], table.get_cells("building"))
    if table.options.site != "main":
        row_sites = columns.get("site", [None] * table.row_count)
        columns["site"] = [site or table.options.site for site in row_sites]
    if "procedure_codes" in table.roles:
        columns["procedure_codes"] = _parse_procedure_codes(table)
    if not np.isnan(scheduled_minutes).all():
        columns["scheduled_minutes"] = [minutes if minutes > 0 else None for minutes in scheduled_minutes.tolist()]
    if "last_case" in table.roles:
        columns["last_case"] = table.parse_column("last_case", _parse_boolean, None)
    if "patient" in table.roles:
        columns["patient_key"] = compute_patient_keys(table)

    attributes = _parse_attribute_columns(table)
    # If the model's training data had synthetic times, the model reads the room as an attribute.
    if "room" in columns and "room" in table.options.training_config.attributes:
        attributes.setdefault("room", list(columns["room"]))
    if "room" in columns and is_synthetic.any():
        # Synthetic times would overlap within a room, and give false turnovers in training.
        room_attributes = attributes.setdefault("room", [None] * table.row_count)
        for index in find_true_indices(is_synthetic):
            room_attributes[index] = columns["room"][index] or room_attributes[index]
            columns["room"][index] = None
        table.add_note("Rows with synthetic times keep their room as an attribute, so they form no room schedule.")
    if len(attributes) > limits.MAX_NAMES_PER_RECORD:
        raise OrcastError(f"{table.name}: a case may have at most {limits.MAX_NAMES_PER_RECORD} attributes")
    if attributes:
        columns["attributes"] = [get_row_fields(attributes, index) or None for index in range(table.row_count)]
    return columns


def estimate_booking_times(
    table: MappedTable, days: FloatArray, starts: FloatArray, scheduled_starts: FloatArray
) -> TimestampColumn:
    """Estimate documentation times: the preceding midnight, and at least an hour before the start.

    An emergency is documented an hour before its start. `days` are days since 1970, and the starts are epoch seconds.
    """
    local_midnight = days * DAY
    offsets, _ = compute_zone_offsets(table, local_midnight)
    hour_before = np.fmin(starts, scheduled_starts) - HOUR
    elective_times = np.fmin(local_midnight - offsets, hour_before)
    is_emergency = np.array(table.parse_column("urgency", lambda cell: bool(EMERGENCY.search(cell)), False))
    is_short_notice = is_emergency & ~np.isnan(hour_before)
    return TimestampColumn(np.where(is_short_notice, hour_before, elective_times), offsets)


def merge_rows(columns: FieldColumns, target_index: int, source_index: int) -> None:
    """Merge row `source_index` into row `target_index` of the same case, as for a table with a row per procedure."""
    for name, column in columns.items():
        target_value = column[target_index]
        source_value = column[source_index]
        if target_value is None:
            column[target_index] = source_value
        elif source_value is None or source_value == target_value:
            continue
        elif name == "procedure" and source_value not in target_value.split("; "):
            column[target_index] = f"{target_value}; {source_value}"[: limits.MAX_TEXT_LENGTH]
        elif name == "scheduled_minutes":
            column[target_index] = max(target_value, source_value)
        elif name == "procedure_codes":
            column[target_index] = _deduplicate_codes(target_value + source_value)


def _parse_text(table: MappedTable, role: str, cell: str) -> str | None:
    _reject_excel_error(cell)
    spelling = table.spellings.get(role, {}).get(cell, cell)
    if spelling != cell:
        table.add_note(
            f"Names in {table.format_heading(role)} that differ only in capitals, spaces or punctuation count as one."
        )
    text = parse_label(spelling, _MAX_TEXT_LENGTHS.get(role, limits.MAX_NAME_LENGTH))
    if role == "room" and _UNASSIGNED.fullmatch(text):
        return None
    return _parse_staff(table, role, text) if role in _STAFF_ROLES else text


def unify_spellings(tables: Sequence[MappedTable]) -> None:
    """Give each room, service, site and person one spelling in all `tables`: the settings', or else the commonest."""
    sites = tables[0].options.sites
    rooms = [(name, room) for site in sites.values() for name, room in site.rooms.items()]
    preferred_names = {
        "site": list(sites),
        "room": [name for name, _ in rooms],
        "service": [service for _, room in rooms for service in room.services],
    }
    for role in ("site", "room", "service", *_STAFF_ROLES):
        cells = chain.from_iterable(table.get_cells(role) for table in tables if role in table.roles)
        spellings = find_canonical_names(filter(None, cells), preferred_names.get(role, ()))
        for table in tables:
            table.spellings[role] = spellings


def _parse_staff(table: MappedTable, role: str, text: str) -> str | None:
    if _UNASSIGNED.fullmatch(text):
        return None
    keeps_names = table.options.mapping.keep_staff_names or table.options.training_config.keep_staff_names
    code = text
    if not keeps_names and not is_staff_id(text):
        code = pseudonymize_staff(text, table.pseudonym_key)
        table.add_note(f"Names and logins in {table.format_heading(role)} were replaced by codes.")
    if (is_known_staff := table.options.is_known_staff) is None or is_known_staff(role, code):
        return code
    # A model may know a person by another spelling, by the raw text of the live feed, or by 0.1.0's unkeyed pseudonym.
    words = re.findall(r"[^\W_]+", text)
    spellings = [spelling for spelling, name in table.spellings[role].items() if name == text]
    spellings += [text, " ".join(words), "".join(words), " ".join(words).replace(" ", ". ", 1), ", ".join(words)]
    keys = () if code == text else (table.pseudonym_key, "")
    codes = (
        code for spelling in spellings for code in (*(pseudonymize_staff(spelling, key) for key in keys), spelling)
    )
    return next((known_code for known_code in codes if is_known_staff(role, known_code)), code)


def _reject_excel_error(cell: str) -> None:
    if _EXCEL_ERROR.fullmatch(cell):
        raise OptionalCellError("contains a formula error")


def _parse_procedure_codes(table: MappedTable) -> list[list[str] | None]:
    """Return the distinct codes of each row. They may be in several columns, and a cell may have several."""
    columns_and_roles = zip(table.raw.columns, table.layout.roles, strict=True)
    columns = [column for column, role in columns_and_roles if role == "procedure_codes"]
    rows = [";".join(cells) for cells in zip(*columns, strict=True)]
    codes = {row: _split_codes(row) or None for row in set(rows)}
    return [codes[row] for row in rows]


def _split_codes(text: str) -> list[str]:
    parts = [part.strip() for part in re.split("[;,|]", text)]
    return _deduplicate_codes([parse_label(part[: limits.MAX_NAME_LENGTH]) for part in parts if part])


def _deduplicate_codes(codes: list[str]) -> list[str]:
    return list(dict.fromkeys(codes))[: limits.MAX_NAMES_PER_RECORD]


def _parse_boolean(cell: str) -> bool:
    word = parse_label(cell).lower()
    if word not in TRUE_TOKENS | FALSE_TOKENS:
        raise ValueError("is neither yes nor no")
    return word in TRUE_TOKENS


def _parse_attribute_columns(table: MappedTable) -> FieldColumns:
    attributes: FieldColumns = {}
    for role in table.find_prefixed_roles("attributes."):
        parse = partial(_parse_attribute, role, NumberParser(table, role))
        attributes[role.removeprefix("attributes.")] = table.parse_column(role, parse, None)
    return attributes


def _parse_attribute(role: str, number_parser: NumberParser, cell: str) -> float | bool | str | None:
    _reject_excel_error(cell)
    if role == "attributes.pinned":
        return _parse_boolean(cell)
    if is_number(cell):
        return number_parser.parse_cell(cell)
    if role in _NUMERIC_ATTRIBUTES:
        raise OptionalCellError("is not a number")
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    return parse_label(cell, limits.MAX_TEXT_LENGTH)
