"""The history of coordinators' actions, each with its display text and the request that undoes it."""

from pydantic import BaseModel, ConfigDict, Field

from orcast.board.state import SiteState, is_running
from orcast.common.limits import MAX_ESTIMATE_MINUTES
from orcast.presentation.text import TextFormatter, format_subject_label
from orcast.schemas.base import Instant
from orcast.schemas.records import Name
from orcast.schemas.rooms import ActionName, RoomAction

_INVERSE_ACTIONS: dict[ActionName, ActionName] = {
    "acknowledge": "unacknowledge",
    "accept": "unaccept",
    "decline": "undecline",
    "relieved": "unrelieved",
    "closed": "reopened",
    "estimate": "withdraw_estimate",
}


class ActionRequest(BaseModel):
    """An action on an alert needs `alert_id`, one on an estimate `case_id`, and the rest `room`.

    Relief also needs `shift_end`, and an estimate `minutes`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    action: ActionName
    room: Name | None = None
    shift_end: Instant | None = None
    alert_id: Name | None = None
    case_id: Name | None = None
    minutes: float | None = Field(default=None, ge=0, le=MAX_ESTIMATE_MINUTES, allow_inf_nan=False)


class HistoryEntry(RoomAction):
    """An action as the history shows it."""

    text: str
    undo: ActionRequest | None = Field(description="What to post to take it back, while it still stands")


def build_action_history(state: SiteState, *, room: str | None = None, limit: int | None = None) -> list[HistoryEntry]:
    """Return a site's actions, newest first.

    Args:
        state: The site's state.
        room: If given, only this room's actions are returned.
        limit: The maximum number of actions.
    """
    actions = [action for action in state.actions if room in (None, action.room)]
    actions.sort(key=lambda action: (action.as_of, action.action), reverse=True)
    formatter = TextFormatter(state.site, state.now)
    open_alert_ids = {alert.id for alert in state.list_open_alerts()}
    visited_targets = set()
    entries = []
    for action in actions[:limit]:
        undo = None
        if _get_target_key(action) not in visited_targets and _is_in_effect(action, state, open_alert_ids):
            undo = _build_undo_request(action)
        visited_targets.add(_get_target_key(action))
        entries.append(HistoryEntry(**dict(action), text=_format_action(action, formatter), undo=undo))
    return entries


def _get_target_key(action: RoomAction) -> tuple[object, ...]:
    """Return the key of the object that `action` applies to. Only the latest action on an object is in effect."""
    if action.alert_id or action.case_id:
        return action.alert_id, action.case_id
    return None, None, action.room, action.shift_end


def _is_in_effect(action: RoomAction, state: SiteState, open_alert_ids: set[str]) -> bool:
    if action.action == "decline":
        case = state.cases.get(action.case_id or "")
        is_today = state.site.get_day_end(action.as_of.timestamp()) > state.now
        return is_today and case is not None and (case.update.state, case.update.room) == ("waiting", action.room)
    if action.alert_id:
        return action.alert_id in open_alert_ids
    if action.case_id:
        case = state.cases.get(action.case_id)
        return case is not None and is_running(case.update)
    room = state.get_room(action.room or "")
    if room is None:
        return False
    if action.shift_end:
        return state.site.get_day_end(action.shift_end.timestamp()) > state.now or bool(room.cases)
    return room.closed


def _build_undo_request(action: RoomAction) -> ActionRequest | None:
    if action.action not in _INVERSE_ACTIONS:
        return None
    target = action.model_dump(include={"room", "shift_end", "alert_id", "case_id"})
    return ActionRequest(action=_INVERSE_ACTIONS[action.action], **target)


def _format_action(action: RoomAction, formatter: TextFormatter) -> str:
    text = formatter.format_action(action)
    if action.room or action.case_id:
        return f"{format_subject_label(action.room, action.case_id)}: {text}"
    return text.capitalize()
