"""Routes that query the rooms' forecasts: an overrun at any time, waiting cases' ranges, and a day's assignments."""

from datetime import date
from typing import Annotated

import numpy as np
from fastapi import APIRouter, HTTPException, Query
from pydantic import Field

from orcast.board.routes.advice import (
    apply_site_parameters,
    build_today_problem,
    limit_concurrent_plans,
    require_planner,
    run_in_thread,
)
from orcast.board.routes.dependencies import BoardDependency, PrincipalDependency, SiteDependency
from orcast.board.routes.staff import can_see_names
from orcast.common.arrays import FloatArray
from orcast.common.time import to_utc_datetime
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.optimization.staff.day_plan import PlannedAssignment, RoomDay, plan_assignments
from orcast.presentation.text import build_natural_sort_key
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message
from orcast.schemas.rooms import Room

router = APIRouter(prefix="/api", tags=["staff"])


class RoomOverrunAt(Message):
    """A room's chance of running past one time."""

    room: str = Field(description="The room's name")
    at: Instant = Field(description="The time that was asked about")
    probability: float = Field(description="The probability that the room's day ends after `at`")
    overtime_minutes: float = Field(description="The mean of the minutes past `at`, counting none as zero")


class TimeRange(Message):
    """A median time and its 80% interval."""

    low: Instant = Field(description="The 10th percentile")
    expected: Instant = Field(description="The median")
    high: Instant = Field(description="The 90th percentile")


class WaitingCaseRange(Message):
    """When a waiting case will start and end, given that it goes ahead in its room."""

    case_id: str = Field(description="The case's id")
    room: str = Field(description="Its room")
    start: TimeRange = Field(description="Its start")
    end: TimeRange = Field(description="Its end")


@router.get("/overruns", operation_id="list_overruns", summary="Overruns")
async def list_overruns(
    site: SiteDependency,
    at: Annotated[Instant, Query(description="Any time, with its UTC offset")],
    room: Annotated[str | None, Query(description="By default, every room")] = None,
) -> list[RoomOverrunAt]:
    """The probability that each room that has work runs past a given time."""
    rooms = [message for message in site.state.list_rooms() if room in (None, message.room)]
    if room is not None and not rooms:
        raise HTTPException(404, "no such room today")
    return [_compute_overrun(message, at) for message in rooms if message.remaining_quantiles]


def _compute_overrun(room: Room, at: Instant) -> RoomOverrunAt:
    forecast = RoomEndForecast.from_room_message(room)
    return RoomOverrunAt(
        room=room.room,
        at=at,
        probability=forecast.compute_overrun_probability(at.timestamp()),
        overtime_minutes=round(forecast.compute_expected_overtime(at.timestamp()), 1),
    )


@router.get("/waiting-cases", operation_id="list_waiting_case_ranges", summary="Waiting Cases")
async def list_waiting_case_ranges(board: BoardDependency, site: SiteDependency) -> list[WaitingCaseRange]:
    """The 80% intervals of each waiting case's start and end, around the medians that `/api/rooms` gives."""
    problem = build_today_problem(site.state)
    cases = [(room.room, case) for room in site.state.list_rooms() for case in room.cases if case.state == "waiting"]

    def compute_ranges() -> list[WaitingCaseRange]:
        schedule = apply_site_parameters(problem, board).build_site_schedule()
        return [
            WaitingCaseRange(
                case_id=case.case_id,
                room=room,
                start=_build_range(simulated.start_times, case.expected_start, problem.timestamp),
                end=_build_range(simulated.end_times, case.expected_end, problem.timestamp),
            )
            for room, case in cases
            if case.case_id in schedule.case_positions
            for simulated in [schedule.simulate_case(case.case_id)]
        ]

    return await run_in_thread(compute_ranges)


def _build_range(samples: FloatArray, expected: Instant, now: float) -> TimeRange:
    low, median, high = np.quantile(samples, (0.1, 0.5, 0.9)).tolist()
    center = expected.timestamp()
    return TimeRange(
        low=to_utc_datetime(round(max(center + low - median, min(now, center)))),
        expected=expected,
        high=to_utc_datetime(round(center + high - median)),
    )


@router.get("/staff/plan", operation_id="plan_staff", summary="Staff Plan")
async def plan_staff(
    board: BoardDependency,
    site: SiteDependency,
    principal: PrincipalDependency,
    day: Annotated[date | None, Query(description="A day to come; by default tomorrow")] = None,
) -> list[PlannedAssignment]:
    """Who should start in each room, with the lists as booked. It is empty if that day has no roster."""
    today = build_today_problem(site.state)
    current_day = today.site.get_working_day(today.timestamp)
    planned_day = day or today.site.get_working_day(today.site.get_day_end(today.timestamp))
    roster = site.staff.find_roster(planned_day)
    if roster is None or planned_day <= current_day:
        return []

    def compute_plan() -> list[PlannedAssignment]:
        schedule = (
            require_planner(board).build_problem_from_bookings(today.site_name, planned_day).build_site_schedule()
        )
        rooms = [
            RoomDay(
                name,
                min(case.status.scheduled_start or case.session_start for case in room.queue),
                forecast.end_time_samples,
                [case.service for case in room.queue],
            )
            for name in sorted(schedule.rooms, key=build_natural_sort_key)
            if (room := schedule.rooms[name]).queue and (forecast := schedule.forecast_room(name).end)
        ]
        return plan_assignments(rooms, roster, today.site.staffing)

    with limit_concurrent_plans():
        assignments = await run_in_thread(compute_plan)
    if can_see_names(principal, site):
        return assignments
    return [
        row.model_copy(update={"name": row.name and "Staff", "supervisor_name": row.supervisor_name and "Staff"})
        for row in assignments
    ]
