"""The optimizer's view of a room: its queue of waiting cases, and the constraints on what it can accept."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

from orcast.common.time import MINUTE
from orcast.config.sites import RoomSettings, Site
from orcast.engine.rooms.case_status import CaseStatus, normalize_surgeon
from orcast.engine.rooms.end_forecast import RoomEndForecaster
from orcast.engine.rooms.schedule import RoomOverrides, RoomSchedule, build_room_schedule, is_shift_end_relieved
from orcast.schemas.forecasts import MEDIAN_INDEX

# A longer gap between bookings is deliberate, as before an afternoon session.
_MAX_TURNOVER_SECONDS = 90 * MINUTE
_DEFAULT_ROOM_SETTINGS = RoomSettings()


@dataclass(frozen=True, slots=True)
class QueuedCase:
    """A case that has not started. Times are seconds since the epoch.

    Attributes:
        case_id: The case.
        quantiles: Its duration, in minutes.
        due_time: Its scheduled start, or infinity. A surgeon's cases run in this order.
        session_start: The start of its run of consecutive bookings, and so its earliest start.
        status: Its booking, from which the room's forecast is built.
        moved_at: When it was assigned to this room, if its patient is called from then.
    """

    case_id: str
    quantiles: tuple[float, ...]
    due_time: float
    session_start: float
    status: CaseStatus
    moved_at: float | None = None

    @classmethod
    def from_status(cls, case: CaseStatus, session_start: float, moved_at: float | None = None) -> "QueuedCase":
        due_time = math.inf if case.scheduled_start is None else case.scheduled_start
        return cls(case.case_id, case.quantiles, due_time, session_start, case, moved_at)

    @property
    def surgeon(self) -> str | None:
        return normalize_surgeon(self.status.surgeon)

    @property
    def service(self) -> str | None:
        return self.status.service

    @property
    def pinned(self) -> bool:
        return self.status.pinned


class StaffedHours(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class RoomQueue:
    """A room's state and constraints. Times are seconds since the epoch.

    Attributes:
        schedule: The room's schedule as booked.
        queue: The waiting cases, after any moves.
        displaced: The waiting cases of a closed room.
        other_cases: The room's cases that were not in `queue` as booked, in any state.
        overrides: Coordinators' overrides.
        staffed_hours: When it is staffed, according to the settings.
        usual_hours: Its learned hours, if they apply.
        start_time: When its first session starts.
        overtime_start: Work after this time is overtime.
        is_in_use: Whether any case has started or is booked in it today.
        surgeon_stop_times: When each surgeon last finished a case in it.
        rebooked_from: The index in `queue` from which cases get new scheduled starts, if any do.
    """

    schedule: RoomSchedule
    queue: tuple[QueuedCase, ...]
    displaced: tuple[QueuedCase, ...]
    other_cases: tuple[CaseStatus, ...]
    overrides: RoomOverrides
    staffed_hours: StaffedHours
    usual_hours: StaffedHours | None
    start_time: float
    overtime_start: float
    is_in_use: bool
    surgeon_stop_times: dict[str, float]
    rebooked_from: int | None = None

    @classmethod
    def from_cases(
        cls,
        room: str,
        cases: Collection[CaseStatus],
        overrides: RoomOverrides,
        site: Site,
        forecaster: RoomEndForecaster,
        timestamp: float,
    ) -> "RoomQueue":
        """Build the queue of `room` at `timestamp`. `cases` are all its known cases, in any state."""
        schedule = build_room_schedule(room, cases, overrides, timestamp, site)
        day = site.get_working_day(timestamp)
        day_start = site.to_timestamp(day, site.day_starts)
        started_cases = [case for case in cases if case.has_started and case.effective_start >= day_start]
        scheduled_cases = [
            case
            for case in (*started_cases, *schedule.waiting, *schedule.displaced_cases)
            if case.scheduled_start is not None and case.due_time >= day_start
        ]
        session_starts = dict(_iter_session_starts(scheduled_cases))

        has_staffed_hours = site.rooms.get(room, _DEFAULT_ROOM_SETTINGS).staffed_hours is not None
        staffed_hours = _get_staffed_hours(site, room, timestamp)
        usual_hours = forecaster.get_usual_hours(room, timestamp) if site.advice.match_services else None
        default_start = staffed_hours.start if has_staffed_hours else site.to_timestamp(day, site.advice.first_start)
        start_time = min(session_starts.values(), default=schedule.first_start or default_start)
        queue = [
            QueuedCase.from_status(case, start_time, case.moved_at)
            if forecaster.simulator.find_call_time(schedule, index, timestamp)
            else QueuedCase.from_status(case, session_starts.get(case.case_id, start_time))
            for index, case in enumerate(schedule.waiting)
        ]
        queued_ids = {case.case_id for case in queue}
        is_future_list_without_times = not (scheduled_cases or schedule.first_start) and start_time > timestamp
        return cls(
            schedule=schedule,
            queue=tuple(queue),
            displaced=tuple(
                QueuedCase.from_status(case, session_starts.get(case.case_id, start_time))
                for case in schedule.displaced_cases
            ),
            other_cases=tuple(case for case in cases if case.case_id not in queued_ids),
            overrides=overrides,
            staffed_hours=staffed_hours,
            usual_hours=StaffedHours(*usual_hours) if usual_hours and not has_staffed_hours else None,
            start_time=start_time,
            overtime_start=compute_overtime_start(site, room, start_time, schedule.relieved_shift_ends, timestamp),
            is_in_use=bool(schedule.running or schedule.waiting or started_cases),
            surgeon_stop_times=_get_surgeon_stop_times(started_cases),
            rebooked_from=0 if is_future_list_without_times else None,
        )

    def replace_queue(self, queue: Sequence[QueuedCase], rebooked_from: int | None) -> "RoomQueue":
        """Return a copy with `queue`, whose cases get new scheduled starts from the index `rebooked_from`, if given."""
        indices = [index for index in (self.rebooked_from, rebooked_from) if index is not None]
        if indices:
            # A scheduled case sorts before an unscheduled one, so the order holds only if both have a start.
            indices += [index for index, case in enumerate(queue) if case.status.scheduled_start is None]
        return replace(self, queue=tuple(queue), rebooked_from=min(indices, default=None))

    @property
    def name(self) -> str:
        return self.schedule.room

    @property
    def has_work(self) -> bool:
        return bool(self.schedule.running or self.queue)

    @property
    def running_surgeon(self) -> str | None:
        running = self.schedule.running
        return normalize_surgeon(running.surgeon) if running else None

    @property
    def surgeons(self) -> set[str]:
        """The surgeons of the running and waiting cases."""
        names = {self.running_surgeon, *(case.surgeon for case in self.queue)}
        return {name for name in names if name}

    @property
    def moved_surgeons(self) -> set[str]:
        """The surgeons of the cases that were moved to this room."""
        cases = (*self.other_cases, *(case.status for case in self.queue))
        return {name for case in cases if case.moved_at and (name := normalize_surgeon(case.surgeon))}

    def has_team_left(self, timestamp: float) -> bool:
        """Return whether the room has finished its work and its shift is over at `timestamp`."""
        return not self.has_work and timestamp >= self.overtime_start


def _iter_session_starts(scheduled_cases: Collection[CaseStatus]) -> Iterator[tuple[str, float]]:
    """Yield each case's id with the start of its run of consecutive bookings."""
    session_start = -math.inf
    booked_until = -math.inf
    for case in sorted(scheduled_cases, key=lambda case: case.due_time):
        if case.due_time > booked_until + _MAX_TURNOVER_SECONDS:
            session_start = case.due_time
        yield case.case_id, session_start
        booked_until = max(booked_until, case.due_time + case.booked_minutes * MINUTE, _estimate_end_time(case))


def _estimate_end_time(case: CaseStatus) -> float:
    if not case.quantiles:
        return case.stop_time or case.due_time
    if case.state == "waiting":
        return case.due_time + case.quantiles[MEDIAN_INDEX] * MINUTE
    return case.median_end_time


def _get_surgeon_stop_times(started_cases: Collection[CaseStatus]) -> dict[str, float]:
    stop_times: dict[str, float] = {}
    for case in started_cases:
        if case.stop_time is not None and (surgeon := normalize_surgeon(case.surgeon)):
            stop_times[surgeon] = max(case.stop_time, stop_times.get(surgeon, case.stop_time))
    return stop_times


def _get_staffed_hours(site: Site, room: str, timestamp: float) -> StaffedHours:
    """Return the staffed hours that contain `timestamp`, or else those of its working day. They may cross midnight."""
    settings = site.rooms.get(room, _DEFAULT_ROOM_SETTINGS)
    if settings.staffed_hours is None or len(set(settings.staffed_hours)) == 1:
        return StaffedHours(site.to_timestamp(site.get_working_day(timestamp), site.day_starts), math.inf)
    start_time, end_time = settings.staffed_hours

    def get_hours_at_offset(day_offset: int) -> StaffedHours:
        day = site.get_working_day(timestamp) + timedelta(days=day_offset)
        closing_day = day + timedelta(days=1) if end_time < start_time else day
        return StaffedHours(site.to_timestamp(day, start_time), site.to_timestamp(closing_day, end_time))

    if site.to_local_datetime(timestamp).time() != site.day_starts:
        # A future day is planned as of `day_starts`, when the previous night's hours may still apply; those are
        # excluded.
        for hours in (get_hours_at_offset(-1), get_hours_at_offset(1)):
            if hours.start <= timestamp < hours.end:
                return hours
    return get_hours_at_offset(0)


def compute_overtime_start(
    site: Site, room: str, start_time: float, relieved_shift_ends: Collection[float], timestamp: float
) -> float:
    """Return the first unrelieved shift end after `start_time`, or the end of the staffed hours if that is earlier.

    The result is constant through the day, so the cost of a case is continuous across a shift end.
    """
    end_time = _get_staffed_hours(site, room, timestamp).end
    shift_ends = site.get_shift_ends_between(room, start_time, site.get_day_end(max(start_time, timestamp)))
    if not shift_ends and end_time == math.inf and site.get_shift_ends_on(room, site.get_working_day(timestamp)):
        # The schedule starts after the day's last shift end.
        return start_time
    unrelieved_shift_ends = [
        end for end in shift_ends if not is_shift_end_relieved(end, relieved_shift_ends, timestamp)
    ]
    return min([*unrelieved_shift_ends, end_time])
