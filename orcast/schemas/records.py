"""Input records: bookings, events, vitals and medications."""

import re
from collections.abc import Callable, KeysView, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError
from pydantic_core import from_json
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from orcast.common import limits
from orcast.common.errors import OrcastError, format_validation_error
from orcast.schemas.base import Instant

Name = Annotated[str, StringConstraints(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
Label = Annotated[str, StringConstraints(max_length=limits.MAX_NAME_LENGTH)]
Text = Annotated[str, StringConstraints(max_length=limits.MAX_TEXT_LENGTH)]
Number = Annotated[float, Field(allow_inf_nan=False, ge=-limits.MAX_MAGNITUDE, le=limits.MAX_MAGNITUDE)]

OPENING_MILESTONES = ("room_in", "anaesthesia_start", "intubation", "procedure_start")
CLOSING_MILESTONES = ("closing", "procedure_finish", "extubation", "anaesthesia_stop", "room_out")
MILESTONES = OPENING_MILESTONES + CLOSING_MILESTONES
RECOVERY_EVENTS = ("recovery_in", "recovery_out")
ROOM_ESTIMATE = "room_estimate"  # the event that carries a room's own estimate of its remaining minutes

_RECOVERY_BYPASS_PATTERN = re.compile(
    r"\b(?:[a-z]{0,3}icu|itu|hdu|ccu|intensive|critical|bypass|direct)", re.IGNORECASE
)
_RECOVERY_PATTERN = re.compile(r"\b(?:pacu|recovery)\b", re.IGNORECASE)
_FALSE_VALUES = ("", "-", "0", "0.0", "false", "n", "no")

SpanName = Literal["anaesthesia", "room"]


class Span(NamedTuple):
    """The pair of milestones that delimits a running case."""

    name: SpanName
    start: str
    stop: str


SPANS: dict[SpanName, Span] = {
    "anaesthesia": Span("anaesthesia", "anaesthesia_start", "anaesthesia_stop"),
    "room": Span("room", "room_in", "room_out"),
}


class BaseRecord(BaseModel):
    # Without `extra="forbid"`, a misspelt field would be dropped silently.
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    case_id: Name
    documented_at: Instant
    id: Name | None = None
    retracted: bool = False
    version: int = Field(default=1, ge=1, le=1)

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


# pandas then builds a column from each field in a list of records. It would otherwise iterate (name, value) tuples.
Mapping.register(BaseRecord)


class CaseRecord(BaseRecord):
    """The booking. A later one replaces the earlier one."""

    kind: Literal["case"] = "case"
    site: Name = "main"
    room: Label | None = None
    procedure: Text | None = None
    procedure_codes: list[Label] = Field(default_factory=list, max_length=limits.MAX_NAMES_PER_RECORD)
    diagnosis: Text | None = None
    note: Annotated[str, StringConstraints(max_length=limits.MAX_NOTE_LENGTH)] | None = None
    scheduled_start: Instant | None = None
    scheduled_minutes: Annotated[float, Field(allow_inf_nan=False, ge=0, le=limits.MAX_CASE_MINUTES)] | None = None
    surgeon: Label | None = None
    anaesthetist: Label | None = None
    service: Label | None = None
    urgency: Label | None = None
    anaesthesia_type: Label | None = None
    last_case: bool | None = None
    patient_key: Label | None = None
    cancelled: bool = False
    attributes: dict[Name, bool | Number | Annotated[Text, Field(coerce_numbers_to_str=False)]] = Field(
        default_factory=dict, max_length=limits.MAX_NAMES_PER_RECORD
    )

    @property
    def pinned(self) -> bool:
        """Whether the `pinned` attribute is set to anything other than a false value such as "no" or "0"."""
        return str(self.attributes.get("pinned", "")).strip().lower() not in _FALSE_VALUES

    @property
    def bypasses_recovery(self) -> bool:
        """Whether the `destination` attribute is a critical-care unit or a bypass. "PACU then ICU" is neither."""
        destination = str(self.attributes.get("destination", ""))
        if bypass := _RECOVERY_BYPASS_PATTERN.search(destination):
            return bypass[0].lower() == "bypass" or not _RECOVERY_PATTERN.search(destination)
        return False


class EventRecord(BaseRecord):
    """A milestone or any other event, with a number if it has one."""

    kind: Literal["event"] = "event"
    name: Name
    occurred_at: Instant
    value: Number | None = None


class VitalsRecord(BaseRecord):
    """One frame of readings, by signal name."""

    kind: Literal["vitals"] = "vitals"
    values: dict[Name, Number] = Field(max_length=limits.MAX_NAMES_PER_RECORD)
    occurred_at: Instant


class MedicationRecord(BaseRecord):
    """Something done with a drug: given, started, stopped, a change of rate."""

    kind: Literal["medication"] = "medication"
    name: Name
    action: Name = "given"
    dose: Number | None = None
    unit: Label | None = None
    occurred_at: Instant


Record = CaseRecord | EventRecord | VitalsRecord | MedicationRecord

_RECORD_ADAPTER: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])
# Calling the validator directly avoids the adapter's overhead, a seventh of the time per line.
_validate_line: Callable[[str | bytes], Record] = _RECORD_ADAPTER.validator.validate_json


class _RecordHeader(TypedDict):
    kind: str
    case_id: str


_HEADER_VALIDATOR = TypeAdapter(_RecordHeader).validator
# The prefix of almost every measurement line. Matching it is three times faster than parsing.
_MEASUREMENT_PREFIX_PATTERN = re.compile(r'\{"kind": ?"(?:vitals|medication)", ?"case_id": ?"([^"\\]*)"')


def parse_record(line: str | bytes) -> Record:
    """Parse one record from a line of JSON.

    Args:
        line: One JSON object, of at most `MAX_RECORD_BYTES`.

    Returns:
        The record of the class that its `kind` selects.

    Raises:
        OrcastError: If `line` is invalid. The message names the field and the cause, and contains no value.
    """
    if len(line) > limits.MAX_RECORD_BYTES:
        raise OrcastError(f"the record is longer than {limits.MAX_RECORD_BYTES:,} bytes")
    try:
        return _validate_line(line)
    except ValidationError:
        pass
    try:
        return _RECORD_ADAPTER.validate_python(_normalize_fields(from_json(line)))
    except ValidationError as error:
        if error.errors()[0]["type"].startswith("union_tag"):
            raise OrcastError("kind: must be case, event, vitals or medication") from None
        raise OrcastError(format_validation_error(error)) from None
    except ValueError as error:
        raise OrcastError(f"not one JSON object on one line: {error}") from None


def parse_measurement_case_id(line: str) -> str | None:
    """Return the `case_id` of a vitals or medication `line`, or None for any other. Other fields are not validated."""
    # A line with two records, as from a bad concatenation of files, must not be skipped as one.
    if (
        (match := _MEASUREMENT_PREFIX_PATTERN.match(line))
        and line.endswith("}\n")
        and line.find('"kind"', match.end()) < 0
    ):
        return match[1]
    try:
        header: _RecordHeader = _HEADER_VALIDATOR.validate_json(line)
    except ValidationError:
        return None
    return header["case_id"] if header["kind"] in ("vitals", "medication") else None


def _normalize_fields(fields: Any) -> Any:
    """Normalize export variations: nulls for absent values, capitalized keys, and retractions with only an id."""
    if not isinstance(fields, dict):
        return fields
    normalized = {key.strip().lower(): value for key, value in fields.items() if value is not None}
    normalized["kind"] = str(normalized.get("kind")).strip().lower()
    for key in ("values", "attributes"):
        if isinstance(normalized.get(key), dict):
            normalized[key] = {name: value for name, value in normalized[key].items() if value is not None}
    if normalized.get("retracted") is True and "id" in normalized and normalized["kind"] != "case":
        placeholders: dict[str, Any] = {"values": {}} if normalized["kind"] == "vitals" else {"name": "retracted"}
        normalized = {"occurred_at": normalized.get("documented_at"), **placeholders, **normalized}
    return normalized


def serialize_record(record: Record) -> str:
    """Return `record` as one line of JSON, with `kind` first and default values omitted."""
    return f'{{"kind":"{record.kind}",{record.model_dump_json(exclude_defaults=True)[1:]}'
