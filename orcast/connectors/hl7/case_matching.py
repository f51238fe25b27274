"""Matching of locations to operating rooms, and of readings, doses and milestones to cases.

An operating room is a location that appears in a booking. Locations that differ in any component are different rooms.

An entry is matched by patient if both the entry and the case have one, and by room only if either has none.
"""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from orcast.common.time import DAY, HOUR, MINUTE
from orcast.connectors.hl7.bookings import partition_resources
from orcast.connectors.hl7.context import MessageContext
from orcast.connectors.hl7.identifiers import (
    Location,
    LocationDetails,
    PatientIdentifiers,
    has_conflicting_authorities,
    is_same_patient,
    normalize_room_name,
)
from orcast.connectors.hl7.message import NULL
from orcast.connectors.hl7.state import Hl7StateStore, StoredCase, StoredRoom
from orcast.connectors.hl7.versioning import RecordDraft, load_charted_events
from orcast.schemas.records import CLOSING_MILESTONES, MILESTONES, OPENING_MILESTONES

_MAX_QUOTED_LOCATION_LENGTH = 80

MILESTONE_MARGIN_SECONDS = 2 * HOUR  # how far outside a case's interval its milestones may be
MAX_START_DEVIATION_SECONDS = DAY  # between a case's scheduled and actual start
_PREMEDICATION_SECONDS = 30 * MINUTE  # how long before a case's start its doses may be
_MAX_CORRECTION_SECONDS = 30 * MINUTE  # a larger change to a milestone's time is a new occurrence
_SAME_DAY_SECONDS = 12 * HOUR


class CaseMatchKeys(NamedTuple):
    """The keys for finding an entry's case. `candidate_case_ids` holds the order and visit numbers."""

    location: Location | None
    patient: PatientIdentifiers
    candidate_case_ids: tuple[str, ...] = ()


def find_matching_case(state: Hl7StateStore, match_keys: CaseMatchKeys, draft: RecordDraft) -> StoredCase | None:
    """Find the case of an entry: by case id, then by patient, then by room.

    Args:
        state: The state store.
        match_keys: The location, patient and candidate ids from the message.
        draft: The entry.

    Returns:
        The case, or None if no case matches yet.
    """
    matcher = _CaseMatcher(state, match_keys, draft, draft["occurred_at"].timestamp())
    return matcher.match_by_id() or matcher.match_by_patient_or_room()


@dataclass(slots=True)
class _CaseMatcher:
    """The search for one entry's case. `occurred_at` is the entry's time in epoch seconds."""

    state: Hl7StateStore
    match_keys: CaseMatchKeys
    draft: RecordDraft
    occurred_at: float

    def match_by_id(self) -> StoredCase | None:
        # An order number can equal an unrelated case id, so the patient or room must also be consistent.
        patient = self.match_keys.patient
        for case in filter(None, map(self.state.get_case, self.match_keys.candidate_case_ids)):
            if patient and case.patient:
                is_consistent = case.id in [patient_case.id for patient_case in self._find_patient_cases()]
            else:
                is_consistent = case.room_key in self._find_room_keys() or not self._has_reliable_location()
            if is_consistent:
                return case
        return None

    def match_by_patient_or_room(self) -> StoredCase | None:
        patient_cases = self._find_patient_cases()
        if case := self._select_patient_case(patient_cases):
            return case
        if any(self._is_within_margin(_SAME_DAY_SECONDS, case) for case in patient_cases):
            return None  # keep the entry pending for the patient's own case
        return self._match_by_room()

    def _find_room_keys(self) -> list[str]:
        location = self.match_keys.location
        return [room.key for room in _find_matching_rooms(self.state, location)] if location else []

    def _has_reliable_location(self) -> bool:
        """Return whether the location is the patient's. A dose may be charted under a ward bed."""
        return self.match_keys.location is not None and (
            self.draft["kind"] != "medication" or bool(self._find_room_keys())
        )

    def _find_patient_cases(self) -> list[StoredCase]:
        patient = self.match_keys.patient
        if not patient:
            return []
        cases = [case for case in self.state.find_cases_by_patient(patient) if is_same_patient(patient, case.patient)]
        if len(cases) < 2:
            return cases
        # A monitor may use its own assigning authority, so the authority only breaks ties between cases.
        return [case for case in cases if not has_conflicting_authorities(patient, case.patient)] or cases

    def _is_within_margin(self, margin_seconds: float, case: StoredCase) -> bool:
        """Return whether the entry is within `margin_seconds` of the case's interval, or else its booked start."""
        if case.start:
            return case.start - margin_seconds <= self.occurred_at <= case.end + margin_seconds
        return not case.is_cancelled and (
            case.scheduled_start is None or abs(case.scheduled_start - self.occurred_at) <= margin_seconds
        )

    def _select_patient_case(self, patient_cases: list[StoredCase]) -> StoredCase | None:
        """Select among `patient_cases`. The case may be booked in another room, as bookings lag behind room changes."""
        if not patient_cases:
            return None
        room_keys = self._find_room_keys()
        location = self.match_keys.location
        if (
            location
            and not room_keys
            and self._has_reliable_location()
            and not _is_possible_operating_room(self.state, location)
        ):
            return None
        cases = [
            case
            for case in patient_cases
            if case.room_key in room_keys and self._is_within_margin(MILESTONE_MARGIN_SECONDS, case)
        ] or patient_cases

        started_cases = [case for case in cases if case.start and case.start <= self.occurred_at]
        latest_case = max(started_cases, key=lambda case: case.start or 0, default=None)
        running_case = latest_case if latest_case and self._is_before_case_end(latest_case) else None
        if running_case and not self._is_new_occurrence(running_case):
            return running_case
        return self._find_upcoming_case(cases) or running_case

    def _match_by_room(self) -> StoredCase | None:
        room_keys = self._find_room_keys()
        case = self.state.find_latest_case_in_room(room_keys[0], self.occurred_at) if len(room_keys) == 1 else None
        if case is None or (case.patient and self.match_keys.patient):
            return None
        # The next patient's milestones can arrive before that case's start, or this case's stop, is charted.
        return case if self._is_before_case_end(case) and not self._is_new_occurrence(case) else None

    def _is_milestone(self, names: tuple[str, ...]) -> bool:
        return self.draft["kind"] == "event" and self.draft["name"] in names

    def _is_before_case_end(self, case: StoredCase) -> bool:
        can_extend_case = self._is_milestone(CLOSING_MILESTONES) or self.draft.get("retracted")
        return self.occurred_at <= case.end + (MILESTONE_MARGIN_SECONDS if can_extend_case else 0)

    def _is_new_occurrence(self, case: StoredCase) -> bool:
        """Return whether the entry is a milestone that `case` has already passed, and is not marked as a correction."""
        if not self._is_milestone(MILESTONES) or self.draft.get("revises"):
            return False
        is_opening = self._is_milestone(OPENING_MILESTONES)
        for event in load_charted_events(self.state, case):
            elapsed_seconds = self.occurred_at - event.occurred_at.timestamp()
            if event.name == self.draft["name"] and elapsed_seconds > _MAX_CORRECTION_SECONDS:
                return True
            if is_opening and event.name in CLOSING_MILESTONES and elapsed_seconds > 0:
                return True
        return False

    def _find_upcoming_case(self, cases: list[StoredCase]) -> StoredCase | None:
        """Find the nearest case that the entry precedes. An opening milestone can start a case; a dose cannot."""
        is_opening = self._is_milestone(OPENING_MILESTONES)
        if not is_opening and self.draft["kind"] != "medication":
            return None
        lead_seconds = MILESTONE_MARGIN_SECONDS if is_opening else _PREMEDICATION_SECONDS
        candidates = []
        for case in cases:
            if case.start:
                is_near = 0 < case.start - self.occurred_at <= lead_seconds
            else:
                is_near = is_opening and self._is_within_margin(MAX_START_DEVIATION_SECONDS, case)
            if is_near:
                candidates.append(case)
        return min(candidates, key=self._compute_start_distance, default=None)

    def _compute_start_distance(self, case: StoredCase) -> float:
        start = case.start or case.scheduled_start
        return abs(start - self.occurred_at) if start else MAX_START_DEVIATION_SECONDS


def explain_unmatched_entry(
    state: Hl7StateStore, match_keys: CaseMatchKeys, occurred_at: float, entry_description: str
) -> str:
    """Return a diagnostic for an entry with no case. `entry_description` is a plural noun such as "readings"."""
    location = match_keys.location
    if location is None:
        return (
            "the message names no room in PV1-3, and no case of its patient was in progress "
            f"at the time of its {entry_description}"
        )
    rooms = _find_matching_rooms(state, location)
    reason = f"no case was in room {location.name[:40]!r} at the time of its {entry_description}"
    if len(rooms) != 1:
        cause = "matches several rooms" if rooms else "matches no booked room"
        return (
            f"{reason}; {location.raw_text[:_MAX_QUOTED_LOCATION_LENGTH]!r} {cause}, and can be mapped in [hl7.rooms]"
        )
    case = state.find_latest_case_in_room(rooms[0].key, occurred_at)
    if case and occurred_at <= case.end:
        return f"the case in room {rooms[0].name[:40]!r} was another patient's at the time of its {entry_description}"
    return reason


def resolve_room_changes(
    state: Hl7StateStore, context: MessageContext, current_room_key: str | None
) -> dict[str, str | None]:
    """Return the changes that an SIU message makes to a booking's `room` and `room_key`, storing the room if it is new.

    Args:
        state: The state store.
        context: The message and its context.
        current_room_key: The key of the booking's room before this message, if any.
    """
    location_segments = partition_resources(context.message, "AIL")
    for segment in location_segments.present:
        if location := context.parse_location(segment, 3):
            room = _resolve_booked_room(state, location, current_room_key)
            context.warnings += _build_room_warnings(location, room)
            return {"room": room.name, "room_key": room.key}
    is_deleted = any(segment(3) == NULL for segment in location_segments.present)
    for segment in location_segments.removed:
        # After a room change, a sender may still delete the previous room.
        location = context.parse_location(segment, 3)
        is_deleted |= location is None or current_room_key in [
            room.key for room in _find_matching_rooms(state, location)
        ]
    return {"room": None, "room_key": None} if is_deleted else {}


def _find_matching_rooms(state: Hl7StateStore, location: Location) -> list[StoredRoom]:
    """Find the rooms that `location` can denote. There are several if it omits the components that distinguish them."""
    if location.is_mapped and (mapped_room := state.find_room_by_name(location.site, location.name)):
        return [mapped_room]
    same_label_rooms = state.find_rooms_by_label(location.site, location.label)
    exact_matches = [room for room in same_label_rooms if room.details == location.details]
    return exact_matches or [room for room in same_label_rooms if room.details.is_compatible_with(location.details)]


def _is_possible_operating_room(state: Hl7StateStore, location: Location) -> bool:
    """Return whether any component of `location` is the name of a booked room."""
    return any(state.find_rooms_by_label(location.site, label) for label in location.labels)


def _build_room_warnings(location: Location, room: StoredRoom) -> list[str]:
    if location.is_mapped:
        return []
    quoted_location = repr(location.raw_text[:_MAX_QUOTED_LOCATION_LENGTH])
    if normalize_room_name(room.name) != normalize_room_name(location.name):
        return [
            f"two rooms have one name, so {quoted_location} is shown as {room.name!r}; name them both in [hl7.rooms]"
        ]
    if location.details.fill_missing_from(room.details) != location.details:
        return [
            f"{quoted_location} is matched to {room.name!r}, which other bookings specify in more detail; "
            "see [hl7.rooms]"
        ]
    return []


def _resolve_booked_room(state: Hl7StateStore, location: Location, current_room_key: str | None) -> StoredRoom:
    """Return the room at `location`, creating it or filling in its details as needed."""
    if location.is_mapped:
        return state.find_room_by_name(location.site, location.name) or _create_room(state, location, location.name)
    rooms = _find_matching_rooms(state, location)
    rooms = [room for room in rooms if room.key == current_room_key] or rooms
    if len(rooms) != 1:
        return _create_room(state, location, _build_unique_room_name(state, location))
    room = rooms[0]._replace(details=rooms[0].details.fill_missing_from(location.details))
    if room != rooms[0]:
        state.save_room(room)
    return room


def _create_room(state: Hl7StateStore, location: Location, name: str) -> StoredRoom:
    room = StoredRoom(f"{location.site}:{name}", location.site, name, location.label, location.details)
    state.save_room(room)
    return room


def _build_unique_room_name(state: Hl7StateStore, location: Location) -> str:
    """Return the name of `location`, with its distinguishing details if the name is in use: `OR 1 (DAYUNIT)`."""
    existing_room = state.find_room_by_name(location.site, location.name)
    if existing_room is None:
        return location.name
    qualifier = _format_distinguishing_details(location.details, existing_room.details) or location.raw_text
    name = f"{location.name} ({qualifier})"
    numbered_names = (f"{name} {number}" for number in count(2))
    while state.find_room_by_name(location.site, name):
        name = next(numbered_names)
    return name


def _format_distinguishing_details(details: LocationDetails, other_details: LocationDetails) -> str:
    return " ".join(
        detail for detail, other_detail in zip(details, other_details, strict=True) if detail and detail != other_detail
    )
