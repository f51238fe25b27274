"""Column roles, the mapping file and the other options of an import."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.limits import MAX_NAME_LENGTH
from orcast.common.numbers import DecimalSeparator
from orcast.config.import_config import DateOrder, ImportConfig, normalize_heading
from orcast.config.settings_file import read_toml
from orcast.config.sites import Site
from orcast.connectors.table.headings import MINUTES_PER_UNIT
from orcast.connectors.table.raw_table import normalize_cell
from orcast.schemas.records import MILESTONES, Name

TRUE_TOKENS = frozenset({"true", "t", "yes", "y", "1", "x", "ja", "j", "oui", "si", "sí", "wahr", "waar", "vrai"})
FALSE_TOKENS = frozenset({"false", "f", "no", "n", "0", "nein", "nee", "non", "falsch", "onwaar", "faux"})

LABEL_ROLES = ("site", "room", "service", "urgency", "anaesthesia_type", "surgeon", "anaesthetist")
TEXT_ROLES = ("procedure", "diagnosis", "note")
BOOKING_ROLES = (*LABEL_ROLES, *TEXT_ROLES, "procedure_codes", "patient", "cancelled", "last_case")
TIME_ROLES = ("scheduled_start", "scheduled_end", *MILESTONES, "occurred_at", "documented_at")
# Maps each duration role to the interval that it measures.
DURATION_ROLES = {
    f"{measured}_{unit}": measured
    for measured in ("scheduled", "room", "anaesthesia", "procedure")
    for unit in MINUTES_PER_UNIT
}
SCHEDULED_DURATION_ROLES = tuple(f"scheduled_{unit}" for unit in MINUTES_PER_UNIT)
ENTRY_ROLES = ("event", "signal", "drug", "value", "dose", "unit", "action")
_DATE_ROLES = [f"{time}_date" for time in TIME_ROLES]
_DOCUMENTATION_TIME_ROLES = [f"{milestone}_documented" for milestone in MILESTONES]
_ROLES = {
    "",
    "case_id",
    "date",
    "building",
    *BOOKING_ROLES,
    *TIME_ROLES,
    *_DATE_ROLES,
    *_DOCUMENTATION_TIME_ROLES,
    *DURATION_ROLES,
    *ENTRY_ROLES,
}
_PREFIXED_ROLE = re.compile(r"(attributes|events|signals)\.\S.{0,150}")

RepeatedHour = Literal["first", "second", "skip"]
Purpose = Literal["bookings", "log"]


def _validate_role(text: str) -> str:
    text = text.strip()
    role = text.lower().replace("anesthe", "anaesthe").replace("patient_key", "patient")
    if role in _ROLES:
        return role
    if _PREFIXED_ROLE.fullmatch(text):
        return text
    raise ValueError(f"{text!r} is not a role; the generated mapping file lists the valid roles")


def _normalize_keys(names: dict[str, Any]) -> dict[str, Any]:
    return {normalize_cell(name).casefold(): value for name, value in names.items()}


_Role = Annotated[str, AfterValidator(_validate_role)]


class ColumnMapping(BaseModel):
    """The contents of a mapping file. Keys are case-insensitive.

    Attributes:
        columns: The role of each heading. The role "" skips the column.
        names: Replacement names for events, signals, drugs and actions.
        keep_staff_names: Whether to keep staff names and logins, and not pseudonymize them.
        statuses: Whether each status or remark means "cancelled" or "active".
        dates: The order of day, month and year, unless the import's option gives it.
        allow_missing_columns: Whether `columns` may name headings that a table lacks, as when it serves many tables.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1, 2] = 1
    columns: Annotated[dict[str, _Role], AfterValidator(_normalize_keys)] = Field(default_factory=dict)
    names: Annotated[dict[str, Name], AfterValidator(_normalize_keys)] = Field(default_factory=dict)
    keep_staff_names: bool = False
    statuses: Annotated[dict[str, Literal["cancelled", "active"]], AfterValidator(_normalize_keys)] = Field(
        default_factory=dict
    )
    dates: DateOrder | None = None
    allow_missing_columns: bool = False

    @classmethod
    def load(cls, path: Path) -> "ColumnMapping":
        """Load the TOML file at `path`. Raise `OrcastError` if it is invalid."""
        try:
            return cls.model_validate(read_toml(path))
        except ValidationError as error:
            raise OrcastError(f"{path}: {format_validation_error(error)}") from None

    def format_toml(self) -> str:
        """Return the text of a file that `load` reads as this mapping."""
        fields: dict[str, Any] = self.model_dump(exclude_defaults=True) | {"version": 2}
        sections = {name: fields.pop(name) for name in ("columns", "names", "statuses") if name in fields}
        lines = [f"{name} = {json.dumps(value)}" for name, value in fields.items()]
        for name, entries in sections.items():
            lines += [f"\n[{name}]", *(f"{quote_toml(key)} = {quote_toml(value)}" for key, value in entries.items())]
        return "\n".join(lines) + "\n"


def quote_toml(text: str) -> str:
    """Quote `text` as a JSON string, which is also a valid TOML string once DEL is escaped."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@dataclass(frozen=True, slots=True)
class ImportOptions:
    """The options of a table import.

    If `dates`, `decimal` or `repeated_hour` is None, it is inferred from the table. If the table is ambiguous, the
    import raises an `OptionError` that names the option.

    Attributes:
        zone: The time zone of times that have no offset.
        mapping: The user's column mapping.
        site: The site of rows that name none.
        dates: The order of day, month and year.
        decimal: The decimal separator.
        repeated_hour: How to read a time in the hour that repeats at the end of daylight saving time.
        training_config: When importing for a model, the import configuration of its training data.
        is_known_staff: When importing for a model, returns whether it knows a person, given the role and id.
        purpose: Whether the table lists bookings or logs past cases. If None, it is inferred.
        day: The day that a list of bookings is expected to be for.
        sites: The sites in the settings, whose spellings of sites, rooms and services have priority.
    """

    zone: ZoneInfo
    mapping: ColumnMapping = field(default_factory=ColumnMapping)
    site: str = "main"
    dates: DateOrder | None = None
    decimal: DecimalSeparator | None = None
    repeated_hour: RepeatedHour | None = None
    training_config: ImportConfig = field(default_factory=ImportConfig)
    is_known_staff: Callable[[str, str], bool] | None = None
    purpose: Purpose | None = None
    day: date | None = None
    sites: Mapping[str, Site] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 < len(self.site) <= MAX_NAME_LENGTH:
            raise OrcastError(f"site must have 1 to {MAX_NAME_LENGTH} characters, not {len(self.site)}")
        _validate_choice("dates", self.dates, get_args(DateOrder))
        _validate_choice("purpose", self.purpose, get_args(Purpose))
        _validate_choice("decimal", self.decimal, get_args(DecimalSeparator))
        _validate_choice("repeated_hour", self.repeated_hour, get_args(RepeatedHour))

    def map_entry_name(self, name: str) -> str:
        """Return the mapped name of an event, signal, drug or action, or `name` if it is not mapped."""
        key = name.casefold()
        return self.mapping.names.get(key) or self.training_config.names.get(key, name)

    def to_import_config(self, inferred_date_order: DateOrder | None) -> ImportConfig:
        """Return these options in their stored form. `inferred_date_order` is used if `dates` is None."""
        return convert_mapping_to_config(self.mapping).model_copy(
            update={
                "timezone": self.zone.key,
                "site": self.site,
                "dates": self.dates or self.mapping.dates or inferred_date_order,
                "decimal": self.decimal,
            }
        )


def convert_mapping_to_config(mapping: ColumnMapping) -> ImportConfig:
    """Return the import configuration that contains only `mapping`."""
    columns = {normalize_heading(heading): role for heading, role in mapping.columns.items()}
    return ImportConfig(columns=columns, names=mapping.names, keep_staff_names=mapping.keep_staff_names)


def _validate_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise OrcastError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
