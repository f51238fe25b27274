"""The staff routes: the advice and its events, coordinators' entries, and the roster. No name reaches a log."""

import tempfile
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orcast.board.access import audit
from orcast.board.access.authentication import Principal
from orcast.board.access.middleware import RequestRejectedError
from orcast.board.action_publisher import ActionPublisher
from orcast.board.board import Board, SiteChannel
from orcast.board.event_streams import encode_event
from orcast.board.routes.dependencies import BoardDependency, PrincipalDependency, SiteDependency
from orcast.board.routes.read import EventStreamResponse, build_stream_response
from orcast.board.routes.write import IdempotencyKey, publish_entry
from orcast.board.staff_state import remove_names
from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.limits import MAX_ROSTER_DAYS_AHEAD
from orcast.common.time import to_utc_datetime
from orcast.config.import_config import DateOrder
from orcast.connectors.roster import read_roster
from orcast.schemas.base import Instant
from orcast.schemas.records import Name
from orcast.schemas.staff import (
    REQUIRED_STAFF_ACTION_FIELDS,
    Assignment,
    Roster,
    StaffAction,
    StaffActionName,
    StaffAdvice,
    StaffStatus,
)

_MAX_EXTENSION = timedelta(hours=24)
_AUDIT_FIELDS = {"site", "action", "room", "until", "entry_time", "idempotency_key"}

router = APIRouter(prefix="/api/staff", tags=["staff"])


class StaffActionRequest(BaseModel):
    """`undo` needs `entry_time`, and every other action `staff_id`.

    `accept` and `move` also need `room`, and `stay_late` needs `until`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    action: StaffActionName = Field(description="What to enter. `accept` with another person overrides the advice")
    staff_id: Name | None = Field(default=None, description="The person. For `accept`, the one who takes the room")
    room: Name | None = Field(default=None, description="For `accept` and `move`, the room")
    until: Instant | None = Field(default=None, description="For `stay_late`, the new end of the shift")
    entry_time: Instant | None = Field(default=None, description="For `undo`, the `as_of` of the entry to undo")


class RosterReceipt(BaseModel):
    """What an uploaded roster replaced."""

    days: list[date] = Field(description="The dates whose rosters were replaced")
    shift_count: int = Field(description="The number of shifts on those dates")


def can_see_names(principal: Principal, channel: SiteChannel) -> bool:
    """Return whether `principal` has the right to the names of the staff of `channel`."""
    is_shown_to_readers = channel.state.site.staffing.show_names_to == "readers"
    return not principal.is_wall_display and (is_shown_to_readers or principal.can_write(channel.state.name))


def _get_visible_advice(principal: Principal, channel: SiteChannel) -> StaffAdvice:
    advice = channel.staff.build_current_advice() or StaffAdvice(
        site=channel.state.name, as_of=to_utc_datetime(channel.state.now)
    )
    return advice if can_see_names(principal, channel) else remove_names(advice)


@router.get("", operation_id="get_staff_advice", summary="Staff")
async def get_staff_advice(site: SiteDependency, principal: PrincipalDependency) -> StaffAdvice:
    """Who is where, and the advice. Without the right to names, people have aliases. With no roster it is empty."""
    return _get_visible_advice(principal, site)


@router.get("/assignments", operation_id="list_assignments", summary="Assignments")
async def list_assignments(site: SiteDependency, principal: PrincipalDependency) -> list[Assignment]:
    """Who covers each room now."""
    return _get_visible_advice(principal, site).assignments


@router.get(
    "/events",
    operation_id="stream_staff_events",
    summary="Staff Events",
    response_class=EventStreamResponse,
    status_code=200,
)
async def stream_staff_events(
    request: Request, board: BoardDependency, site: SiteDependency, principal: PrincipalDependency
) -> EventStreamResponse:
    """Server-sent events, described in /asyncapi.json.

    `staff` comes first and at every change, and replaces what the reader knew. Before each later one, an `assignment`
    event reports each assignment that has ended, with its `end`, and then each that has begun.
    """
    version: int | None = None
    assignments: list[Assignment] | None = None

    def read_frames() -> bytes:
        nonlocal version, assignments
        if version == site.staff.version:
            return b""
        advice = _get_visible_advice(principal, site)
        previous = advice.assignments if assignments is None else assignments
        version, assignments = site.staff.version, advice.assignments
        changes = [item.model_copy(update={"end": advice.as_of}) for item in previous if item not in assignments]
        changes += [item for item in assignments if item not in previous]
        frames = [encode_event("assignment", change.model_dump_json()) for change in changes]
        return b"".join([*frames, encode_event("staff", advice.model_dump_json())])

    return build_stream_response(request, board, read_frames)


@router.post(
    "/actions",
    operation_id="submit_staff_action",
    summary="Staff Action",
    responses={409: {"description": "The room's relief, or the person, has already been claimed"}},
)
async def submit_staff_action(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    body: StaffActionRequest,
    idempotency_key: IdempotencyKey = None,
) -> StaffAction:
    """Accept or override a relief, change a person's day, or undo an entry. The rest is then solved again."""
    publisher: ActionPublisher = request.app.state.action_publisher
    author = request.state.principal.name
    fields = body.model_dump(include={"action", *REQUIRED_STAFF_ACTION_FIELDS[body.action]})
    unsent_actions = publisher.list_pending_staff_actions(site.state.name)
    previous = next(
        (
            action
            for action in (*unsent_actions, *site.staff.actions)
            if idempotency_key and (action.idempotency_key, action.by) == (idempotency_key, author)
        ),
        None,
    )
    if previous and previous.model_dump(include=set(fields)) != fields:
        raise HTTPException(422, "Idempotency-Key: already used for a different entry")
    action = previous or _build_action(
        board, site, unsent_actions, by=author, idempotency_key=idempotency_key, **fields
    )
    await publish_entry(request, action, _AUDIT_FIELDS, is_repeat=previous is not None)
    return action


def _build_action(board: Board, site: SiteChannel, unsent_actions: list[StaffAction], **fields: Any) -> StaffAction:
    try:
        as_of = to_utc_datetime(board.allocate_action_time(site.state))
        action = StaffAction(site=site.state.name, as_of=as_of, **fields)
    except ValidationError as error:
        raise HTTPException(422, format_validation_error(error)) from None
    advice = site.staff.advice
    if advice is None:
        raise HTTPException(404, "this site has no roster")
    if action.action == "undo":
        entries = (*advice.entries, *site.staff.actions)
        if not any(entry.as_of == action.entry_time and entry.action != "undo" for entry in entries):
            raise HTTPException(404, "no entry has that entry_time")
        return action
    person = next((person for person in advice.staff if person.staff_id == action.staff_id), None)
    if person is None:
        raise HTTPException(404, "no such person is on today's roster")
    _validate_person(action, person)
    if action.room:
        room = site.state.get_room(action.room)
        if room is None or not room.remaining_quantiles:
            raise HTTPException(404, "no such room has work today")
    if action.action == "accept":
        _validate_claim(site, action, person, site.staff.list_claims(unsent_actions))
    return action


def _validate_person(action: StaffAction, person: StaffStatus) -> None:
    if action.action == "call_in" and person.state != "on_call":
        raise HTTPException(409, "that person is not on call, or has already been called")
    if action.action in ("accept", "stay_late") and person.state in ("on_call", "sick"):
        raise HTTPException(422, "that person is not on duty")
    if action.until and not max(person.start, action.as_of) < action.until <= person.end + _MAX_EXTENSION:
        raise HTTPException(422, "until: must be in the future, and within 24 hours of the shift end")


def _validate_claim(site: SiteChannel, action: StaffAction, person: StaffStatus, claims: list[tuple[str, str]]) -> None:
    if any(room == action.room for room, _ in claims):
        raise HTTPException(409, "that room's relief has already been claimed; undo that entry first")
    if any(staff_id == action.staff_id for _, staff_id in claims):
        raise HTTPException(409, "that person is already relieving another room")
    if person.state == "off_duty":
        raise HTTPException(422, "that person is not on duty")
    room = site.state.get_room(action.room or "")
    cases = (site.state.cases.get(case.case_id) for case in (room.cases[-1:] if room else ()))
    services = {service.casefold() for service in person.services}
    if services and any(
        case and case.update.service and case.update.service.casefold() not in services for case in cases
    ):
        raise HTTPException(422, "that person does not cover the service of the room's last case")


@router.post("/roster", operation_id="upload_roster", summary="Upload Roster")
async def upload_roster(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    dates: Annotated[DateOrder | None, Query(description="How to read 02/03/2027")] = None,
) -> RosterReceipt:
    """Replace the site's roster on each date of a spreadsheet, sent as `application/octet-stream`.

    Only dates from yesterday to 35 days ahead are read. An invalid file changes nothing.
    """
    content = await request.body()
    timestamp = board.allocate_action_time(site.state)
    try:
        rosters = await run_in_threadpool(partial(_read_rosters, content, board, site, timestamp, dates))
    except OrcastError as error:
        raise HTTPException(422, str(error)) from None
    try:
        for roster in rosters:
            await run_in_threadpool(board.send, roster)
            board.apply_message(roster)
    except OrcastError:
        raise RequestRejectedError(503, "not every date was stored; send the same file again") from None
    audit.log_event("entered", request, request.state.principal, site=site.state.name, action="roster")
    return RosterReceipt(
        days=[date.fromisoformat(roster.day) for roster in rosters],
        shift_count=sum(len(roster.shifts) for roster in rosters),
    )


def _read_rosters(
    content: bytes, board: Board, site: SiteChannel, timestamp: float, dates: DateOrder | None
) -> list[Roster]:
    name = site.state.name
    sites = {site_name: channel.state.site for site_name, channel in board.channels.items()}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "roster")
        path.write_bytes(content)
        try:
            table = read_roster(path, sites, dates=dates, default_site=name)
        except OrcastError as error:
            raise OrcastError(str(error).replace(str(path), "the file")) from None
    rosters = table.build_upcoming_rosters(name, timestamp)
    if not rosters:
        raise OrcastError(f"the file has no shift at {name} from yesterday to {MAX_ROSTER_DAYS_AHEAD} days ahead")
    return rosters
