"""Parsing and comparison of room locations and patient identifiers.

A location is `unit^room^bed^facility^^^building^floor`. Senders put the room name in any of the first three components.

Patient identifiers are kept only as salted hashes, which never leave the state store.
"""

import json
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from orcast.connectors.hl7.message import Components, Segment
from orcast.connectors.pseudonyms import compute_pseudonym

_BARE_ROOM_NUMBER = re.compile(r"(room|rm|bed)?\W*(\d+\w?|[a-z])", re.IGNORECASE)
_WORD_OR_NUMBER = re.compile(r"[^\W\d_]+|\d+")
_LOCATION_COMPONENT_COUNT = 8
_DEVICE_NUMBER_COUNT = 2  # Philips appends these to a bed label, as in `THEATRES&OR 3&0&0`

# Values that senders use for an unknown patient.
_UNKNOWN_PATIENT_PLACEHOLDER = re.compile(r"[\W_0]*|[\W9]{9,}|unknown|unk|none|null|n/?a|anonym\w*|x+", re.IGNORECASE)
_MAX_IDENTIFIERS = 20


class LocationDetails(NamedTuple):
    """The components that distinguish rooms with the same name. A component that the sender omits is ""."""

    unit: str = ""
    bed: str = ""
    facility: str = ""
    building: str = ""
    floor: str = ""
    subcomponents: str = ""

    def is_compatible_with(self, other: "LocationDetails") -> bool:
        """Return whether every component that both locations specify is equal after normalization."""
        if self == other:
            return True
        comparable_pairs = [
            (value, other_value) for value, other_value in zip(self, other, strict=True) if value and other_value
        ]
        return all(
            normalize_room_name(value) == normalize_room_name(other_value) for value, other_value in comparable_pairs
        )

    def fill_missing_from(self, other: "LocationDetails") -> "LocationDetails":
        """Return a copy whose empty components are taken from `other`."""
        return LocationDetails(*(value or other_value for value, other_value in zip(self, other, strict=True)))


class Location(NamedTuple):
    """A location as one message specifies it. It is serialized by position in the state store.

    Attributes:
        site: The site name.
        name: The room name.
        label: The normalized room name, used for lookups.
        details: The other components.
        raw_text: The location in the form of an `[hl7.rooms]` key.
        is_mapped: Whether `name` comes from `[hl7.rooms]`.
    """

    site: str
    name: str
    label: str
    details: LocationDetails
    raw_text: str = ""
    is_mapped: bool = False

    @property
    def labels(self) -> set[str]:
        """`label`, and the normalized form of every other component that could be a room name."""
        parts = [] if self.is_mapped else re.split(r"[\^&]", self.raw_text)
        return {self.label, *(normalize_room_name(part) for part in parts if part and not is_bare_room_number(part))}


def normalize_room_name(name: str) -> str:
    """Normalize `name` so that `OR 4`, `or-04` and `OR4` are equal, but `OR 1-1` and `OR 11` are not."""
    label = ""
    for part in _WORD_OR_NUMBER.findall(name.casefold()):
        if part.isdigit():
            separator = "." if label[-1:].isdigit() else ""
            part = separator + (part.lstrip("0") or "0")
        label += part
    return label or name


def is_bare_room_number(name: str) -> bool:
    """Return whether `name` is only a number or letter, optionally after "room" or "bed"."""
    return _BARE_ROOM_NUMBER.fullmatch(name) is not None


def parse_location(components: Components, site: str, mapping: dict[str, str]) -> Location | None:
    """Parse the components of a location field.

    Args:
        components: One repetition of the field.
        site: The site of the message.
        mapping: The `[hl7.rooms]` table.

    Returns:
        The location, or None if it has no unit, room or bed and is not in `mapping`.
    """
    parts = ["&".join(subcomponents).rstrip("&") for subcomponents in components[:_LOCATION_COMPONENT_COUNT]]
    parts += [""] * (_LOCATION_COMPONENT_COUNT - len(parts))
    raw_text = "^".join(parts).rstrip("^")
    name, details = _split_room_name(parts)
    if mapped_name := _find_mapped_room(parts, name, mapping):
        return Location(site, mapped_name, normalize_room_name(mapped_name), details, raw_text, is_mapped=True)
    if not name:
        return None
    # A bare room number is unique only within its unit.
    label = normalize_room_name(f"{details.unit} {name}" if is_bare_room_number(name) else name)
    return Location(site, name, label, details, raw_text)


def _split_room_name(parts: list[str]) -> tuple[str, LocationDetails]:
    unit, room, bed, facility, _, _, building, floor = parts
    is_from_bed = False
    if not room:
        is_room_in_unit = is_bare_room_number(bed) and re.search(r"[^\W\d]\W*\d", unit)
        if bed and not is_room_in_unit:
            room, bed = bed, ""
            is_from_bed = True
        else:
            room, unit = unit, ""

    subcomponents = room.split("&")
    device_numbers = subcomponents[-_DEVICE_NUMBER_COUNT:]
    extra_subcomponents = ""
    if len(subcomponents) > _DEVICE_NUMBER_COUNT and all(map(str.isdigit, device_numbers)):
        extra_subcomponents = "&".join(device_numbers)
        device_unit, _, room = "&".join(subcomponents[:-_DEVICE_NUMBER_COUNT]).rpartition("&")
        unit = f"{unit} {device_unit}".strip()
    elif len(subcomponents) > 2:  # name, universal id and id type
        room, _, extra_subcomponents = room.lstrip("&").partition("&")
    elif len(subcomponents) == 2 and is_from_bed and not unit:
        unit, room = subcomponents
    # Otherwise an ampersand is part of the name, as in `L&D 2`.
    return room, LocationDetails(
        _strip_universal_id(unit),
        bed,
        _strip_universal_id(facility),
        _strip_universal_id(building),
        _strip_universal_id(floor),
        extra_subcomponents,
    )


def _strip_universal_id(part: str) -> str:
    """Remove the universal id and id type that only some senders append to a name."""
    name, *id_parts = part.split("&")
    return name if name and len(id_parts) == 2 and id_parts[1].isalpha() else part


def _find_mapped_room(parts: list[str], name: str, mapping: dict[str, str]) -> str | None:
    """Return the room of the most specific matching key. A key may omit any component, or trailing subcomponents."""
    casefolded_parts = [part.casefold() for part in parts]
    matching_keys = [key for key in mapping if "^" in key and _matches_mapping_key(key, casefolded_parts)]
    if matching_keys:
        return mapping[max(matching_keys, key=lambda key: (len(re.findall(r"[^^&]+", key)), len(key)))]
    unit, room, bed, *_ = casefolded_parts
    single_part_keys = [name.casefold(), room] if room else [name.casefold(), bed, unit]
    return next((mapping[key] for key in single_part_keys if key and key in mapping), None)


def _matches_mapping_key(key: str, parts: list[str]) -> bool:
    key_parts = [part.strip().rstrip("&") for part in key.split("^")]
    specified_pairs = [
        (key_part, location_part) for key_part, location_part in zip(key_parts, parts, strict=False) if key_part
    ]
    return bool(specified_pairs) and all(
        f"{location_part}&".startswith(f"{key_part}&") for key_part, location_part in specified_pairs
    )


class PatientIdentifier(NamedTuple):
    """One identifier of a patient. It is serialized by position in the state store.

    Attributes:
        number: The salted hash of the identifier.
        authority: The assigning authority, or "".
        kind: The identifier type code, such as "mr" for a medical record number, or "".
    """

    number: str
    authority: str = ""
    kind: str = ""


PatientIdentifiers = tuple[PatientIdentifier, ...]  # empty if the message identifies no patient


def parse_patient(segment: Segment, salt: str) -> PatientIdentifiers:
    """Hash every identifier in PID-3, or else the legacy PID-2. All are kept, as senders order them differently."""
    return _hash_identifiers(segment.get_repetitions(3), salt) or _hash_identifiers(segment.get_repetitions(2), salt)


@lru_cache(maxsize=4096)
def _hash_identifiers(repetitions: tuple[Components, ...], salt: str) -> PatientIdentifiers:
    identifiers = []
    for components in repetitions[:_MAX_IDENTIFIERS]:
        number, _, _, authority, kind, *_ = [_find_first_non_empty(parts) for parts in components] + [""] * 4
        if _UNKNOWN_PATIENT_PLACEHOLDER.fullmatch(number):
            continue
        # Some systems pad a number with zeros.
        for variant in (number, number.lstrip("0")):
            identifiers.append(
                PatientIdentifier(compute_pseudonym(variant, salt), authority.casefold(), kind.casefold())
            )
    return tuple(dict.fromkeys(identifiers))


@lru_cache(maxsize=4096)
def deserialize_patient(text: str) -> PatientIdentifiers:
    """Parse the JSON form in which the state store keeps a patient's identifiers."""
    return tuple(PatientIdentifier(*identifier) for identifier in json.loads(text))


def _find_first_non_empty(parts: tuple[str, ...]) -> str:
    return next(filter(None, parts), "")


def is_same_patient(patient: PatientIdentifiers, other: PatientIdentifiers) -> bool:
    """Return whether two patients share a number, and no issuer assigned them different numbers.

    A shared number alone is insufficient: an insurance number can cover a whole family.
    """
    if patient == other:
        return bool(patient)
    numbers = _group_numbers_by_issuer(patient)
    other_numbers = _group_numbers_by_issuer(other)
    if any(
        numbers[issuer].isdisjoint(other_numbers[issuer])
        for issuer in numbers.keys() & other_numbers.keys()
        if any(issuer)
    ):
        return False
    return bool(_find_shared_identifiers(patient, other))


def _group_numbers_by_issuer(patient: PatientIdentifiers) -> dict[tuple[str, str], set[str]]:
    numbers = defaultdict(set)
    for identifier in patient:
        numbers[identifier.authority, identifier.kind].add(identifier.number)
    return numbers


def has_conflicting_authorities(patient: PatientIdentifiers, other: PatientIdentifiers) -> bool:
    """Return whether every shared number has different assigning authorities in `patient` and `other`."""
    pairs = _find_shared_identifiers(patient, other)
    return all(
        identifier.authority and other_identifier.authority and identifier.authority != other_identifier.authority
        for identifier, other_identifier in pairs
    )


def _find_shared_identifiers(
    patient: PatientIdentifiers, other: PatientIdentifiers
) -> list[tuple[PatientIdentifier, PatientIdentifier]]:
    return [
        (identifier, other_identifier)
        for identifier in patient
        for other_identifier in other
        if identifier.number == other_identifier.number
    ]
