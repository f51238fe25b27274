"""Construction of `Room` messages from a schedule and its end-time forecast."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.engine.rooms.schedule import RoomSchedule, is_shift_end_relieved
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.rooms import Room, RoomCase, RoomOverrun, RoomState


def build_room_message(
    site_name: str,
    site: Site,
    schedule: RoomSchedule,
    end_forecast: RoomEndForecast | None,
    turnover_minutes: float,
    timestamp: float,
) -> Room:
    """Return the message for `schedule` at `timestamp`. `end_forecast` is None if the room has no work."""
    displaced_case_ids = [case.case_id for case in schedule.displaced_cases]
    if end_forecast is None:
        return Room(
            site=site_name,
            room=schedule.room,
            as_of=to_utc_datetime(timestamp),
            state="closed" if schedule.is_closed else "done",
            closed=schedule.is_closed,
            cases=[],
            remaining_quantiles=[],
            listed_quantiles=[],
            expected_end=None,
            overruns=[],
            turnover_minutes=round(turnover_minutes, 1),
            stranded=displaced_case_ids,
        )
    remaining_quantiles, booked_quantiles = end_forecast.get_remaining_quantiles()
    return Room(
        site=site_name,
        room=schedule.room,
        as_of=to_utc_datetime(timestamp),
        state=_get_active_state(schedule),
        closed=schedule.is_closed,
        cases=_build_room_cases(schedule, end_forecast, timestamp),
        remaining_quantiles=remaining_quantiles,
        listed_quantiles=booked_quantiles,
        expected_end=to_utc_datetime(round(end_forecast.median_end_time)),
        overruns=list(_build_overruns(site, schedule, end_forecast, timestamp)),
        turnover_minutes=round(turnover_minutes, 1),
        stranded=displaced_case_ids,
    )


def build_single_case_room(update: CaseUpdate, site: Site) -> Room:
    """Return a running case as a one-case room, so that a case with no room can be displayed beside the rooms."""
    case = CaseStatus.from_update(update)
    schedule = RoomSchedule(
        case.room or f"Case {case.case_id}", running=case, waiting=[], first_start=case.effective_start
    )
    return build_room_message(
        update.site,
        site,
        schedule,
        RoomEndForecast.from_quantiles(case.as_of, case.quantiles, case.quantiles),
        turnover_minutes=0.0,
        timestamp=case.as_of,
    )


def _get_active_state(schedule: RoomSchedule) -> RoomState:
    if schedule.running:
        return "running"
    return "turnover" if schedule.first_start else "waiting"


def _build_overruns(
    site: Site, schedule: RoomSchedule, end_forecast: RoomEndForecast, timestamp: float
) -> Iterator[RoomOverrun]:
    """Yield an overrun for the first unrelieved and the last past shift end, and for each in the next 24 hours."""
    start_time = schedule.start_time
    shift_ends = site.get_shift_ends_between(schedule.room, min(start_time, timestamp), timestamp + DAY)
    past_shift_ends = shift_ends[: bisect_right(shift_ends, timestamp)]
    unrelieved_shift_ends = [
        end for end in past_shift_ends[:-1] if not is_shift_end_relieved(end, schedule.relieved_shift_ends, timestamp)
    ]
    for shift_end in (*unrelieved_shift_ends[:1], *past_shift_ends[-1:], *shift_ends[len(past_shift_ends) :]):
        if shift_end <= start_time:
            # A room that starts after a shift end does not overrun it.
            probability = 0.0
        elif shift_end <= timestamp:
            probability = (
                end_forecast.compute_further_case_probability(timestamp)
                if _is_possibly_finished(site, schedule, shift_end, timestamp)
                else 1.0
            )
        else:
            probability = end_forecast.compute_overrun_probability(shift_end)
        overtime_minutes = round(end_forecast.compute_expected_overtime(shift_end), 1) if probability else 0.0
        yield _build_overrun(shift_end, probability, overtime_minutes, shift_end in schedule.relieved_shift_ends)


# Many overruns are the same as at the tick before.
@lru_cache(maxsize=1024)
def _build_overrun(shift_end: float, probability: float, overtime_minutes: float, is_relieved: bool) -> RoomOverrun:
    return RoomOverrun(
        shift_end=to_utc_datetime(shift_end),
        probability=probability,
        flag=probability > 0.5,
        overtime_minutes=overtime_minutes,
        relieved=is_relieved,
    )


def _is_possibly_finished(site: Site, schedule: RoomSchedule, shift_end: float, timestamp: float) -> bool:
    """Return whether the room has been empty since before `shift_end`, with its next case absent or long overdue."""
    if schedule.running or schedule.free_since is None or schedule.free_since > shift_end:
        return False
    if not schedule.waiting:
        return True
    return timestamp - max(schedule.free_since, schedule.waiting[0].due_time) >= site.no_show_minutes * MINUTE


def _build_room_cases(schedule: RoomSchedule, end_forecast: RoomEndForecast, timestamp: float) -> list[RoomCase]:
    cases = []
    free_time = timestamp
    if running := schedule.running:
        cases.append(_build_room_case(running, "running", running.effective_start, running.median_end_time))
        free_time = max(running.median_end_time, timestamp)
    for case, (start, end) in zip(schedule.waiting, end_forecast.compute_case_times(free_time), strict=True):
        cases.append(_build_room_case(case, "waiting", start, end))
    return cases


def _build_room_case(case: CaseStatus, state: Literal["running", "waiting"], start: float, end: float) -> RoomCase:
    return RoomCase(
        case_id=case.case_id,
        state=state,
        scheduled_start=None if case.scheduled_start is None else to_utc_datetime(case.scheduled_start),
        expected_start=to_utc_datetime(round(start)),
        expected_end=to_utc_datetime(round(end)),
    )
