"""Parsing of booking changes from an SIU message: status, procedure, schedule, staff and demographics.

As in HL7, the private parsers return "" to leave a field unchanged and `NULL` to delete it.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from orcast.common.limits import MAX_CASE_MINUTES
from orcast.connectors.hl7.context import MessageContext, parse_hl7_number
from orcast.connectors.hl7.message import NULL, Hl7Message, Segment
from orcast.connectors.hl7.settings import ATTRIBUTE_PREFIX, find_mapped_name
from orcast.connectors.hl7.terminology import TermClassifier, parse_result_status, quote_code
from orcast.connectors.pseudonyms import pseudonymize_staff

_ADD_RESOURCE_EVENT = "S18"
_MODIFY_RESOURCE_EVENT = "S19"
_REMOVE_RESOURCE_EVENTS = ("S20", "S21", "S22")
# These events may list only the changed resources. Other events list all of them.
_RESOURCE_EVENTS = (_ADD_RESOURCE_EVENT, _MODIFY_RESOURCE_EVENT, *_REMOVE_RESOURCE_EVENTS)

_ACTION_FIELD = 2
_STATUS_FIELDS = {"AIS": 10, "AIL": 12, "AIP": 12}
_REMOVAL_TERMS = TermClassifier({True: r"d|deleted?|can|cancell?ed|dc|discontinued"})

_MINUTES_PER_UNIT = TermClassifier(
    {
        1 / 60: r"s|secs?|sek|se[ckg][ou]nd\w*",
        1.0: r"m|mn|mins?|minu+t\w*",
        60.0: r"h|hrs?|hours?|std|stunden?|heures?|horas?|uur",
        24 * 60.0: r"d|days?",
    }
)
# The plausible range of a duration with no unit.
_MIN_BOOKED_MINUTES = 5
_MAX_BOOKED_HOURS = 9  # applies only when the amount is read as hours
_DURATION_CODE = re.compile(r"(?P<prefix>[SMH]?) ?(?P<amount>[\d.]+) ?(?P<suffix>[A-Z]*)")  # M90, or 90 MIN
_MAX_DURATION_CODE_LENGTH = 20
_AMBIGUOUS = "ambiguous"

# A number of minutes, NULL, _AMBIGUOUS, or "" or None if there is no value.
_Duration = float | str | None

_STAFF_FIELDS = ("surgeon", "anaesthetist")
_SURGEON_PATTERN = r"\w*surgeon|\w*chirurg(in|ien|ienne|o)?|operateur(in)?|cirujan[oa]|cirurgiao|kirurg|執刀医|術者"
_ANAESTHETIST_PATTERN = r"an(a|ae|e)s(th|t)e(t?ist|sist|siolo)\w*|crna|narkose(arzt|arztin)|麻酔科?医"
_PRIMARY_PATTERN = r"primary|main|lead|principal|first|1st|1|responsible|haupt"
_PRIMARY_SURGEON_PATTERN = (
    rf"({_PRIMARY_PATTERN}) ?({_SURGEON_PATTERN})|({_SURGEON_PATTERN}) ({_PRIMARY_PATTERN})|primary|pprf"
)
_SUPPORT_STAFF_PATTERN = (
    r".*(assist|asist|nurse|\brn\b|tech|scrub|circul|instrument|perfusion|resid|fellow|trainee"
    r"|student|observer|vendor|refer|second|\bco surgeon|primary care|pfleg|schwester|springer|infirmi|enfermer"
    r"|verpleeg|medewerker|助手|看護).*"
)
_PROCEDURALIST_PATTERN = (
    r"(gastroenter|ur|gyna?ec|ophthalm|otolaryng|cardi|pulmon)ologist|endoscopist|proceduralist|obstetrician"
    r"|dentist|podiatrist|operator|attending( physician| doctor)?|physician|doctor|provider|consultant"
)

_BOOKING_EVENTS = ("S12", "S13")
_CANCELLING_EVENTS = ("S15", "S16", "S17", "S26")
SIU_TRIGGER_EVENTS = tuple(sorted((*_BOOKING_EVENTS, "S14", *_CANCELLING_EVENTS, *_RESOURCE_EVENTS)))

# HL7 table 0278, and common non-standard terms.
_BOOKING_STATUSES = TermClassifier(
    {
        "cancelled": r"(case )?cancell?ed( .*)?|can|canc|cancel|cxl?|deleted?|dc|discontinued|no ?show|void(ed)?"
        r"|storniert|abgesagt|annulee?|geannuleerd|cancelad[oa]|anulad[oa]",
        "booked": r"booked|sch|sched|scheduled|overbook(ed)?|confirmed|arr|arrived|started|in progress|completed?"
        r"|gebucht|geplant|gepland|planifiee?|programad[oa]",
    }
)
_URGENCIES = TermClassifier(
    {"emergency": r"s|stat|emergen(cy|t)", "urgent": r"a|asap|urgent", "elective": r"r|routine|elective"}
)
_STANDARD_REASONS = {"checkup", "emergency", "followup", "routine", "walkin", "normal"}
_DIAGNOSIS_TYPES = TermClassifier({"final": r"f|final"})  # a final diagnosis is not known before the case
_PROCEDURE_SEPARATOR = "; "
_MAX_AGE_YEARS = 90  # an age over 89 can identify a patient


def parse_booking_changes(context: MessageContext, booking: dict[str, Any]) -> dict[str, Any]:
    """Parse the booking fields that an SIU message sets, except the room.

    Args:
        context: The message and its context.
        booking: The current values of the booking's fields.

    Returns:
        The new value of each field that is set, with None for a deleted field.

    Raises:
        Hl7Error: A time or duration is invalid.
    """
    message = context.message
    changes: dict[str, Any] = {
        "site": context.site,
        "cancelled": _parse_cancellation(context),
        "urgency": _parse_urgency(context),
        "service": message.get_first_segment("PV1").get_text(10),
        "diagnosis": _parse_diagnosis(message),
        "scheduled_start": _parse_scheduled_start(context),
        "scheduled_minutes": _parse_scheduled_minutes(context),
        **_parse_procedure_changes(message, booking),
        **_parse_staff_changes(context, booking),
        **_parse_mapped_observations(context),
    }
    if context.settings.age_and_sex:
        changes |= _parse_demographics(context)
    return {name: None if value == NULL else value for name, value in changes.items() if value != ""}


def parse_appointment_reason(message: Hl7Message) -> str:
    """Return SCH-7, the fallback procedure until an AIS segment names one, or "" for a standard reason code."""
    names = message.get_first_segment("SCH").get_names(7)[:2]
    if not names or names[0] == NULL or names[0].lower() in _STANDARD_REASONS:
        return ""
    return names[-1]


def _parse_cancellation(context: MessageContext) -> bool | str:
    event = context.message.trigger_event
    if event in _CANCELLING_EVENTS:
        return True
    names = context.message.get_first_segment("SCH").get_names(25)
    status = find_mapped_name(context.settings.statuses, *names) or _BOOKING_STATUSES.classify(names)
    if status:
        return status == "cancelled"
    if names:
        context.skipped_parts.append(f"the status {quote_code(names)} is not in [hl7.statuses]")
    return False if event in _BOOKING_EVENTS else ""


def _parse_urgency(context: MessageContext) -> str:
    schedule = context.message.get_first_segment("SCH")
    if "EMERGENCY" in map(str.upper, schedule.get_names(7)):
        return "emergency"
    priority = context.message.get_first_segment("TQ1").get_names(9) or tuple(filter(None, [schedule(11, 6)]))
    urgency = _URGENCIES.classify(priority)
    if priority and not urgency:
        context.skipped_parts.append(f"the priority {quote_code(priority)} is not S, A or R")
    return urgency or ""


def _parse_diagnosis(message: Hl7Message) -> str:
    preoperative_segments = [
        segment for segment in message.get_segments("DG1") if not _DIAGNOSIS_TYPES.classify(segment.get_names(6))
    ]
    return "; ".join(filter(None, (segment.get_text(3, 2) or segment.get_text(4) for segment in preoperative_segments)))


def _parse_procedure_changes(message: Hl7Message, booking: dict[str, Any]) -> dict[str, Any]:
    """Return the procedure text and codes. A resource event is merged with `booking`; others replace it."""
    services = partition_resources(message, "AIS")
    if services.present and services.present[0](3) == NULL:
        return {"procedure": NULL, "procedure_codes": []}
    texts = _parse_service_texts(services.present)
    codes = _parse_service_codes(services.present)
    if not texts and not codes and not services.removed:
        return {}

    previous_codes = booking.get("procedure_codes") or []
    previous_texts = (
        (booking.get("procedure") or "").split(_PROCEDURE_SEPARATOR) if "procedure_codes" in booking else []
    )
    if message.trigger_event == _MODIFY_RESOURCE_EVENT:
        is_incremental = set(codes) < set(previous_codes)
    else:
        is_incremental = message.trigger_event in _RESOURCE_EVENTS or not services.present
    if is_incremental:
        removed_codes = _parse_service_codes(services.removed)
        removed_texts = _parse_service_texts(services.removed)
        if len(previous_codes) == len(previous_texts):
            # A service may be removed or renamed by its code alone.
            replaced_codes = {*removed_codes, *(codes if texts else ())}
            pairs = zip(previous_codes, previous_texts, strict=True)
            removed_texts += [text for code, text in pairs if code in replaced_codes and text not in texts]
        codes = _deduplicate_values([*(code for code in previous_codes if code not in removed_codes), *codes])
        texts = _deduplicate_values([*(text for text in previous_texts if text not in removed_texts), *texts])
    empty_value = NULL if services.removed else ""
    return {"procedure": _PROCEDURE_SEPARATOR.join(texts) or empty_value, "procedure_codes": codes}


def _parse_service_texts(services: list[Segment]) -> list[str]:
    return _deduplicate_values(service.get_text(3, 2) or service.get_text(3, 5) for service in services)


def _parse_service_codes(services: list[Segment]) -> list[str]:
    return _deduplicate_values(service.get_text(3) for service in services)


def _deduplicate_values(texts: Iterable[str]) -> list[str]:
    return [text for text in dict.fromkeys(texts) if text and text != NULL]


def _parse_mapped_observations(context: MessageContext) -> dict[str, Any]:
    """Return the values of the OBX segments that `[hl7.fields]` maps to booking fields."""
    changes = {}
    for observation in context.message.get_segments("OBX"):
        if field := context.resolver.resolve_observation(observation.get_names(3)).field:
            changes[field] = _parse_observation_value(context, observation, field)
    return changes


def _parse_observation_value(context: MessageContext, observation: Segment, field: str) -> str | float | bool:
    text = observation.get_text(5, 2) or observation.get_text(5)
    if parse_result_status(observation, context.warnings) == "withdrawn" or text == NULL:
        return NULL
    if text and field == "last_case":
        return text.upper() in ("Y", "YES", "TRUE", "1")
    if field.startswith(ATTRIBUTE_PREFIX):
        amount = parse_hl7_number(observation(5))
        if amount is not None:
            return amount
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
    return text


def _parse_demographics(context: MessageContext) -> dict[str, Any]:
    patient = context.message.get_first_segment("PID")
    birth_date = context.clock.parse_datetime(patient, 7)
    return {
        f"{ATTRIBUTE_PREFIX}age": _compute_age_years(birth_date, context.clock.documented_at) if birth_date else "",
        f"{ATTRIBUTE_PREFIX}sex": patient(8),
    }


def _compute_age_years(birth_date: datetime, reference_date: datetime) -> float:
    years = reference_date.year - birth_date.year
    if (reference_date.month, reference_date.day) < (birth_date.month, birth_date.day):
        years -= 1
    return float(min(max(years, 0), _MAX_AGE_YEARS))


class ResourceSegments(NamedTuple):
    """The segments of one resource type (AIS, AIL or AIP) that the booking keeps, and those that it removes."""

    present: list[Segment]
    removed: list[Segment]


def partition_resources(message: Hl7Message, segment_name: str) -> ResourceSegments:
    """Split the `segment_name` segments of `message` into present and removed resources."""
    segments = ResourceSegments([], [])
    for resource in message.get_segments(segment_name):
        (segments.removed if _is_removed(message, resource) else segments.present).append(resource)
    return segments


def _is_removed(message: Hl7Message, resource: Segment) -> bool:
    if _REMOVAL_TERMS.classify(resource.get_names(_ACTION_FIELD)):
        return True
    # Cancelling a booking also sets each resource's status to cancelled, without removing the resource.
    if message.trigger_event not in _RESOURCE_EVENTS:
        return False
    if status := resource.get_names(_STATUS_FIELDS[resource.name]):
        return bool(_REMOVAL_TERMS.classify(status))
    is_only_resource = sum(len(message.get_segments(name)) for name in _STATUS_FIELDS) == 1
    return message.trigger_event in _REMOVE_RESOURCE_EVENTS and is_only_resource


def _select_timing_resources(context: MessageContext, segment_name: str) -> list[Segment]:
    """Return the present resources, or none for S18 to S22, whose times apply to one resource and not the booking."""
    if context.message.trigger_event in _RESOURCE_EVENTS:
        return []
    return partition_resources(context.message, segment_name).present


def _parse_scheduled_start(context: MessageContext) -> datetime | str:
    """Return the first start time in priority order, `NULL` if that field is null, or "" if there is none."""
    message = context.message
    candidates = [
        (message.get_first_segment("TQ1"), 7, 1),
        (message.get_first_segment("SCH"), 11, 4),
        *((service, 4, 1) for service in _select_timing_resources(context, "AIS")),
        *((location_segment, 6, 1) for location_segment in _select_timing_resources(context, "AIL")),
    ]
    for segment, field, component in candidates:
        if segment(field, component):
            return context.clock.parse_datetime(segment, field, component) or NULL
    return ""


def _parse_scheduled_minutes(context: MessageContext) -> float | str:
    """Return the first unambiguous, non-zero duration in minutes.

    Return `NULL` if the duration is null, too long or ambiguous, and "" if the message has none.
    """
    is_ambiguous = False
    for duration in _iter_candidate_durations(context):
        if duration == _AMBIGUOUS:
            is_ambiguous = True
        elif isinstance(duration, float) and duration > MAX_CASE_MINUTES:
            context.skipped_parts.append(f"a booking's duration is over {MAX_CASE_MINUTES:,} minutes")
            return NULL
        elif duration:
            return duration
    if is_ambiguous:
        context.skipped_parts.append("a booking's duration has no unit and is ambiguous; set [hl7] duration_unit")
        return NULL
    return ""


def _iter_candidate_durations(context: MessageContext) -> Iterator[_Duration]:
    """Yield durations in priority order. It is lazy, so an invalid field raises an error only if it is reached."""
    parse_datetime = context.clock.parse_datetime
    timing = context.message.get_first_segment("TQ1")
    schedule = context.message.get_first_segment("SCH")
    yield _compute_interval_minutes(parse_datetime(timing, 7), parse_datetime(timing, 8))
    yield _parse_duration_field(context, timing, 13, _parse_quantity_unit(timing, 13))
    yield _parse_duration_field(context, timing, 6, _parse_quantity_unit(timing, 6))
    yield _parse_duration_field(context, schedule, 9, schedule.get_names(10) or _parse_quantity_unit(schedule, 9))
    yield _compute_interval_minutes(parse_datetime(schedule, 11, 4), parse_datetime(schedule, 11, 5))
    yield _parse_duration_code(context, schedule(11, 3))
    service_durations = [
        _parse_duration_field(context, service, 7, service.get_names(8))
        for service in _select_timing_resources(context, "AIS")
    ]
    if _AMBIGUOUS in service_durations:
        yield _AMBIGUOUS
    else:
        yield sum(minutes for minutes in service_durations if isinstance(minutes, float))


def _parse_quantity_unit(segment: Segment, field: int) -> tuple[str, ...]:
    """Return the code and text of the unit in the second component of a quantity (CQ) field."""
    return tuple(filter(None, segment.get_text(field, 2)[:_MAX_DURATION_CODE_LENGTH].split("&")[:2]))


def _compute_interval_minutes(start: datetime | None, end: datetime | None) -> float | None:
    """Return `end - start` in minutes, or None. An interval over a day is a scheduling window, not a duration."""
    if start and end and start < end <= start + timedelta(days=1):
        return (end - start) / timedelta(minutes=1)
    return None


def _parse_duration_code(context: MessageContext, code: str) -> _Duration:
    match = _DURATION_CODE.fullmatch(code.upper()[:_MAX_DURATION_CODE_LENGTH])
    if not match or (amount := parse_hl7_number(match["amount"])) is None:
        return None
    unit = match["prefix"] or match["suffix"]
    return _convert_to_minutes(context, amount, (unit,) if unit else ())


def _parse_duration_field(context: MessageContext, segment: Segment, field: int, unit: tuple[str, ...]) -> _Duration:
    text = segment(field)
    if text in ("", NULL):
        return text
    amount = parse_hl7_number(text)
    minutes = None if amount is None or amount < 0 else _convert_to_minutes(context, amount, unit)
    if minutes is None:
        raise segment.build_error(field, "is not a duration in seconds, minutes or hours")
    return minutes


def _convert_to_minutes(context: MessageContext, amount: float, unit: tuple[str, ...]) -> _Duration:
    """Convert `amount` in `unit` to minutes, or return None if `unit` is unknown."""
    if not unit and context.settings.duration_unit:
        unit = (context.settings.duration_unit,)
    if not unit:
        return _infer_unitless_minutes(amount)
    factor = _MINUTES_PER_UNIT.classify(unit)
    return None if factor is None else round(amount * factor, 4)


def _infer_unitless_minutes(amount: float) -> _Duration:
    """Convert `amount` to minutes if it is plausible in exactly one unit, and otherwise return `_AMBIGUOUS`.

    The standard's default unit is seconds, but most senders use minutes.
    """
    if amount == 0:
        return 0.0
    plausible_minutes = []
    if amount % 60 == 0 and _MIN_BOOKED_MINUTES <= amount / 60 <= MAX_CASE_MINUTES:
        plausible_minutes.append(amount / 60)
    if amount <= MAX_CASE_MINUTES:
        plausible_minutes.append(amount)
    if amount <= _MAX_BOOKED_HOURS:
        plausible_minutes.append(amount * 60)
    return plausible_minutes[0] if len(plausible_minutes) == 1 else _AMBIGUOUS


class _RankedRole(NamedTuple):
    """A booking field and a priority. The first person with the lowest `rank` fills `field`."""

    field: str
    rank: int


_ROLES = TermClassifier(
    {
        _RankedRole("anaesthetist", 1): r".*\bnurse ana?esthetist.*",
        _RankedRole("other", 0): _SUPPORT_STAFF_PATTERN,
        # 88189002 and 304292004 are the SNOMED CT codes for anaesthetist and surgeon.
        _RankedRole("anaesthetist", 0): rf"(.* )?({_ANAESTHETIST_PATTERN})( .*)?|88189002"
        r"|((primary|attending) )?(ane|ana?es(th)?|ana?esthesia)( (provider|attending|staff|md))?",
        _RankedRole("surgeon", 0): _PRIMARY_SURGEON_PATTERN,
        _RankedRole("surgeon", 1): rf"(.* )?({_SURGEON_PATTERN})( .*)?|surg|304292004",
        _RankedRole("surgeon", 2): _PROCEDURALIST_PATTERN,
    }
)


_UNSPECIFIED_ROLE = _RankedRole("surgeon", 3)  # a feed without roles lists only the surgeon


def _parse_staff_changes(context: MessageContext, booking: dict[str, Any]) -> dict[str, str]:
    """Return the changes to the staff fields of `booking`, by the roles in AIP-4. Names are never read, only ids."""
    personnel = partition_resources(context.message, "AIP")
    removed_ids = {_parse_staff_id(context, person) for person in personnel.removed}
    deletions = {field: NULL for field in _STAFF_FIELDS if booking.get(field) in removed_ids}

    assignments = []
    for person in personnel.present:
        if person(3) and (role := _parse_role(context, person)):
            assignments.append((role, _parse_staff_id(context, person)))
    ids_with_roles = {
        booking.get("anaesthetist"),
        *(staff_id for role, staff_id in assignments if role != _UNSPECIFIED_ROLE),
    }
    selected_ids: dict[str, str] = {}
    for role, staff_id in sorted(assignments, key=lambda assignment: assignment[0].rank):
        if role.field in _STAFF_FIELDS and not (role == _UNSPECIFIED_ROLE and staff_id in ids_with_roles):
            selected_ids.setdefault(role.field, staff_id)
    return deletions | selected_ids


def _parse_staff_id(context: MessageContext, person: Segment) -> str:
    """Return the id in AIP-3. A login identifies a person, so it gets the same pseudonym as in a table import."""
    staff_id = person(3)
    if staff_id in ("", NULL) or context.staff_key is None:
        return staff_id
    return pseudonymize_staff(staff_id, context.staff_key)


def _parse_role(context: MessageContext, person: Segment) -> _RankedRole | None:
    names = person.get_names(4)
    if not names or names == (NULL,):
        return _UNSPECIFIED_ROLE
    if mapped_role := find_mapped_name(context.settings.roles, *names):
        return _RankedRole(mapped_role, -1)
    role = _ROLES.classify(names)
    if role is None:
        context.skipped_parts.append(f"the role {quote_code(names)} is not in [hl7.roles]")
    return role
