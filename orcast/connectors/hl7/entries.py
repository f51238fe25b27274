"""Parsing of events, readings and doses from ORU and RAS messages.

Each entry is a record draft, paired with the keys that `case_matching` uses to find its case.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from orcast.connectors.hl7.case_matching import CaseMatchKeys
from orcast.connectors.hl7.context import MessageContext, parse_hl7_number
from orcast.connectors.hl7.message import NULL, ErrorCode, Hl7Error, Hl7Message, Segment
from orcast.connectors.hl7.settings import find_mapped_name
from orcast.connectors.hl7.terminology import (
    DeviceChannel,
    SignalSource,
    TermClassifier,
    parse_result_status,
    quote_code,
)
from orcast.connectors.hl7.timestamps import has_time_of_day
from orcast.connectors.hl7.versioning import (
    RecordDraft,
    build_repeated_hour_hint,
    compute_id_digest,
    format_id_timestamp,
)
from orcast.connectors.signals import convert_to_canonical_unit
from orcast.schemas.records import MILESTONES
from orcast.schemas.signals import is_valid_reading

_TIME_TYPES = ("TS", "DTM", "DT")
_TEXT_TYPES = ("CE", "CWE", "ST", "ID", "IS")

_OBX_VALUE_TYPE = 2
_OBX_IDENTIFIER = 3
_OBX_VALUE = 5
_OBX_OBSERVED_AT = 14

# The sum of these lengths is within the limit for an entry id.
_MAX_EVENT_NAME_LENGTH = 120
_MAX_INSTANCE_ID_LENGTH = 70

_NOT_GIVEN = "not_given"
_NO_CHANGE = "no_change"
_INFER_FROM_DOSE = "as_dosed"  # the dose was administered, and its unit and amount determine the action

_DOSE_ACTIONS = TermClassifier(
    {
        _NOT_GIVEN: r"re|na|not (given|administered|done)( .*)?|(patient )?refused|(mar )?(with)?(held|hold)|missed"
        r"|omitted|wasted?|cancell?ed( entry)?|(entered )?in error|due|pending",
        "stopped": r"(infusion )?(stop|stopped|paused?|ended|discontinued|suspended)|infusion completed?",
        "rate_change": r"(rate|dose|rate dose) (changed?|increased?|decreased?)|titrated?",
        "started": r"(infusion )?(start|started|restart|restarted|resumed)|new (bag|syringe)( syringe)?|begin bag",
        "given": r"bolus( from .*)?|given( .*)?|(iv )?push",
        _NO_CHANGE: r"rate (dose )?verif(y|ied)|handoff|mar unhold",
        # HL7 table 0322, and the two codes that the standard suggests for RXA-9.
        _INFER_FROM_DOSE: r"cp|pa|completed?|(partially )?administered|done|00|01",
    }
)
_ACTION_CODES = TermClassifier({"delete": r"d|deleted?", "update": r"u|updated?", "add": r"a|add(ed)?|x"})  # RXA-21

_UNKNOWN_AMOUNT = 999
_RATE_PERIODS = {"h1": "h", "m1": "min"}
_RATE_UNIT = re.compile(r"(/ ?| per )(h|hr|hour|min|minute)\b|\.(h|min)-1")

_MAX_DEVICE_PATH_LENGTH = 40

UnmatchedEntry = tuple[CaseMatchKeys, RecordDraft]


def parse_oru_entries(context: MessageContext) -> list[UnmatchedEntry]:
    """Parse the events and readings of an ORU message. Events come first, as they may start the readings' case."""
    entries: list[UnmatchedEntry] = []
    # A patient's devices have separate OBR segments but share a frame, which uses the match keys of the first.
    readings_by_patient: dict[object, tuple[CaseMatchKeys, list[_DeviceReading]]] = {}
    for group in _group_by_order(context.message, "OBR", "OBX"):
        match_keys = _build_match_keys(context, group)
        readings, other_observations = _parse_readings(context, group.order, group.members)
        if other_observations:
            entries += [(match_keys, draft) for draft in parse_events(context, other_observations)]
        _, patient_readings = readings_by_patient.setdefault(
            (match_keys.location, match_keys.patient), (match_keys, [])
        )
        patient_readings += readings
    for match_keys, readings in readings_by_patient.values():
        entries += [(match_keys, draft) for draft in _build_frames(readings)]
    return entries


def parse_ras_entries(context: MessageContext) -> list[UnmatchedEntry]:
    """Parse the doses of a RAS message. Raise `Hl7Error` if it has no RXA segment or an invalid one."""
    if not context.message.get_segments("RXA"):
        raise Hl7Error(ErrorCode.SEGMENT_SEQUENCE_ERROR, "message has no RXA segment")
    entries = []
    for group in _group_by_order(context.message, "ORC", "RXA"):
        visit_keys = _build_match_keys(context, group)
        for rxa_segment in group.members:
            match_keys = visit_keys._replace(location=context.parse_location(rxa_segment, 11) or visit_keys.location)
            if draft := _parse_administration(context, group.order, rxa_segment):
                entries.append((match_keys, draft))
    return entries


@dataclass(slots=True)
class _OrderGroup:
    """An OBR or ORC segment, with its parent PID and PV1 segments and its child OBX or RXA segments."""

    patient: Segment
    visit: Segment
    order: Segment
    members: list[Segment] = field(default_factory=list)


def _group_by_order(message: Hl7Message, order_name: str, member_name: str) -> list[_OrderGroup]:
    """Rebuild the hierarchy of the flat segment list, which may cover several patients. Return the non-empty groups."""
    empty_segment = message.build_empty_segment("")
    groups = [_OrderGroup(patient=empty_segment, visit=empty_segment, order=empty_segment)]
    for segment in message.segments:
        if segment.name == member_name:
            groups[-1].members.append(segment)
        elif segment.name == "PID":
            groups.append(_OrderGroup(patient=segment, visit=empty_segment, order=empty_segment))
        elif segment.name == "PV1":
            groups.append(_OrderGroup(groups[-1].patient, visit=segment, order=groups[-1].order))
        elif segment.name == order_name:
            groups.append(_OrderGroup(groups[-1].patient, groups[-1].visit, order=segment))
    return [group for group in groups if group.members]


def _build_match_keys(context: MessageContext, group: _OrderGroup) -> CaseMatchKeys:
    order_and_visit_ids = (group.order(2), group.order(3), group.visit(19))
    return CaseMatchKeys(
        location=context.parse_location(group.visit, 3),
        patient=context.parse_patient(group.patient),
        candidate_case_ids=tuple(filter(None, order_and_visit_ids)),
    )


def parse_events(context: MessageContext, observations: Sequence[Segment]) -> Iterator[RecordDraft]:
    """Yield a draft for each milestone or mapped event among the OBX segments `observations`.

    Other timestamps are skipped, since they could be patient data such as a date of birth.
    """
    for observation in observations:
        names = observation.get_names(_OBX_IDENTIFIER)
        target = context.resolver.resolve_observation(names)
        if target.field:
            continue
        value_type = observation(_OBX_VALUE_TYPE).upper()
        name = target.event
        if not name and value_type in _TEXT_TYPES and observation(_OBX_OBSERVED_AT):
            # Some senders use a generic identifier in OBX-3, and put the event name in OBX-5.
            name = context.resolver.resolve_event(observation.get_names(_OBX_VALUE))
        if name:
            if draft := _parse_event(context, observation, name, value_type):
                yield draft
        elif value_type in _TIME_TYPES:
            context.skipped_parts.append(f"the time {quote_code(names)} is not in [hl7.events]")


def _parse_event(context: MessageContext, observation: Segment, name: str, value_type: str) -> RecordDraft | None:
    status = parse_result_status(observation, context.warnings)
    if status == "absent":
        return None
    value = observation(_OBX_VALUE)
    is_time_value = value_type in _TIME_TYPES or has_time_of_day(value)
    time_field = _OBX_VALUE if is_time_value else _OBX_OBSERVED_AT
    is_retracted = status == "withdrawn" or value == NULL
    occurred_at = context.clock.parse_event_time(observation, time_field)
    if occurred_at is None and not is_retracted:
        if value:
            raise observation.build_error(time_field, f"has no time of day for {name}")
        return None
    instance_id = _build_instance_id(observation, name, occurred_at)
    return {
        "kind": "event",
        "id": f"{name[:_MAX_EVENT_NAME_LENGTH]} {instance_id[:_MAX_INSTANCE_ID_LENGTH]}".strip(),
        "name": name,
        "revises": is_retracted or status == "corrected",
        "retracted": is_retracted,
        "occurred_at": occurred_at or context.clock.documented_at,
        "value": parse_hl7_number(value) if value_type == "NM" and not is_time_value else None,
        **build_repeated_hour_hint(context.clock, observation, time_field),
    }


def _build_instance_id(observation: Segment, name: str, occurred_at: datetime | None) -> str:
    """Return the id part that distinguishes this event from others with the same `name`."""
    if sender_id := observation(21) or observation(4):
        return sender_id
    # A milestone occurs once, so a different time is a correction. Other events can recur.
    if name in MILESTONES or occurred_at is None:
        return ""
    return format_id_timestamp(occurred_at)


class _DeviceReading(NamedTuple):
    """A reading in the signal's canonical unit. `value` is None if it only withdraws a previous reading."""

    source: SignalSource
    value: float | None
    occurred_at: datetime
    is_withdrawal: bool


def _parse_readings(
    context: MessageContext, request: Segment, observations: Sequence[Segment]
) -> tuple[list[_DeviceReading], list[Segment]]:
    """Return the valid readings under the OBR segment `request`, and the `observations` that are not signals."""
    readings = []
    other_observations = []
    times_by_path: dict[tuple[str, ...], datetime] = {}
    request_time = None
    for observation in observations:
        occurred_at = context.clock.parse_event_time(observation, 14) if observation.get_raw(14) else None
        if occurred_at:
            times_by_path[_parse_device_path(observation)] = occurred_at
        channel = context.channels.get_channel(observation)
        if channel.source is None:
            other_observations.append(observation)
            if channel.skip_reason and observation.get_raw(5):
                context.skipped_parts.append(channel.skip_reason)
            continue
        context.warnings += channel.warnings
        value = (
            _parse_reading_value(context, observation, channel, channel.source.signal) if channel.has_value else None
        )
        if value is None and not channel.is_withdrawal:
            continue
        if occurred_at is None and times_by_path:
            occurred_at = _find_inherited_time(_parse_device_path(observation), times_by_path)
        if occurred_at is None:
            request_time = request_time or context.clock.parse_event_time(request, 7) or context.clock.documented_at
            occurred_at = request_time
        readings.append(_DeviceReading(channel.source, value, occurred_at, channel.is_withdrawal))
    return readings, other_observations


def _build_frames(readings: Sequence[_DeviceReading]) -> list[RecordDraft]:
    """Group `readings` into one vitals draft per time, taking each signal from its highest-priority source."""
    frames_by_time: dict[datetime, RecordDraft] = {}
    # Sorted by signal, then by source priority.
    for (signal, rank), value, occurred_at, is_withdrawal in sorted(readings, key=attrgetter("source")):
        frame = frames_by_time.get(occurred_at)
        if frame is None:
            frame = frames_by_time[occurred_at] = {
                "kind": "vitals",
                "occurred_at": occurred_at,
                "values": {},
                "ranks": {},
            }
        if value is not None and rank <= frame["ranks"].get(signal, rank):
            frame["values"][signal] = value
            frame["ranks"][signal] = rank
        if is_withdrawal:
            frame.setdefault("withdraws", {}).setdefault(signal, []).append(rank)
    return [frames_by_time[time] for time in sorted(frames_by_time)]


def _parse_device_path(observation: Segment) -> tuple[str, ...]:
    """Parse the containment path in OBX-4: reading 1.2.3.4 is in channel 1.2.3.0 of device 1.0.0.0."""
    path = observation(4)[:_MAX_DEVICE_PATH_LENGTH].split(".")
    while len(path) > 1 and path[-1] == "0":
        path.pop()
    return tuple(path)


def _find_inherited_time(path: tuple[str, ...], times_by_path: dict[tuple[str, ...], datetime]) -> datetime | None:
    """Return the time of the nearest channel or device that contains `path`, or None."""
    for depth in reversed(range(1, len(path))):
        if path[:depth] in times_by_path:
            return times_by_path[path[:depth]]
    return None


def _parse_reading_value(
    context: MessageContext, observation: Segment, channel: DeviceChannel, signal: str
) -> float | None:
    text = observation(5, 2 if channel.is_structured else 1)
    if not text or text == NULL:
        return None
    amount = parse_hl7_number(text)
    if channel.skip_reason or amount is None:
        context.skipped_parts.append(channel.skip_reason or f"a reading of {signal} is not a number")
        return None
    value = convert_to_canonical_unit(signal, amount * channel.concentration_ratio, channel.unit)
    if value is None or not is_valid_reading(signal, value):
        context.skipped_parts.append(f"a reading of {signal} is outside the physically possible range")
        return None
    return value


def _parse_administration(context: MessageContext, order: Segment, rxa_segment: Segment) -> RecordDraft | None:
    """Parse an RXA segment into a medication draft, or return None if its action is unknown or changes nothing.

    The first word of the draft's id identifies the order and its administration counter (RXA-2).
    """
    drug_names = rxa_segment.get_names(5)
    occurred_at = context.clock.parse_event_time(rxa_segment, 3)
    if not drug_names or drug_names[0] == NULL:
        raise rxa_segment.build_error(5, "names no drug", ErrorCode.REQUIRED_FIELD_MISSING)
    if occurred_at is None:
        raise rxa_segment.build_error(3, "has no time of day", ErrorCode.REQUIRED_FIELD_MISSING)
    name = find_mapped_name(context.settings.drugs, *drug_names) or rxa_segment.get_text(5, 2) or drug_names[0]
    unit = _parse_dose_unit(rxa_segment)
    dose = _parse_dose(rxa_segment, unit)
    action_code = _ACTION_CODES.classify(rxa_segment.get_names(21) or ("A",))
    if action_code is None:
        context.skipped_parts.append(f"a dose's action code {quote_code(rxa_segment.get_names(21))} is not A, U or D")
        return None
    explicit_action = _parse_explicit_action(context, rxa_segment)
    if explicit_action in (None, _NO_CHANGE) and action_code != "delete":
        return None

    action = (
        _infer_action(dose, unit)
        if explicit_action in (None, _NO_CHANGE, _INFER_FROM_DOSE, _NOT_GIVEN)
        else explicit_action
    )
    is_retracted = action_code == "delete" or explicit_action == _NOT_GIVEN
    order_number = order(2) or order(3)
    dose_counter = rxa_segment(2)
    series_id = compute_id_digest(order_number or name, dose_counter)
    return {
        "kind": "medication",
        "id": f"{series_id} {compute_id_digest(name, action, dose, occurred_at.timestamp())}",
        "revises": is_retracted or action_code == "update",
        "was_not_given": explicit_action == _NOT_GIVEN and action_code == "add",
        "retracted": is_retracted,
        "name": name,
        "action": action,
        "dose": dose,
        "unit": unit or None,
        "occurred_at": occurred_at,
        **build_repeated_hour_hint(context.clock, rxa_segment, 3),
    }


def _parse_dose(rxa_segment: Segment, unit: str) -> float | None:
    text = rxa_segment(6)
    if text in ("", NULL):
        return None
    dose = parse_hl7_number(text)
    if dose is None:
        raise rxa_segment.build_error(6, "is not a number")
    # 999 means unknown only without a unit. With a unit, it is a pump's maximum rate.
    return None if dose == _UNKNOWN_AMOUNT and not unit else dose


def _parse_dose_unit(rxa_segment: Segment) -> str:
    """Return the code in RXA-7, or its text if the code is numeric, divided by any period in RXA-12."""
    unit = rxa_segment(7).replace(NULL, "")
    if not unit or unit.isdigit():
        unit = rxa_segment(7, 2)
    period = rxa_segment(12).lower()
    period = _RATE_PERIODS.get(period, period)
    if period and not unit.endswith(f"/{period}"):
        return f"{unit}/{period}"
    return unit


def _parse_explicit_action(context: MessageContext, rxa_segment: Segment) -> str | None:
    """Parse the action in RXA-20 and RXA-9. Return None for an unknown status, which could mean "not given"."""
    status_names = tuple(name for name in rxa_segment.get_names(20) if name != NULL)
    note_names = rxa_segment.get_names(9)
    status = _resolve_action(context, status_names) if status_names else _INFER_FROM_DOSE
    if status is None:
        context.skipped_parts.append(f"a dose's status {quote_code(status_names)} is not in [hl7.actions]")
        return None
    note_action = _resolve_action(context, note_names)
    if note_action is None and note_names and status == _INFER_FROM_DOSE:
        # The note is not quoted, as it may contain patient data.
        context.warnings.append(
            "a dose's note in RXA-9 is not in [hl7.actions], so its action is inferred from its unit"
        )
    # Some senders use "Given" for every completed action, so the note can be more specific.
    if note_action not in (None, _INFER_FROM_DOSE) and status in (_INFER_FROM_DOSE, "given"):
        return note_action
    return status


def _resolve_action(context: MessageContext, names: tuple[str, ...]) -> str | None:
    return find_mapped_name(context.settings.actions, *names) or _DOSE_ACTIONS.classify(names)


def _infer_action(dose: float | None, unit: str) -> str:
    if not _RATE_UNIT.search(unit.lower()):
        return "given"
    return "stopped" if dose == 0 else "started"
