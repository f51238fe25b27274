"""Builds the `StaffAdvice` message from the advisor's state. It changes no state, so replay can skip it."""

from collections.abc import Callable, Iterator

from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.engine.rooms.schedule import RoomSchedule
from orcast.optimization.staff.coverage import StaffingProblem
from orcast.optimization.staff.demand import forecast_risks, plan_departures
from orcast.optimization.staff.providers import Provider
from orcast.optimization.staff.state import AdvisorState, PlannedRelief, Position
from orcast.presentation.text import TextFormatter
from orcast.schemas.forecasts import P10_INDEX
from orcast.schemas.staff import (
    Assignment,
    BreakWindow,
    ReliefAdvice,
    Roster,
    StaffAdvice,
    StaffState,
    StaffStatus,
    UncoveredRoom,
)

_RISK_HOUR_COUNT = 12
# With no `procedure_start`, surgery is assumed to be steady from this long after the start of a case.
_INDUCTION_SECONDS = 45 * MINUTE
_EMERGENCE_SECONDS = 20 * MINUTE
_MIN_WORK_BEFORE_BREAK_SECONDS = 2 * HOUR


def build_assignment(site_name: str, room: str, position: Position, end: float | None) -> Assignment:
    return Assignment(
        site=site_name,
        staff_id=position.staff_id,
        room=room,
        start=to_utc_datetime(position.since),
        end=None if end is None else to_utc_datetime(end),
        supervisor_id=position.supervisor_id,
    )


def build_staff_advice(
    site_name: str,
    site: Site,
    problem: StaffingProblem,
    state: AdvisorState,
    predict_end_time: Callable[[RoomSchedule, float], RoomEndForecast],
) -> StaffAdvice:
    """Return the message for the time of `problem`. `predict_end_time` gives the forecast of a room's schedule."""
    now = problem.timestamp
    local_time = site.to_local_datetime(now)
    next_hour = now - local_time.minute * MINUTE - now % MINUTE + HOUR
    work_end = now + float(problem.days.ends.max(initial=0.0)) * MINUTE
    hours = [at for index in range(_RISK_HOUR_COUNT) if (at := next_hour + index * HOUR) < work_end]
    reliefs = _build_reliefs(site, problem, state, predict_end_time)
    next_day = min((day for day in state.rosters if day > site.get_working_day(now).isoformat()), default=None)
    return StaffAdvice(
        site=site_name,
        as_of=to_utc_datetime(now),
        staff=[_build_status(provider, state, now) for provider in problem.providers.values()],
        assignments=[
            build_assignment(site_name, room, position, None) for room, position in sorted(state.positions.items())
        ],
        reliefs=sorted(reliefs, key=lambda relief: (relief.at, relief.room)),
        departures=plan_departures(problem, state),
        breaks=sorted(_find_break_windows(site, problem, state), key=lambda window: (window.start, window.end)),
        uncovered=[
            UncoveredRoom(room=room, since=to_utc_datetime(since))
            for room, since in sorted(state.uncovered_since.items())
        ],
        risks=forecast_risks(problem, hours),
        entries=[entry.action for entry in state.entries],
        next_roster=Roster.model_validate_json(state.rosters[next_day]) if next_day else None,
    )


def _build_status(provider: Provider, state: AdvisorState, now: float) -> StaffStatus:
    positions = sorted(state.positions.items())
    covered = [(room, position) for room, position in positions if position.staff_id == provider.staff_id]
    supervised_rooms = [room for room, position in positions if position.supervisor_id == provider.staff_id]
    staff_state: StaffState
    if covered or supervised_rooms:
        staff_state = "in_room" if covered else "supervising"
    elif provider.absence == "sick":
        staff_state = "sick"
    elif provider.absence == "left" or now >= provider.end:
        staff_state = "off_duty"
    elif provider.absence == "on_call":
        staff_state = "on_call"
    else:
        staff_state = "expected" if now < provider.start else "free"
    return StaffStatus(
        staff_id=provider.staff_id,
        name=provider.name,
        services=provider.shift.services,
        role=provider.shift.role,
        state=staff_state,
        start=to_utc_datetime(provider.start),
        end=to_utc_datetime(provider.end),
        call_order=provider.shift.call_order,
        rooms=[room for room, _ in covered] or supervised_rooms,
        source=covered[0][1].source if covered else None,
        has_had_break=provider.has_had_break,
    )


def _build_reliefs(
    site: Site,
    problem: StaffingProblem,
    state: AdvisorState,
    predict_end_time: Callable[[RoomSchedule, float], RoomEndForecast],
) -> Iterator[ReliefAdvice]:
    now = problem.timestamp
    for schedule in problem.schedules:
        relief = state.reliefs.get(schedule.room)
        if relief is None:
            continue
        forecast = predict_end_time(schedule, now)
        probability = forecast.compute_overrun_probability(relief.shift_end)
        overtime_minutes = forecast.compute_expected_overtime(relief.shift_end)
        incoming = problem.providers.get(relief.incoming_id or "")
        reason = _format_reason(TextFormatter(site, now), relief, probability, overtime_minutes)
        if incoming and incoming.end < relief.shift_end:
            probability_text = _format_probability(forecast.compute_overrun_probability(incoming.end))
            end_text = TextFormatter(site, now).format_time(incoming.end)
            reason = (
                f"This frees a later shift for other rooms. The chance that this room runs past {end_text} is "
                f"{probability_text}, with {forecast.compute_expected_overtime(incoming.end):.0f} min of overtime."
            )
        acceptances = (entry.action.as_of for entry in state.entries if entry.relief == relief)
        yield ReliefAdvice(
            room=schedule.room,
            kind=relief.kind,
            outgoing_id=relief.outgoing_id,
            incoming_id=relief.incoming_id,
            at=to_utc_datetime(relief.at),
            shift_end=to_utc_datetime(relief.shift_end),
            probability=round(probability, 2),
            overtime_minutes=round(overtime_minutes, 1),
            reason=reason,
            accepted_at=next(acceptances, None),
        )


def _format_probability(probability: float) -> str:
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def _format_reason(formatter: TextFormatter, relief: PlannedRelief, probability: float, overtime_minutes: float) -> str:
    shift_end = formatter.format_time(relief.shift_end)
    if relief.shift_end <= formatter.now:
        risk = f"The shift ended at {shift_end}"
    else:
        risk = f"The chance that the room runs past {shift_end} is {_format_probability(probability)}"
    consequence = {
        "between_cases": "A change between cases avoids a handoff",
        "during_case": "The case should run too long to wait for its end",
        "finish_case": "Finishing the case should cost less than a handoff",
        "no_relief": "Nobody who can cover it should be free in time",
    }[relief.kind]
    return f"{risk}. With no relief, expect {overtime_minutes:.0f} min of overtime. {consequence}."


def _find_break_windows(site: Site, problem: StaffingProblem, state: AdvisorState) -> Iterator[BreakWindow]:
    """Yield a window for each running case that is 90% likely to be in steady surgery for a whole break."""
    now = problem.timestamp
    engaged_ids = state.get_engaged_ids()
    free_providers = [
        provider
        for provider in problem.providers.values()
        if provider.staff_id not in engaged_ids and not provider.absence
    ]
    break_seconds = site.staffing.break_minutes * MINUTE
    for schedule in problem.schedules:
        case, position = schedule.running, state.positions.get(schedule.room)
        if case is None or position is None or case.closing_milestone_at:
            continue
        provider = problem.providers[position.staff_id]
        steady_from = now if case.has_procedure_start else case.effective_start + _INDUCTION_SECONDS
        start = max(now, steady_from, provider.start + _MIN_WORK_BEFORE_BREAK_SECONDS) // MINUTE * MINUTE
        end = min(case.as_of + case.quantiles[P10_INDEX] * MINUTE - _EMERGENCE_SECONDS, provider.end) // MINUTE * MINUTE
        if provider.has_had_break or end - start < break_seconds:
            continue
        cover_ids = [
            cover.staff_id
            for cover in free_providers
            if cover.start <= start
            and start + break_seconds <= cover.end
            and cover.can_cover(case.service)
            and (not cover.supervision_ratio or 0 < provider.supervision_ratio <= cover.supervision_ratio)
        ]
        yield BreakWindow(
            room=schedule.room,
            staff_id=provider.staff_id,
            start=to_utc_datetime(start),
            end=to_utc_datetime(end),
            cover_ids=cover_ids,
        )
