"""The advice routes: add-on placement, move evaluation and day plans. None of them changes any state.

Each handler copies what it needs from the board's state and computes in a worker thread, so the event loop stays
responsive.
"""

import base64
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from orcast.board.board import Board
from orcast.board.capacity.recovery import forecast_problem_recovery
from orcast.board.page_messages import PlanSheet
from orcast.board.planning.planner import Planner, UploadedSchedule, build_current_problem
from orcast.board.planning.rendering import render_plan_fragment
from orcast.board.routes.dependencies import DENY_WALL_DISPLAYS, BoardDependency, SiteDependency
from orcast.board.routes.downloads import build_download_response
from orcast.board.state import SiteState
from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_CASE_MINUTES, MAX_MOVES
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.import_config import DateOrder
from orcast.config.sites import normalize_label
from orcast.optimization.add_ons import AddOn, Placements, estimate_quantiles_from_booking, rank_placements
from orcast.optimization.advice import Advice, build_advice
from orcast.optimization.moves import Move, evaluate_move
from orcast.optimization.plans import Plan, build_plan
from orcast.optimization.problem import SchedulingProblem
from orcast.schemas.records import CaseRecord, Label, Name, Text

MAX_CONCURRENT_PLANS = 3
_XLSX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_URGENT_PATTERN = re.compile(r"^(urgent|emerg|immediate)", re.IGNORECASE)

router = APIRouter(prefix="/api", tags=["advice"])
_plan_semaphore = threading.BoundedSemaphore(MAX_CONCURRENT_PLANS)

ResultT = TypeVar("ResultT")


class AddOnQuery(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    minutes: float | None = Field(default=None, gt=0, le=MAX_CASE_MINUTES, description="Its booked length")
    procedure: Text = Field(default="", description="With this, the model estimates its length")
    service: Label = Field(default="", description="By default, that of today's cases with the same procedure")
    surgeon: Label = Field(default="", description="As in the bookings")
    urgent: bool = Field(default=False, description="Take the next free slot, and rank mainly by waiting time")


class PlanQuery(BaseModel):
    day: date | None = Field(default=None, description="By default tomorrow, or for a file its next day")
    max_moves: int | None = Field(default=None, ge=0, le=MAX_MOVES)
    pin: list[Name] = Field(default_factory=list, description="Cases that must keep their room")
    close: list[Name] = Field(default_factory=list, description="Rooms that cannot be used")
    format: Literal["json", "xlsx", "sheet"] = Field(default="json", description="`sheet` is for the board's own page")


class FileQuery(PlanQuery):
    file_name: Name = Field(description="Its extension says what kind of file it is")
    dates: DateOrder | None = Field(default=None, description="How to read 02/03/2027")


@router.get("/add-on", operation_id="add_on_api_add_on_get", summary="Add On")
async def recommend_add_on_rooms(
    board: BoardDependency, site: SiteDependency, case: Annotated[AddOnQuery, Query()]
) -> Placements:
    """Where a new case should go. Give its minutes, its procedure, or both."""
    problem = build_today_problem(site.state)
    urgent_case_ids = {update.case_id for update in problem.updates if _URGENT_PATTERN.match(update.urgency or "")}

    def compute_response() -> Placements:
        add_on_case, is_unfamiliar = build_add_on(case, problem, board.planner)
        placements = rank_placements(
            add_on_case, apply_site_parameters(problem, board).build_site_schedule(), urgent_case_ids
        )
        return placements.model_copy(update={"booked_minutes": case.minutes, "unfamiliar": is_unfamiliar})

    return await run_in_thread(compute_response)


@router.get("/move", operation_id="move_api_move_get", summary="Move")
async def evaluate_case_move(
    board: BoardDependency, site: SiteDependency, case_id: Name, to_room: Name, swap_with: Name | None = None
) -> Advice:
    """What changing a waiting case's room would do, or swapping it with a case there. Scheduled starts are kept."""
    problem = build_today_problem(site.state)

    def compute_response() -> Advice:
        day = apply_site_parameters(problem, board).build_site_schedule()
        if case_id not in day.case_positions and (swap_with or case_id not in day.displaced_cases):
            raise HTTPException(404, "no such case is waiting on a list today")
        if to_room not in day.rooms:
            raise HTTPException(404, "no such room today")
        if to_room == day.get_case_room(case_id).name:
            raise OrcastError("the case is in that room already")
        if swap_with and (swap_with not in day.case_positions or day.get_case_room(swap_with).name != to_room):
            raise HTTPException(404, "no such case is waiting in that room")
        advice = build_advice(evaluate_move(day, Move(case_id, to_room, swap_with, keeps_start=True)))
        return advice.model_copy(update={"approximate": board.planner is None})

    return await run_in_thread(compute_response)


@router.get(
    "/plan",
    operation_id="plan_bookings_api_plan_get",
    summary="Plan Bookings",
    dependencies=[DENY_WALL_DISPLAYS],
    response_model=Plan,
)
async def plan_bookings(board: BoardDependency, site: SiteDependency, query: Annotated[PlanQuery, Query()]) -> Response:
    """The plan for today or a day to come, from the live bookings."""
    today_problem = build_today_problem(site.state)
    current_day = today_problem.site.get_working_day(today_problem.timestamp)
    day = query.day or today_problem.site.get_working_day(today_problem.site.get_day_end(today_problem.timestamp))
    if day < current_day:
        raise HTTPException(422, f"{day} is over; choose today or a later day")

    def compute_response() -> Response:
        problem = (
            apply_site_parameters(today_problem, board)
            if day == current_day
            else require_planner(board).build_problem_from_bookings(today_problem.site_name, day)
        )
        return _build_plan_response(problem, query, [], today_problem.timestamp)

    with limit_concurrent_plans():
        return await run_in_thread(compute_response)


@router.post(
    "/plan",
    operation_id="plan_file_api_plan_post",
    summary="Plan File",
    dependencies=[DENY_WALL_DISPLAYS],
    response_model=Plan,
)
async def plan_file(
    request: Request, board: BoardDependency, site: SiteDependency, query: Annotated[FileQuery, Query()]
) -> Response:
    """The plan for a list of bookings, sent as `application/octet-stream`. The file is not kept."""
    upload = UploadedSchedule(query.file_name, await request.body(), query.dates)
    site_name = site.state.name
    made_at = site.state.now or time.time()

    def compute_response() -> Response:
        problem, import_messages = require_planner(board).build_problem_from_upload(site_name, query.day, upload)
        return _build_plan_response(problem, query, import_messages, made_at)

    with limit_concurrent_plans():
        return await run_in_thread(compute_response)


def _build_plan_response(
    problem: SchedulingProblem, query: PlanQuery, import_messages: list[str], made_at: float
) -> Response:
    from orcast.board.planning.workbook import build_plan_workbook  # slow to import

    plan = build_plan(problem.apply_constraints(query.pin, query.close), query.max_moves)
    plan = plan.model_copy(update={"made_at": to_utc_datetime(made_at // MINUTE * MINUTE)})
    if query.format == "xlsx":
        return build_download_response(f"plan-{plan.date}.xlsx", build_plan_workbook(plan), _XLSX_MEDIA_TYPE)
    if query.format == "sheet":
        # The workbook is sent with the sheet, since a later request could give a different plan.
        workbook = base64.b64encode(build_plan_workbook(plan)).decode()
        plan = PlanSheet(
            **dict(plan),
            sheet=render_plan_fragment(plan),
            remarks=import_messages,
            workbook=workbook,
            recovery=forecast_problem_recovery(problem, is_whole_day=True),
        )
    return JSONResponse(plan.model_dump(mode="json"))


def build_today_problem(state: SiteState) -> SchedulingProblem:
    problem = build_current_problem(state)
    # Future days can be planned before the first message has arrived.
    return problem if state.now else replace(problem, timestamp=time.time())


def apply_site_parameters(problem: SchedulingProblem, board: Board) -> SchedulingProblem:
    return replace(problem, room_model=board.planner.get_site_parameters()) if board.planner else problem


def build_add_on(case: AddOnQuery, problem: SchedulingProblem, planner: Planner | None) -> tuple[AddOn, bool]:
    """Return the add-on that `case` describes, and whether the model is unfamiliar with it."""
    service = case.service or _infer_service(case.procedure, problem)
    quantiles, is_unfamiliar = _estimate_duration(case.model_copy(update={"service": service}), problem, planner)
    equipment = problem.site.find_required_equipment(case.procedure)
    add_on = AddOn(quantiles=quantiles, service=service, surgeon=case.surgeon, urgent=case.urgent, equipment=equipment)
    return add_on, is_unfamiliar


def _infer_service(procedure: str, problem: SchedulingProblem) -> str:
    """Return the most common service of the known cases of `procedure`, or an empty string if there is none."""
    key = normalize_label(procedure)
    counts = Counter(
        update.service
        for update in problem.updates
        if update.service and key and normalize_label(update.procedure) == key
    )
    return max(sorted(counts), key=counts.__getitem__, default="")


def _estimate_duration(
    case: AddOnQuery, problem: SchedulingProblem, planner: Planner | None
) -> tuple[tuple[float, ...], bool]:
    """Return the add-on's duration quantiles, and whether the model is unfamiliar with it.

    For an unfamiliar case, the booked minutes are more reliable than the model's estimate.
    """
    is_unfamiliar = False
    if case.procedure.strip() and planner:
        booking = CaseRecord(
            case_id="add-on",
            documented_at=to_utc_datetime(problem.timestamp),
            site=problem.site_name,
            procedure=case.procedure,
            service=case.service or None,
            surgeon=case.surgeon or None,
            scheduled_minutes=case.minutes,
            urgency="urgent" if case.urgent else None,
        )
        is_unfamiliar = planner.is_out_of_distribution(booking)
        if not is_unfamiliar or case.minutes is None:
            return tuple(planner.predict_duration_quantiles(booking)), is_unfamiliar
    if case.minutes is None:
        alternative = "or its procedure" if planner else "since this board has no model"
        raise OrcastError(f"give the case's minutes, {alternative}")
    return estimate_quantiles_from_booking(case.minutes), is_unfamiliar


def require_planner(board: Board) -> Planner:
    if board.planner is None:
        raise HTTPException(409, "this board has no model, so it can plan only today; ask whoever runs it to add one")
    return board.planner


async def run_in_thread(function: Callable[[], ResultT]) -> ResultT:
    try:
        return await run_in_threadpool(function)
    except OrcastError as error:
        raise HTTPException(422, str(error)) from None


@contextmanager
def limit_concurrent_plans() -> Iterator[None]:
    if not _plan_semaphore.acquire(blocking=False):
        raise HTTPException(429, f"{MAX_CONCURRENT_PLANS} plans are being made; try again in a few seconds")
    try:
        yield
    finally:
        _plan_semaphore.release()
