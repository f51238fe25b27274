"""Converts ADT transfers and discharges into `recovery_in` and `recovery_out` events."""

from typing import Any

from orcast.common.time import DAY, HOUR
from orcast.connectors.hl7.context import MessageContext
from orcast.connectors.hl7.identifiers import is_same_patient
from orcast.connectors.hl7.message import Segment
from orcast.connectors.hl7.state import Hl7StateStore, StoredCase
from orcast.schemas.records import RECOVERY_EVENTS

# A transfer is attributed to a case that started at most this long before it.
_MAX_SECONDS_SINCE_START = DAY + 12 * HOUR


def parse_transfer(context: MessageContext, state: Hl7StateStore) -> tuple[StoredCase, dict[str, Any]] | None:
    """Return the patient's latest case and the event for a move into or out of a recovery unit, or None."""
    message = context.message
    visit = message.get_first_segment("PV1")
    is_discharge = message.trigger_event == "A03"
    is_in_recovery = not is_discharge and _is_recovery_location(context, visit, 3)
    was_in_recovery = _is_recovery_location(context, visit, 3 if is_discharge else 6)
    patient = context.parse_patient(message.get_first_segment("PID"))
    if not patient or (is_in_recovery and was_in_recovery):
        return None

    event = message.get_first_segment("EVN")
    occurred_at = (
        context.clock.parse_datetime(event, 6) or context.clock.parse_datetime(event, 2) or context.clock.documented_at
    )
    cases = [
        case
        for case in state.find_cases_by_patient(patient)
        if is_same_patient(patient, case.patient)
        and 0 <= occurred_at.timestamp() - (case.start or 0.0) <= _MAX_SECONDS_SINCE_START
    ]
    if not cases:
        return None
    case = max(cases, key=lambda candidate: candidate.start or 0.0)
    name = "recovery_in" if is_in_recovery else "recovery_out"
    # Many senders omit the prior location, so the stored events decide whether this is an arrival or a departure.
    has_arrived, has_left = (bool(state.load_entries(case.id, f"event {key}")) for key in RECOVERY_EVENTS)
    if has_arrived if is_in_recovery else has_left or not (has_arrived or was_in_recovery):
        return None
    draft = {
        "kind": "event",
        "id": name,
        "name": name,
        "revises": False,
        "retracted": False,
        "occurred_at": occurred_at,
    }
    return case, draft


def _is_recovery_location(context: MessageContext, visit: Segment, field: int) -> bool:
    """Return whether the unit or the room in `field` of `visit` contains one of the `recovery_units`."""
    location = f"{visit(field, 1)} {visit(field, 2)}".upper()
    return any(unit in location for unit in context.settings.recovery_units)
