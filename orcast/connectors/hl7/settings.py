"""The `[hl7]` section of the settings file, which maps a site's codes to orcast's names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, StringConstraints

from orcast.common.errors import OrcastError
from orcast.config.settings_file import load_section
from orcast.config.sites import Site
from orcast.connectors.hl7.message import resolve_encoding
from orcast.connectors.signals import PUMP_CONCENTRATIONS
from orcast.schemas.records import Name

ATTRIBUTE_PREFIX = "attributes."  # marks a booking field as an attribute
_MAPPABLE_FIELDS = ("diagnosis", "note", "service", "urgency", "anaesthesia_type", "last_case")


MappedName = TypeVar("MappedName", bound=str)
BookingStatus = Literal["booked", "cancelled"]
StaffRole = Literal["surgeon", "anaesthetist", "other"]


def _casefold_keys(names: dict[str, str]) -> dict[str, str]:
    return {sender_name.strip().casefold(): mapped_name for sender_name, mapped_name in names.items()}


def _validate_field_name(name: str) -> str:
    is_attribute = name.startswith(ATTRIBUTE_PREFIX) and name != ATTRIBUTE_PREFIX
    if name not in _MAPPABLE_FIELDS and not is_attribute:
        raise ValueError(f"must be one of {', '.join(_MAPPABLE_FIELDS)}, or attributes.ANY_NAME")
    return name


def _validate_pump_signal(name: str) -> str:
    if name not in PUMP_CONCENTRATIONS:
        raise ValueError(f"must be one of {', '.join(PUMP_CONCENTRATIONS)}")
    return name


def _validate_encoding(name: str) -> str:
    if encoding := resolve_encoding(name):
        return encoding
    raise ValueError("must be an encoding such as utf-8 or cp1252")


UppercaseStr = Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True)]
NameMapping = Annotated[dict[str, Name], AfterValidator(_casefold_keys)]
FieldMapping = Annotated[
    dict[str, Annotated[Name, AfterValidator(_validate_field_name)]], AfterValidator(_casefold_keys)
]


class Hl7Settings(BaseModel):
    """The `[hl7]` settings. Each table maps a sender's code or text, case-insensitively, to an orcast name.

    Attributes:
        site: The site of messages that `sites` does not map. It is needed if the settings have several sites.
        encoding: The character encoding of messages whose MSH-18 is empty.
        processing_ids: The accepted values of MSH-11: P for production, T for training and D for debugging.
        duration_unit: The unit of a booked duration that has none: `"s"`, `"min"` or `"h"`.
        ignore_patient_from: Senders, by MSH-3, whose PID-3 is not the hospital's patient number.
        age_and_sex: Whether to add the age in years, capped at 90, and the sex from PID to each booking.
        keep_staff_names: Whether to keep logins in AIP-3, in place of pseudonyms.
        recovery_units: A location in PV1 is the recovery room if its unit or room contains one of these texts.
        sites: The site for each value of MSH-4.
        rooms: The room for each name or location. The most specific matching location is used.
        events: The event name for each observation code or text.
        signals: The signal name for each observation code or text.
        drugs: The drug name for each code or text in RXA-5.
        actions: The action for each medication status: given, started, rate_change, stopped, not_given, no_change, or a
            custom name.
        statuses: The meaning of each booking status: booked or cancelled.
        roles: The meaning of each role in AIP-4: surgeon, anaesthetist or other.
        fields: The booking field or attribute for each observation in an SIU message.
        mg_per_ml: The drug concentration in the pumps, for `propofol_rate` and `remifentanil_rate`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    site: Name = "main"
    encoding: Annotated[str, AfterValidator(_validate_encoding)] = "utf-8"
    processing_ids: list[UppercaseStr] = Field(default_factory=lambda: ["P"])
    duration_unit: Literal["s", "min", "h"] | None = None
    ignore_patient_from: list[UppercaseStr] = Field(default_factory=list)
    age_and_sex: bool = False
    keep_staff_names: bool = False
    recovery_units: list[UppercaseStr] = Field(default_factory=lambda: ["PACU", "RECOVERY"])
    sites: NameMapping = Field(default_factory=dict)
    rooms: NameMapping = Field(default_factory=dict)
    events: NameMapping = Field(default_factory=dict)
    signals: NameMapping = Field(default_factory=dict)
    drugs: NameMapping = Field(default_factory=dict)
    actions: NameMapping = Field(default_factory=dict)
    statuses: Annotated[dict[str, BookingStatus], AfterValidator(_casefold_keys)] = Field(default_factory=dict)
    roles: Annotated[dict[str, StaffRole], AfterValidator(_casefold_keys)] = Field(default_factory=dict)
    fields: FieldMapping = Field(default_factory=dict)
    mg_per_ml: dict[Annotated[str, AfterValidator(_validate_pump_signal)], PositiveFloat] = Field(default_factory=dict)


def find_mapped_name(mapping: Mapping[str, MappedName], *names: str) -> MappedName | None:
    """Return the value in `mapping` for the first of `names` that it contains, ignoring case."""
    for name in names:
        if mapped_name := mapping.get(name.casefold()):
            return mapped_name
    return None


def load_hl7_settings(config_path: Path | None, zone: ZoneInfo | None) -> tuple[Hl7Settings, dict[str, ZoneInfo]]:
    """Load the `[hl7]` settings and the time zone of each site that they refer to.

    Args:
        config_path: The settings file, or None for the defaults.
        zone: If given, the time zone of every site.

    Returns:
        The settings, and the time zones by site name.

    Raises:
        OrcastError: The settings refer to an undefined site, or no time zone is available.
    """
    settings = load_section(config_path, "hl7", Hl7Settings) if config_path else Hl7Settings()
    sites = load_section(config_path, "sites", dict[str, Site]) if config_path else {}
    if len(sites) == 1 and "site" not in settings.model_fields_set:
        [only_site] = sites
        settings = settings.model_copy(update={"site": only_site})
    zones = {}
    for name in (settings.site, *settings.sites.values()):
        if sites and name not in sites:
            raise OrcastError(f"{config_path} has no [sites.{name}]; set `site` in [hl7] to a configured site")
        if not zone and not sites:
            raise OrcastError("no time zone is set; pass --timezone, or set it in the --config file")
        zones[name] = zone or sites[name].timezone
    return settings, zones
