"""The routes for coordinators' actions. Each responds only after the action has been published durably."""

import time
from collections import deque
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orcast.board.access import audit
from orcast.board.access.middleware import RequestRejectedError
from orcast.board.action_history import ActionRequest
from orcast.board.action_publisher import MAX_PENDING_ACTIONS, ActionPublisher, build_estimate_event
from orcast.board.board import Board, PlaybackState
from orcast.board.routes.dependencies import BoardDependency, SiteDependency
from orcast.board.state import SiteState, is_running
from orcast.common.errors import format_validation_error
from orcast.common.limits import MAX_ESTIMATE_MINUTES, MAX_NAME_LENGTH
from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.schemas.records import EventRecord, Name
from orcast.schemas.rooms import MOVE_ACTIONS, REQUIRED_ACTION_FIELDS, Alert, RoomAction
from orcast.schemas.staff import StaffAction

MAX_ACTIONS_PER_MINUTE = 600
_AUDIT_FIELDS = {"site", "action", "room", "shift_end", "alert_id", "minutes", "idempotency_key"}
_UNKNOWN_OUTCOME_MESSAGE = (
    "the outcome is unknown: the entry has not been acknowledged, and the board is still sending it; "
    "repeat the request with the same Idempotency-Key to learn the outcome"
)

IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=MAX_NAME_LENGTH, description="A repeated request with this key makes no new entry"),
]

router = APIRouter(prefix="/api", tags=["writing"])


class EstimateRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    case_id: Name
    minutes: float | None = Field(
        ge=0, le=MAX_ESTIMATE_MINUTES, allow_inf_nan=False, description="How many more the room expects; null withdraws"
    )


@router.post("/actions", operation_id="act_api_actions_post", summary="Act")
async def submit_action(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    body: ActionRequest,
    idempotency_key: IdempotencyKey = None,
) -> RoomAction:
    """Mark an alert seen or a room relieved or closed, accept or decline a move, or undo any of those."""
    return await _process_action(request, board, site.state, body, idempotency_key)


@router.post("/estimates", operation_id="estimate_api_estimates_post", summary="Estimate")
async def submit_estimate(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    body: EstimateRequest,
    idempotency_key: IdempotencyKey = None,
) -> EventRecord:
    """Enter or withdraw a room's own estimate for its running case. It is charted as a `room_estimate` event."""
    action_request = ActionRequest(action="withdraw_estimate" if body.minutes is None else "estimate", **dict(body))
    return build_estimate_event(await _process_action(request, board, site.state, action_request, idempotency_key))


@router.post("/demo", operation_id="demo_api_demo_post", summary="Demo")
async def update_playback(board: BoardDependency, site: SiteDependency, playback: PlaybackState) -> PlaybackState:
    """Pause a demo or change its speed."""
    if board.playback is None:
        raise HTTPException(404, "this board is live, not a demo")
    board.playback = board.playback.model_copy(update=playback.model_dump(exclude_unset=True, exclude={"ended"}))
    return board.playback


async def _process_action(
    request: Request, board: Board, state: SiteState, action_request: ActionRequest, idempotency_key: str | None
) -> RoomAction:
    principal = request.state.principal
    publisher: ActionPublisher = request.app.state.action_publisher
    # Drop the fields that this action does not use, so that they cannot change its meaning.
    fields = action_request.model_dump(include={"action", *REQUIRED_ACTION_FIELDS[action_request.action]})
    previous = publisher.find_action(state.name, principal.name, idempotency_key) if idempotency_key else None
    if previous and previous.model_dump(include=set(fields)) != fields:
        raise HTTPException(422, "Idempotency-Key: already used for a different entry")
    action = previous or _build_action(board, state, by=principal.name, idempotency_key=idempotency_key, **fields)
    await publish_entry(request, action, _AUDIT_FIELDS, is_repeat=previous is not None)
    return action


async def publish_entry(
    request: Request, action: RoomAction | StaffAction, audit_fields: set[str], *, is_repeat: bool
) -> None:
    """Store `action` durably and, unless it `is_repeat` of an earlier request, log its `audit_fields`.

    Raises:
        RequestRejectedError: If there are too many entries.
        HTTPException: If the outcome is still unknown.
    """
    principal = request.state.principal
    publisher: ActionPublisher = request.app.state.action_publisher
    if not is_repeat and publisher.is_full:
        raise RequestRejectedError(429, f"{MAX_PENDING_ACTIONS} entries are already waiting to be stored")
    _enforce_rate_limit(request.app.state.action_times)

    def log_outcome(event: str) -> None:
        if not is_repeat:
            audit.log_event(event, request, principal, **action.model_dump(mode="json", include=audit_fields))

    # A stored action is sent again too, since the event of an estimate may not have followed it.
    if not await publisher.publish_action(action, on_saved=partial(log_outcome, "entered")):
        log_outcome("outcome unknown")
        raise HTTPException(503, _UNKNOWN_OUTCOME_MESSAGE, {"orcast-outcome": "unknown", "retry-after": "2"})


def _build_action(board: Board, state: SiteState, **fields: Any) -> RoomAction:
    try:
        action = RoomAction(site=state.name, as_of=to_utc_datetime(board.allocate_action_time(state)), **fields)
    except ValidationError as error:
        raise HTTPException(422, format_validation_error(error)) from None
    if action.action in MOVE_ACTIONS:
        alert = _find_move_alert(action, state)
        # Store the case id too, because a worker that has rebuilt its state may not know the alert id.
        return action.model_copy(update={"room": alert.room, "case_id": alert.case_id})
    return action.model_copy(update={"room": _resolve_action_room(action, state)})


def _find_move_alert(action: RoomAction, state: SiteState) -> Alert:
    """Return the `move_case` alert of `action`. It must be open, unless the action undoes its decline."""
    alerts = state.list_move_alerts() if action.action == "undecline" else state.list_open_alerts()
    alert = next((alert for alert in alerts if alert.id == action.alert_id), None)
    if alert is None:
        raise HTTPException(404, "no such alert is open")
    if alert.type != "move_case":
        raise HTTPException(422, "only a move can be declined or accepted")
    return alert


def _resolve_action_room(action: RoomAction, state: SiteState) -> str | None:
    """Return the room that `action` belongs to.

    Raises:
        HTTPException: If its alert, case, room or shift end is unknown.
    """
    if action.alert_id:
        alert = next((alert for alert in state.list_open_alerts() if alert.id == action.alert_id), None)
        if alert is None:
            raise HTTPException(404, "no such alert is open")
        return alert.room
    if action.case_id:
        case = state.cases.get(action.case_id)
        if case is None or not is_running(case.update):
            raise HTTPException(404, "no such case is running")
        return case.update.room
    if state.get_room(action.room or "") is None:
        raise HTTPException(404, "no such room today")
    if action.shift_end:
        shift_ends = state.site.get_shift_ends_between(action.room, state.now - DAY, state.now + DAY)
        if action.shift_end.timestamp() not in shift_ends:
            raise HTTPException(422, "shift_end: not one of this room's shift ends within a day of now")
    return action.room


def _enforce_rate_limit(action_times: deque[float]) -> None:
    now = time.monotonic()
    if len(action_times) == MAX_ACTIONS_PER_MINUTE and now - action_times[0] < MINUTE:
        raise RequestRejectedError(429, f"more than {MAX_ACTIONS_PER_MINUTE} entries in a minute")
    action_times.append(now)
