"""Builds the page's move cards from the `move_case` alerts and coordinators' decisions on them."""

from collections.abc import Iterator

from orcast.board.page_messages import MoveCard, MoveStatus
from orcast.board.state import SiteState
from orcast.common.time import MINUTE
from orcast.schemas.rooms import MOVE_ACTIONS, Alert, RoomAction

# How long the booking of an accepted move can stay unchanged before the card warns about it.
_REBOOKING_TIMEOUT_SECONDS = 10 * MINUTE
# How long a declined move keeps its card, with an Undo button.
_DECLINED_DISPLAY_SECONDS = 5 * MINUTE
_FAILED_DISPLAY_SECONDS = 30 * MINUTE


def iter_move_cards(state: SiteState) -> Iterator[MoveCard]:
    """Yield a card for each open move, and for each that was recently declined, or accepted and not made."""
    move_actions = (action for action in state.actions if action.action in MOVE_ACTIONS)
    decisions = {action.alert_id: action for action in sorted(move_actions, key=lambda action: action.as_of)}
    for alert in state.list_move_alerts():
        decision = decisions.get(alert.id)
        if status := _get_status(state, alert, decision):
            yield MoveCard(
                **dict(alert),
                status=status,
                decided_at=decision.as_of if decision else None,
                decided_by=decision.by if decision else None,
            )


def _get_status(state: SiteState, alert: Alert, decision: RoomAction | None) -> MoveStatus | None:
    case = state.cases.get(alert.case_id or "")
    if case and case.update.room == alert.to_room:
        return None
    age_seconds = state.now - decision.as_of.timestamp() if decision else 0.0
    if decision and decision.action == "decline":
        return "declined" if age_seconds < _DECLINED_DISPLAY_SECONDS else None
    if decision and decision.action == "accept":
        if alert.state == "cleared":
            return "failed" if state.now - alert.as_of.timestamp() < _FAILED_DISPLAY_SECONDS else None
        return "accepted" if age_seconds < _REBOOKING_TIMEOUT_SECONDS else "overdue"
    # The engine withdraws a closed room's move only at its next tick.
    has_closed_room = any((room := state.get_room(name or "")) and room.closed for name in (alert.room, alert.to_room))
    return "advised" if alert.state == "raised" and not has_closed_room else None
