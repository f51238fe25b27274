"""Adds the latest forecast to open alerts, whose own figures date from when they were raised."""

from orcast.board.state import OpenAlert, SiteState, is_running
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.engine.alerts.rules import compute_end_probability
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.messages import build_single_case_room
from orcast.presentation.text import TextFormatter, format_subject_label
from orcast.schemas.rooms import Room


def list_current_alerts(state: SiteState) -> list[OpenAlert]:
    """Return the open alerts of `state`, with the `current_` fields set for those that have a forecast."""
    return [alert.model_copy(update=_build_current_fields(alert, state)) for alert in state.list_open_alerts()]


def _build_current_fields(alert: OpenAlert, state: SiteState) -> dict[str, object]:
    formatter = TextFormatter(state.site, state.now)
    label = format_subject_label(alert.room, alert.case_id)
    case = state.cases.get(alert.case_id or "")
    update = case.update if case and is_running(case.update) else None
    if alert.type == "finishing_soon" and update:
        status = CaseStatus.from_update(update)
        deadline = status.as_of + state.site.alerts.finishing_soon.lead_minutes * MINUTE
        return {
            "current_as_of": update.as_of,
            "current_probability": compute_end_probability(status, deadline),
            "current_expected_end": to_utc_datetime(round(status.median_end_time)),
            "current_message": formatter.format_finishing_soon(label, status.median_end_time).message,
        }
    if alert.shift_end is None:
        return {}
    room: Room | None = state.get_room(alert.room) if alert.room else None
    if update and not alert.room:
        room = build_single_case_room(update, state.site)
    if room is None or room.expected_end is None:
        return {}
    probabilities = {overrun.shift_end: overrun.probability for overrun in room.overruns}
    alert_text = formatter.format_relief_needed(label, alert.shift_end.timestamp(), room.expected_end.timestamp())
    return {
        "current_as_of": room.as_of,
        "current_probability": 1.0 if alert.shift_end <= room.as_of else probabilities.get(alert.shift_end),
        "current_expected_end": room.expected_end,
        "current_message": alert_text.message,
    }
