"""Ranking of rooms for an add-on case."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.engine.rooms.case_status import CaseStatus
from orcast.models.rooms.sampling import compute_median
from orcast.optimization.equipment import find_equipment_room_violation, find_exceeded_equipment, list_release_times
from orcast.optimization.problem import SiteSchedule
from orcast.optimization.room_queue import QueuedCase, RoomQueue
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import MEDIAN_INDEX, P90_INDEX, QUANTILE_LEVELS, CaseUpdate, Message

# The cost of one minute of patient waiting, relative to one minute of overtime.
_WAITING_WEIGHT = 0.5
_URGENT_WAITING_WEIGHT = 10.0
# The standard deviation of log(actual minutes / booked minutes).
_BOOKING_LOG_ERROR_SD = 0.3
_MIN_DELAY_MINUTES = 5
# The assumed time to call in a team, when ranking rooms for an urgent case.
_CALL_IN_MINUTES = 60
# No booking has an empty id.
_ADD_ON_ID = ""


class AddOn(Message):
    """A case that is not yet booked. `quantiles` describe its duration in minutes."""

    quantiles: tuple[float, ...]
    service: str = ""
    surgeon: str = ""
    urgent: bool = False
    equipment: tuple[str, ...] = ()


class Delay(Message):
    case_id: str
    minutes: float = Field(description="How much later it should start")


class Placement(Message):
    """An add-on's position in one room's queue. The times and the wait are medians, and the overtime is a mean."""

    room: str
    expected_start: Instant
    expected_end: Instant
    waiting_minutes: float
    added_overtime_minutes: float
    delays: list[Delay] = Field(description="The waiting cases that it would hold up, in any room")
    needs_team: bool = Field(description="The room is not in use, or its team has left, so a team must be found")
    overrun_probability: float = Field(description="That its booked cases then run past its shift end")


class Placements(Message):
    rooms: list[Placement] = Field(description="Best first")
    ruled_out: dict[str, str] = Field(description="Why each other room cannot take it")
    booked_minutes: float | None = Field(default=None, description="The minutes given, taken as the booked length")
    estimated_minutes: float | None = Field(default=None, description="The median length on which the ranking is based")
    unfamiliar: bool = Field(default=False, description="The model does not know the procedure")


def estimate_quantiles_from_booking(minutes: float) -> tuple[float, ...]:
    """Return log-normal duration quantiles with a median of `minutes`, for a case with only a booked duration."""
    return tuple((minutes * np.exp(_BOOKING_LOG_ERROR_SD * ndtri(QUANTILE_LEVELS))).tolist())


def rank_placements(case: AddOn, site_schedule: SiteSchedule, urgent_case_ids: Collection[str] = ()) -> Placements:
    """Rank the rooms that can accept `case`, by added overtime plus weighted patient waiting time.

    Args:
        case: The add-on. An urgent one takes a room's next free slot, and any other goes last.
        site_schedule: The current schedules.
        urgent_case_ids: Cases that stay ahead of an urgent add-on, unless it would end before they are due.

    Returns:
        The feasible placements, best first, and the reason for excluding each other room.
    """
    placements = []
    ruled_out = {}
    queued_case = _build_queued_case(case, site_schedule.timestamp)
    for name, room in site_schedule.rooms.items():
        result = _find_room_violation(site_schedule, room, queued_case.status) or _place_in_room(
            site_schedule, room, queued_case, _find_position(site_schedule, room, case, urgent_case_ids)
        )
        if isinstance(result, str):
            ruled_out[name] = result
        else:
            placements.append(result)

    def build_sort_key(candidate: Placement) -> tuple[bool, float, int]:
        if case.urgent:
            waiting_cost = _URGENT_WAITING_WEIGHT * (
                candidate.waiting_minutes + candidate.needs_team * _CALL_IN_MINUTES
            )
        else:
            waiting_cost = _WAITING_WEIGHT * candidate.waiting_minutes
        return (
            candidate.needs_team and not case.urgent,
            candidate.added_overtime_minutes + waiting_cost,
            len(candidate.delays),
        )

    return Placements(
        rooms=sorted(placements, key=build_sort_key),
        ruled_out=ruled_out,
        estimated_minutes=round(case.quantiles[MEDIAN_INDEX]),
    )


def _build_queued_case(case: AddOn, timestamp: float) -> QueuedCase:
    update = CaseUpdate(
        case_id=_ADD_ON_ID,
        site="",
        state="waiting",
        as_of=to_utc_datetime(timestamp),
        quantiles=list(case.quantiles),
        service=case.service,
        surgeon=case.surgeon,
    )
    status = replace(CaseStatus.from_update(update), equipment=case.equipment)
    # An urgent case also goes first in its surgeon's order.
    return QueuedCase(_ADD_ON_ID, case.quantiles, -math.inf if case.urgent else math.inf, timestamp, status, timestamp)


def _find_room_violation(site_schedule: SiteSchedule, room: RoomQueue, case: CaseStatus) -> str | None:
    if room.schedule.is_closed:
        return "closed"
    return site_schedule.service_rules.find_violation(
        room.name, case.service, is_service_unknown=not case.service
    ) or find_equipment_room_violation(site_schedule, case, room.name)


def _find_position(site_schedule: SiteSchedule, room: RoomQueue, case: AddOn, urgent_case_ids: Collection[str]) -> int:
    """Return the index in the queue of `room` at which `case` is inserted."""
    if not case.urgent:
        return len(room.queue)
    required_seconds = case.quantiles[P90_INDEX] * MINUTE + site_schedule.simulator.get_mean_turnover(room.name)
    earliest_start = site_schedule.timestamp + site_schedule.site.advice.notice_minutes * MINUTE
    for index, (other, simulated_case) in enumerate(
        zip(room.queue, site_schedule.simulate_room(room.name).cases, strict=True)
    ):
        free_time = max(compute_median(simulated_case.room_ready_times), earliest_start)
        fits_before = free_time + required_seconds <= compute_median(simulated_case.start_times)
        if fits_before or other.case_id not in urgent_case_ids:
            return index
    return len(room.queue)


def _place_in_room(site_schedule: SiteSchedule, room: RoomQueue, case: QueuedCase, index: int) -> Placement | str:
    """Insert `case` at `index`, at the first time when its equipment is free. Return a reason if that is infeasible."""
    # An urgent case does not wait for the room's scheduled start.
    session_start = room.staffed_hours.start if case.due_time < 0 else room.start_time
    turnover_seconds = site_schedule.simulator.get_mean_turnover(room.name)
    release_times = [time + turnover_seconds for time in list_release_times(site_schedule, case.status)]
    for earliest_start in (session_start, *release_times):
        queue = list(room.queue)
        queue.insert(index, replace(case, session_start=max(session_start, earliest_start)))
        after = site_schedule.replace_rooms(room.replace_queue(queue, index))
        equipment = find_exceeded_equipment(site_schedule, after, [_ADD_ON_ID])
        if equipment is None:
            placement = _evaluate_placement(site_schedule, after, room)
            start = placement.expected_start.timestamp()
            return placement if start < room.staffed_hours.end else f"not staffed at {site_schedule.format_time(start)}"
    return f"no {equipment} would be free"


def _needs_team(room: RoomQueue, start_time: float) -> bool:
    """Return whether `room`, as it is before the add-on, would have no team at `start_time`."""
    if room.staffed_hours.end < math.inf:
        return False
    if not room.is_in_use or room.has_team_left(start_time):
        return True
    usual_hours = room.usual_hours
    if usual_hours is None:
        return False
    if room.has_work:
        return not room.schedule.first_start and start_time < min(usual_hours.start, room.start_time) - HOUR
    return start_time > usual_hours.end


def _evaluate_placement(site_schedule: SiteSchedule, after: SiteSchedule, room: RoomQueue) -> Placement:
    affected_rooms = after.find_linked_rooms([room.name])
    simulated_case = after.simulate_case(_ADD_ON_ID)
    start = compute_median(simulated_case.start_times)
    last_end_times = after.simulate_room(room.name).cases[-1].end_times
    return Placement(
        room=room.name,
        expected_start=to_utc_datetime(round(start)),
        expected_end=to_utc_datetime(round(compute_median(simulated_case.end_times))),
        waiting_minutes=round((start - site_schedule.timestamp) / MINUTE, 1),
        added_overtime_minutes=round(
            max(after.compute_overtime(affected_rooms) - site_schedule.compute_overtime(affected_rooms), 0), 1
        ),
        delays=[delay for name in affected_rooms for delay in _find_delays(site_schedule, after, name)],
        needs_team=_needs_team(room, start),
        overrun_probability=float((last_end_times > room.overtime_start).mean()),
    )


def _find_delays(before: SiteSchedule, after: SiteSchedule, room: str) -> list[Delay]:
    delays = []
    for case, simulated_case in zip(after.rooms[room].queue, after.simulate_room(room).cases, strict=True):
        if case.case_id != _ADD_ON_ID:
            previous_start = compute_median(before.simulate_case(case.case_id).start_times)
            minutes = round((compute_median(simulated_case.start_times) - previous_start) / MINUTE)
            if minutes >= _MIN_DELAY_MINUTES:
                delays.append(Delay(case_id=case.case_id, minutes=minutes))
    return delays
