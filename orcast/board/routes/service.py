"""The routes that concern the whole service: records, case forecasts, the Status page, and the probes."""

import asyncio
from codecs import BOM_UTF8
from itertools import takewhile
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from orcast.board.access import audit
from orcast.board.access.middleware import RequestRejectedError
from orcast.board.event_streams import encode_event
from orcast.board.routes.dependencies import DENY_WALL_DISPLAYS, BoardDependency, PrincipalDependency, SiteDependency
from orcast.board.routes.read import EventStreamResponse, build_stream_response
from orcast.board.service_status import FileResult, Operations, ServiceStatus
from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_NAME_LENGTH, MAX_TEXT_LENGTH
from orcast.schemas.records import Record, parse_record

MAX_RECORDS_PER_REQUEST = 50_000
# Further requests wait, which bounds the memory that their bodies use.
_MAX_CONCURRENT_REQUESTS = 8
_BODY_TIMEOUT_SECONDS = 30

router = APIRouter(prefix="/api")
probe_router = APIRouter(include_in_schema=False)


class StoredRecords(BaseModel):
    """The number of records that are now durable."""

    stored: int


class ResendRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reason: str = Field(default="", max_length=MAX_TEXT_LENGTH, description="Only rejections with this text")


class ResendResult(BaseModel):
    """The number of distinct messages that were sent again."""

    sent: int


def create_request_limiter() -> asyncio.Semaphore:
    """Return the value for `app.state.record_request_limiter`."""
    return asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)


async def _get_operations(board: BoardDependency) -> Operations:
    if board.operations is None:
        raise HTTPException(404, "this board is a demo, with no live service behind it")
    return board.operations


async def _require_write_everywhere(board: BoardDependency, principal: PrincipalDependency) -> None:
    if not all(map(principal.can_write, board.channels)):
        raise RequestRejectedError(403, f"{principal.name} needs write access to every site for this")


OperationsDependency = Annotated[Operations, Depends(_get_operations)]
_REQUIRE_WRITE_EVERYWHERE = Depends(_require_write_everywhere)


@router.post(
    "/records",
    tags=["writing"],
    openapi_extra={"requestBody": {"content": {"application/x-ndjson": {"schema": {"type": "string"}}}}},
)
async def submit_records(request: Request, operations: OperationsDependency) -> StoredRecords:
    """Store records, given as JSON Lines. It needs the `records` right.

    Status 200 means that all are durable. With 422, which gives the line and the cause, none is stored. After 503, send
    the request again: repeated records have no effect.
    """
    async with request.app.state.record_request_limiter:
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                body = await request.body()
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds") from None
        return StoredRecords(stored=await run_in_threadpool(_store_records, operations, body))


def _store_records(operations: Operations, body: bytes) -> int:
    try:
        records = _parse_records(body)
    except HTTPException as error:
        operations.record_refusal(error.detail)
        raise
    try:
        operations.send_records(records)
    except OrcastError as error:
        operations.record_refusal(str(error))
        raise HTTPException(503, "the records could not be stored; send them again") from None
    return len(records)


def _parse_records(body: bytes) -> list[Record]:
    lines = body.removeprefix(BOM_UTF8).rstrip().split(b"\n", MAX_RECORDS_PER_REQUEST)
    if len(lines) > MAX_RECORDS_PER_REQUEST:
        raise HTTPException(413, f"a request can have at most {MAX_RECORDS_PER_REQUEST:,} lines")
    records = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = parse_record(line)
            if record.kind == "vitals" and record.retracted and record.id is None:
                raise OrcastError("id: required when a vitals record has retracted=true")
        except OrcastError as error:
            raise HTTPException(422, f"line {line_number}: {error}") from None
        records.append(record)
    return records


@router.get("/forecasts", tags=["reading"], response_class=EventStreamResponse, status_code=200)
async def stream_forecasts(
    request: Request, board: BoardDependency, site: SiteDependency, operations: OperationsDependency
) -> EventStreamResponse:
    """Server-sent `forecast` events: each running case's forecast every minute, and at once after an event or drug."""
    try:
        await run_in_threadpool(operations.start_forecast_feed)
    except OrcastError:
        raise HTTPException(503, "the board cannot read the forecasts topic") from None
    position = site.forecasts[-1][0] if site.forecasts else 0

    def read_frames() -> bytes:
        nonlocal position
        unread = list(takewhile(lambda item: item[0] > position, reversed(site.forecasts)))
        position = unread[0][0] if unread else position
        return b"".join(encode_event("forecast", forecast.model_dump_json()) for _, forecast in reversed(unread))

    return build_stream_response(request, board, read_frames)


@router.get("/service", tags=["reading"], dependencies=[DENY_WALL_DISPLAYS])
async def get_service_status(
    board: BoardDependency, site: SiteDependency, principal: PrincipalDependency, operations: OperationsDependency
) -> ServiceStatus:
    """Each feed's last record, what was rejected or refused and why, the model, the disk and the destinations."""
    status = await run_in_threadpool(operations.build_status)
    changes: dict[str, object] = {
        "missing_cases": [case for case in status.missing_cases if case.site == site.state.name]
    }
    changes["timezone"] = site.state.site.timezone.key
    # A file or a refused message may be any site's.
    if not all(map(principal.can_read, board.channels)):
        changes |= {"files": [], "refused": []}
    return status.model_copy(update=changes)


@router.post("/resend", tags=["writing"], dependencies=[_REQUIRE_WRITE_EVERYWHERE])
async def resend_rejections(
    request: Request, principal: PrincipalDependency, operations: OperationsDependency, body: ResendRequest
) -> ResendResult:
    """Send the messages that were rejected in the last four days again, as they were."""
    try:
        sent_count = await run_in_threadpool(operations.resend_rejections, body.reason)
    except OrcastError:
        raise HTTPException(503, "the messages could not be sent; try again in a moment") from None
    audit.log_event("resent", request, principal, count=sent_count)
    return ResendResult(sent=sent_count)


@router.post(
    "/history",
    tags=["writing"],
    dependencies=[_REQUIRE_WRITE_EVERYWHERE],
    openapi_extra={"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}},
)
async def upload_history(
    request: Request,
    principal: PrincipalDependency,
    operations: OperationsDependency,
    name: Annotated[str, Query(max_length=MAX_NAME_LENGTH, description="The file's name, which gives its format")],
) -> FileResult:
    """Add the past cases of an export or a records file to those that `orcast serve` trains on."""
    if operations.import_history is None:
        raise HTTPException(409, "only `orcast serve` with no --model trains by itself")
    try:
        result = await run_in_threadpool(operations.import_history, name, await request.body())
    except (OrcastError, OSError):
        raise HTTPException(503, "the file could not be stored; check the disk") from None
    if result.error:
        raise HTTPException(422, result.error)
    audit.log_event("added history", request, principal, count=result.history_case_count)
    return result


@probe_router.get("/live")
async def check_liveness(board: BoardDependency) -> Response:
    return _build_probe_response("live", board.operations is None or board.operations.probes.is_live())


@probe_router.get("/ready")
async def check_readiness(board: BoardDependency) -> Response:
    return _build_probe_response("ready", board.operations is None or board.operations.probes.is_ready())


@probe_router.get("/metrics")
async def get_metrics(board: BoardDependency) -> Response:
    if board.operations:
        board.operations.probes.refresh_metrics()
    return Response(generate_latest(), headers={"content-type": CONTENT_TYPE_LATEST})


def _build_probe_response(probe_name: str, is_passing: bool) -> Response:
    return PlainTextResponse(f"{probe_name}\n") if is_passing else PlainTextResponse(f"not {probe_name}\n", 503)
