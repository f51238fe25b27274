"""The daily plan: schedules as booked, recommended moves, patient ready times, staffing levels and notes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Literal

from pydantic import Field

from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_PLANNED_CASES
from orcast.common.time import DAY, to_utc_datetime
from orcast.config.sites import AdviceSettings
from orcast.engine.rooms.case_status import CaseStatus
from orcast.models.preop.predictions import suggest_booking_minutes
from orcast.models.rooms.sampling import compute_median
from orcast.optimization.advice import Advice, RoomEnd, build_advice, build_room_end
from orcast.optimization.moves import MoveEvaluation
from orcast.optimization.placement import place_cases
from orcast.optimization.plan_notes import build_notes
from orcast.optimization.problem import SchedulingProblem, SiteSchedule
from orcast.optimization.search import find_best_moves
from orcast.optimization.staffing import Staffing, optimize_staffing
from orcast.presentation.text import build_natural_sort_key, format_count
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX, CaseUpdate, Message

# A booking is reported if its error reaches both this many minutes and this fraction of the recommended duration.
_MIN_BOOKING_ERROR_MINUTES = 20
_MIN_BOOKING_ERROR_FRACTION = 0.2

# `overdue`: treated as a no-show. `needs_room`: it has no room, or its room is closed.
PlannedState = Literal["waiting", "running", "finished", "overdue", "needs_room"]


class PlannedCase(Message):
    """One case of a plan. Times are medians. A started case has its documented times, and `ready_by` is its start."""

    case_id: str
    state: PlannedState
    procedure: str | None
    booked_room: str | None
    room: str | None = Field(description="Null if it needs a room")
    scheduled_start: Instant | None
    expected_start: Instant | None
    expected_end: Instant | None
    ready_by: Instant | None
    start_as_booked: Instant | None = Field(description="When it would start if no move were made")
    end_as_booked: Instant | None
    scheduled_minutes: float | None
    suggested_room: str | None = Field(description="Where the plan puts a case that needs a room, and counts it")
    pinned: bool
    unfamiliar: bool
    surgeon: str | None = None
    new_start: Instant | None = Field(default=None, description="The start to book it for, if the plan changes that")


class PlannedRoom(Message):
    room: str
    as_booked: RoomEnd
    planned: RoomEnd


class WrongBooking(Message):
    case_id: str
    scheduled_minutes: float
    suggested_minutes: int
    low_minutes: int = Field(description="The low end of its 80% range")
    high_minutes: int


class Plan(Message):
    """The content of plan.json. The field names are a stored format, and overtime is in expected minutes."""

    version: Literal[1] = 1
    site: str
    timezone: str
    date: date
    as_of: Instant | None = Field(description="Null for a day that has not begun")
    summary: str
    overtime_as_booked: float
    overtime_planned: float
    moves: list[Advice] = Field(description="In order: each one's saving counts on those before it")
    rooms: list[PlannedRoom]
    cases: list[PlannedCase]
    wrong_bookings: list[WrongBooking] = Field(description="The most wrong first")
    staffing: list[Staffing]
    notes: list[str]
    settings: AdviceSettings
    made_at: Instant | None = Field(default=None, description="On the board, the time of the bookings that it used")
    unplaced_minutes: float = Field(
        default=0.0, description="The length of the cases that no room can take. Both overtime figures include it"
    )


def build_plan(problem: SchedulingProblem, max_moves: int | None = None) -> Plan:
    """Build the plan for one working day.

    Args:
        problem: The site, the as-of time and the cases.
        max_moves: The limit on recommended moves. The default is the site's `advice.max_moves`.

    Raises:
        OrcastError: If the day has no booking with a room, or more than `MAX_PLANNED_CASES` cases.
    """
    site = problem.site
    day = site.get_working_day(problem.timestamp)
    settings = site.advice if max_moves is None else site.advice.model_copy(update={"max_moves": max_moves})
    booked_schedule = problem.build_site_schedule()
    updates = [update for update in problem.updates if _is_in_working_day(update, booked_schedule)]
    updates.sort(key=lambda update: update.case_id)
    _validate_case_count(updates, problem.site_name, day)

    unassigned_cases = [
        CaseStatus.from_update(update, site) for update in updates if update.state == "waiting" and not update.room
    ]
    states = {update.case_id: _get_planned_state(update, booked_schedule) for update in updates}
    booked_schedule = place_cases(booked_schedule, unassigned_cases)
    unplaced_minutes = sum(
        update.quantiles[MEDIAN_INDEX]
        for update in updates
        if states[update.case_id] == "needs_room" and update.case_id not in booked_schedule.case_positions
    )

    has_started = any(update.started_at for update in updates)
    min_saving_minutes = settings.least_saving_today_minutes if has_started else settings.least_saving_minutes
    evaluations = find_best_moves(booked_schedule, settings.max_moves, min_saving_minutes)
    planned_schedule = evaluations[-1].after if evaluations else booked_schedule

    rooms = sorted((name for name, room in booked_schedule.rooms.items() if room.is_in_use), key=build_natural_sort_key)
    overtime_as_booked = booked_schedule.compute_overtime(rooms) + unplaced_minutes
    new_starts = {
        case_id: start for name in rooms for case_id, start in planned_schedule.compute_new_starts(name).items()
    }
    cases = [
        _build_planned_case(update, states[update.case_id], booked_schedule, planned_schedule, new_starts)
        for update in updates
    ]
    return Plan(
        site=problem.site_name,
        timezone=site.timezone.key,
        date=day,
        as_of=to_utc_datetime(problem.timestamp)
        if problem.timestamp > site.to_timestamp(day, site.day_starts)
        else None,
        summary=_format_summary(evaluations, overtime_as_booked, settings.max_moves, min_saving_minutes),
        overtime_as_booked=round(overtime_as_booked, 1),
        overtime_planned=round(planned_schedule.compute_overtime(rooms) + unplaced_minutes, 1),
        moves=[build_advice(evaluation) for evaluation in evaluations],
        rooms=[
            PlannedRoom(
                room=name,
                as_booked=build_room_end(booked_schedule, name),
                planned=build_room_end(planned_schedule, name),
            )
            for name in rooms
        ],
        cases=sorted(cases, key=_build_case_sort_key),
        wrong_bookings=sorted(_find_booking_errors(updates), key=_build_error_sort_key),
        staffing=optimize_staffing(planned_schedule),
        notes=[*problem.notes, *build_notes(updates, booked_schedule, evaluations)],
        settings=settings,
        unplaced_minutes=round(unplaced_minutes, 1),
    )


def _is_in_working_day(update: CaseUpdate, site_schedule: SiteSchedule) -> bool:
    if update.case_id in site_schedule.case_positions or update.state == "running":
        return True
    if update.state not in ("waiting", "finished"):
        return False
    reference_time = update.started_at or update.scheduled_start or update.booked_at or update.as_of
    if update.state == "waiting" and update.scheduled_start is None:
        return reference_time.timestamp() > site_schedule.timestamp - DAY
    site = site_schedule.site
    return site.get_working_day(reference_time.timestamp()) == site.get_working_day(site_schedule.timestamp)


def _validate_case_count(updates: Sequence[CaseUpdate], site_name: str, day: date) -> None:
    if not updates:
        raise OrcastError(f"site {site_name} has no bookings for {day}")
    if not any(update.room for update in updates):
        raise OrcastError(f"none of the bookings for {day} has a room, so there are no lists to plan")
    if len(updates) > MAX_PLANNED_CASES:
        raise OrcastError(f"{day} has {len(updates):,} cases, and a plan takes at most {MAX_PLANNED_CASES:,}")


def _format_summary(
    evaluations: Sequence[MoveEvaluation], overtime_minutes: float, max_moves: int, min_saving_minutes: float
) -> str:
    overtime_text = f"{overtime_minutes:,.0f} min of overtime"
    if evaluations:
        saving_minutes = sum(evaluation.saving_minutes for evaluation in evaluations)
        changes_text = format_count(len(evaluations), "change")
        return f"{changes_text} should save {saving_minutes:,.0f} of the expected {overtime_text}."
    if not max_moves:
        return f"No moves were asked for. Expect {overtime_text}."
    return f"Nothing to change: no allowed move saves {min_saving_minutes:g} min or more. Expect {overtime_text}."


def _build_planned_case(
    update: CaseUpdate,
    state: PlannedState,
    booked_schedule: SiteSchedule,
    planned_schedule: SiteSchedule,
    new_starts: Mapping[str, float],
) -> PlannedCase:
    room = None if state == "needs_room" else update.room
    ready_time = update.started_at
    if update.case_id in planned_schedule.case_positions:
        room = planned_schedule.get_case_room(update.case_id).name
        ready_time = to_utc_datetime(planned_schedule.compute_ready_time(update.case_id))
    new_start = to_utc_datetime(new_starts[update.case_id]) if update.case_id in new_starts else None
    start, end = _get_case_times(update, planned_schedule)
    start_as_booked, end_as_booked = _get_case_times(update, booked_schedule)
    return PlannedCase(
        case_id=update.case_id,
        state=state,
        procedure=update.procedure,
        booked_room=update.room,
        room=None if state == "needs_room" else room,
        scheduled_start=update.scheduled_start,
        expected_start=start,
        expected_end=end,
        ready_by=ready_time,
        start_as_booked=start_as_booked,
        end_as_booked=end_as_booked,
        scheduled_minutes=update.scheduled_minutes,
        suggested_room=room if state == "needs_room" else None,
        pinned=update.pinned,
        unfamiliar=update.unfamiliar,
        surgeon=update.surgeon,
        new_start=None if new_start == update.scheduled_start else new_start,
    )


def _get_planned_state(update: CaseUpdate, site_schedule: SiteSchedule) -> PlannedState:
    if update.state != "waiting":
        return "running" if update.state == "running" else "finished"
    if update.case_id in site_schedule.case_positions:
        return "waiting"
    return "overdue" if update.room and not site_schedule.rooms[update.room].schedule.is_closed else "needs_room"


def _get_case_times(update: CaseUpdate, site_schedule: SiteSchedule) -> tuple[Instant | None, Instant | None]:
    """Return the case's start and end: documented if known, and otherwise the median forecast."""
    if update.case_id in site_schedule.case_positions:
        simulated_case = site_schedule.simulate_case(update.case_id)
        start, end = compute_median(simulated_case.start_times), compute_median(simulated_case.end_times)
        return to_utc_datetime(round(start)), to_utc_datetime(round(end))
    if update.state == "running" and update.quantiles:
        return update.started_at, to_utc_datetime(round(CaseStatus.from_update(update).median_end_time))
    return update.started_at, update.ended_at


def _build_case_sort_key(case: PlannedCase) -> tuple[object, ...]:
    start = case.expected_start.timestamp() if case.expected_start else math.inf
    return case.room is None, build_natural_sort_key(case.room or ""), start, case.case_id


def _find_booking_errors(updates: Sequence[CaseUpdate]) -> Iterator[WrongBooking]:
    """Yield the bookings whose duration is far from the estimate. Out-of-distribution cases are skipped.

    For those, the booked duration is more reliable than the model's estimate.
    """
    for update in updates:
        if update.state != "waiting" or not update.scheduled_minutes or update.unfamiliar:
            continue
        recommended_minutes = suggest_booking_minutes(update.quantiles)
        if abs(recommended_minutes - update.scheduled_minutes) >= max(
            _MIN_BOOKING_ERROR_MINUTES, _MIN_BOOKING_ERROR_FRACTION * recommended_minutes
        ):
            yield WrongBooking(
                case_id=update.case_id,
                scheduled_minutes=update.scheduled_minutes,
                suggested_minutes=recommended_minutes,
                low_minutes=round(update.quantiles[P10_INDEX]),
                high_minutes=round(update.quantiles[P90_INDEX]),
            )


def _build_error_sort_key(booking: WrongBooking) -> tuple[float, str]:
    return -abs(booking.suggested_minutes - booking.scheduled_minutes), booking.case_id
