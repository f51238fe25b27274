"""The read-only routes. Handlers are async, so that they run in the event loop that owns the board's state."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Header, HTTPException, Query, Request
from fastapi.responses import RedirectResponse, StreamingResponse
from pydantic import BaseModel, Field

from orcast.board.access.middleware import BASIC_AUTH_CHALLENGE, RequestRejectedError
from orcast.board.accuracy import Accuracy, compute_accuracy
from orcast.board.action_history import HistoryEntry, build_action_history
from orcast.board.board import Board, Status
from orcast.board.current_alerts import list_current_alerts
from orcast.board.page_sections import list_timeline_hours
from orcast.board.routes.dependencies import BoardDependency, PrincipalDependency, SiteDependency
from orcast.board.state import OpenAlert
from orcast.board.tracked_case import CaseHistory
from orcast.optimization.relief import Relief, RoomsRunning, build_relief_lists, forecast_running_room_counts
from orcast.schemas.rooms import Room

MAX_SUBSCRIBERS = 500

router = APIRouter(tags=["reading"])


class EventStreamResponse(StreamingResponse):
    media_type = "text/event-stream"


class Identity(BaseModel):
    """The authenticated user, with their permission at each site."""

    name: str = Field(description="The name that goes on your entries")
    kind: Literal["person", "token", "local"]
    sites: dict[str, Literal["read", "write"]]


@router.get("/api/me", operation_id="me_api_me_get", summary="Me")
async def get_identity(board: BoardDependency, principal: PrincipalDependency) -> Identity:
    """Who the board takes you for, and what you may do at each site."""
    readable_sites = filter(principal.can_read, board.channels)
    return Identity(
        name=principal.name,
        kind=principal.kind,
        sites={site: "write" if principal.can_write(site) else "read" for site in readable_sites},
    )


@router.get("/token", include_in_schema=False)
async def request_token(request: Request, write: bool = False) -> RedirectResponse:
    """Send a Basic challenge until the token is sufficient. A browser prompts for a password only when challenged."""
    principal = request.state.principal
    if principal is None or (write and not principal.writable_sites):
        raise RequestRejectedError(401, "give a token as the password, with any user name", BASIC_AUTH_CHALLENGE)
    return RedirectResponse("./", 303)


@router.get("/api/status", operation_id="status_api_status_get", summary="Status")
async def list_site_statuses(board: BoardDependency, principal: PrincipalDependency) -> list[Status]:
    """Each site that you may read, and whether its data is stale."""
    return [board.get_status(channel) for name, channel in board.channels.items() if principal.can_read(name)]


@router.get("/api/rooms", operation_id="rooms_api_rooms_get", summary="Rooms")
async def list_rooms(site: SiteDependency) -> list[Room]:
    """The latest message of each of today's rooms."""
    return site.state.list_rooms()


@router.get("/api/alerts", operation_id="alerts_api_alerts_get", summary="Alerts")
async def list_open_alerts(site: SiteDependency) -> list[OpenAlert]:
    """The alerts now open, oldest first. The `current_` fields have the latest forecast."""
    return list_current_alerts(site.state)


@router.get("/api/entries", operation_id="entries_api_entries_get", summary="Entries")
async def list_actions(site: SiteDependency, room: str | None = None) -> list[HistoryEntry]:
    """What has been entered in the last two days, with who and when, newest first."""
    return build_action_history(site.state, room=room)


@router.get("/api/relief", operation_id="relief_api_relief_get", summary="Relief")
async def list_relief_candidates(site: SiteDependency) -> list[Relief]:
    """For each shift end, the rooms to relieve."""
    return build_relief_lists(
        site.state.list_rooms() + site.state.list_unassigned_cases_as_rooms(), site.state.site, site.state.now
    )


@router.get("/api/running", operation_id="running_api_running_get", summary="Running")
async def list_running_room_counts(site: SiteDependency) -> list[RoomsRunning]:
    """How many rooms will still be running at each of the next hours."""
    if not site.state.now:
        return []
    hours = [hour for hour in list_timeline_hours(site.state) if hour > site.state.now]
    return forecast_running_room_counts(site.state.list_rooms() + site.state.list_unassigned_cases_as_rooms(), hours)


@router.get("/api/case", operation_id="case_api_case_get", summary="Case")
async def get_case_history(site: SiteDependency, principal: PrincipalDependency, case_id: str) -> CaseHistory:
    """How a case's forecast has moved, and what was charted as it did. A wall token gets no event or drug names."""
    if case_id not in site.state.cases:
        raise HTTPException(404, "no such case in the last day")
    return site.state.cases[case_id].build_history(include_names=not principal.is_wall_display)


@router.get("/api/accuracy", operation_id="accuracy_api_accuracy_get", summary="Accuracy")
async def get_accuracy(site: SiteDependency) -> Accuracy:
    """How the forecasts did on the cases that finished lately."""
    return compute_accuracy(list(site.state.scores.values()))


@router.get(
    "/api/events",
    operation_id="events_api_events_get",
    summary="Events",
    response_class=EventStreamResponse,
    status_code=200,
)
async def stream_events(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    rooms: Annotated[bool, Query(description="Also send `room` events")] = False,
    last_event_id: Annotated[str | None, Header()] = None,
) -> EventStreamResponse:
    """Server-sent events, described in /asyncapi.json.

    `open_alerts` comes first and replaces what the reader knew; `alert` and `action` follow. With `Last-Event-ID` the
    stream resumes after that event, or begins again with `open_alerts` if the board no longer has all that followed.
    """
    position = site.event_log.parse_event_id(last_event_id)

    def read_frames() -> bytes:
        nonlocal position
        frames = site.event_log.encode_events_since(
            position, partial(list_current_alerts, site.state), include_rooms=rooms
        )
        position = site.event_log.last_sequence_number
        return frames

    return build_stream_response(request, board, read_frames)


@router.get("/api/page", include_in_schema=False)
async def stream_page_sections(
    request: Request, board: BoardDependency, site: SiteDependency, principal: PrincipalDependency, wall: bool = False
) -> EventStreamResponse:
    """Stream all the page's sections, and then those that change. A wall display receives no procedure names."""
    position: int | None = None

    def read_frames() -> bytes:
        nonlocal position
        frames = site.page_store.encode_changes_since(
            position, include_procedures=not (wall or principal.is_wall_display)
        )
        position = site.page_store.version
        return frames

    return build_stream_response(request, board, read_frames)


def build_stream_response(request: Request, board: Board, read_frames: Callable[[], bytes]) -> EventStreamResponse:
    if board.subscriber_count >= MAX_SUBSCRIBERS:
        raise HTTPException(503, f"the board already has the maximum of {MAX_SUBSCRIBERS} subscribers")

    async def stream_until_session_ends() -> AsyncIterator[bytes]:
        async for frames in board.stream_events(read_frames):
            if not request.app.state.authenticator.is_active(request.state.principal):
                return
            yield frames

    return EventStreamResponse(stream_until_session_ends(), headers={"x-accel-buffering": "no"})
