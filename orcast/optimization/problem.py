"""The optimizer's input, and the site-wide schedule that moves are evaluated on."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from orcast.common.errors import OrcastError
from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.engine.rooms.end_forecast import RoomEndForecaster
from orcast.engine.rooms.schedule import OverrideFlag, RoomOverrides, RoomSchedule, build_room_schedule
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.sampling import SAMPLE_COUNT, compute_quantile
from orcast.optimization.room_queue import QueuedCase, RoomQueue
from orcast.optimization.services import ServiceRules
from orcast.optimization.simulation import ScheduleSimulator, SimulatedCase, SimulatedRoom
from orcast.presentation.text import TextFormatter
from orcast.schemas.forecasts import CaseUpdate


class RoomForecast(NamedTuple):
    """A room's schedule and forecast, as the site engine computes them. `end` is None if it has no work."""

    schedule: RoomSchedule
    end: RoomEndForecast | None


class SiteSchedule:
    """The queues of a site's rooms at one time. It is immutable, and each room is simulated on first use.

    Args:
        site: The site's settings.
        simulator: Simulates the queues.
        timestamp: The current time, in seconds since the epoch.
        rooms: The queues.
        service_rules: The services that each room accepts.
    """

    def __init__(
        self,
        site: Site,
        simulator: ScheduleSimulator,
        timestamp: float,
        rooms: Iterable[RoomQueue],
        service_rules: ServiceRules,
    ) -> None:
        self.site = site
        self.simulator = simulator
        self.timestamp = timestamp
        self.rooms = {room.name: room for room in rooms}
        self._simulated_rooms: dict[str, SimulatedRoom] = {}
        self._parent_simulated_rooms: dict[str, SimulatedRoom] = {}  # of the schedule that `replace_rooms` copied
        self._forecasts: dict[str, RoomForecast] = {}
        self.service_rules = service_rules

    @classmethod
    def from_cases(
        cls,
        site: Site,
        simulator: ScheduleSimulator,
        timestamp: float,
        cases: Mapping[str, Collection[CaseStatus]],
        overrides: Mapping[str, RoomOverrides],
    ) -> "SiteSchedule":
        """Build the schedule from `cases` and `overrides`, both keyed by room name."""
        forecaster = simulator.forecaster
        rooms = [
            RoomQueue.from_cases(
                name, cases[name], _get_room_overrides(name, overrides, site, timestamp), site, forecaster, timestamp
            )
            for name in sorted(cases)
        ]
        service_rules = ServiceRules(site, forecaster.site_parameters.room_profiles, rooms, timestamp)
        return cls(site, simulator, timestamp, rooms, service_rules)

    @cached_property
    def displaced_cases(self) -> dict[str, tuple[RoomQueue, QueuedCase]]:
        """By case id, each waiting case of a closed room, with that room."""
        return {case.case_id: (room, case) for room in self.rooms.values() for case in room.displaced}

    @cached_property
    def case_positions(self) -> dict[str, tuple[RoomQueue, int]]:
        """By case id, each waiting case's room and its index in that room's queue."""
        return {case.case_id: (room, index) for room in self.rooms.values() for index, case in enumerate(room.queue)}

    def get_case_room(self, case_id: str) -> RoomQueue:
        room, _ = self.case_positions.get(case_id) or self.displaced_cases[case_id]
        return room

    def get_case(self, case_id: str) -> QueuedCase:
        if case_id not in self.case_positions:
            return self.displaced_cases[case_id][1]
        room, index = self.case_positions[case_id]
        return room.queue[index]

    def simulate_case(self, case_id: str) -> SimulatedCase:
        """Return the simulated times of the waiting case `case_id`."""
        room, index = self.case_positions[case_id]
        return self.simulate_room(room.name).cases[index]

    def simulate_room(self, room: str) -> SimulatedRoom:
        """Return the cached simulation of `room`, which is run jointly with the rooms linked to it."""
        if room not in self._simulated_rooms:
            linked_rooms = [self.rooms[name] for name in self.find_linked_rooms([room])]
            self._simulated_rooms |= self.simulator.simulate_rooms(
                linked_rooms, self._surgeon_stop_times, self.timestamp, self._parent_simulated_rooms
            )
        return self._simulated_rooms[room]

    def forecast_room(self, room: str) -> RoomForecast:
        """Return the forecast that the site engine would publish for `room` if the bookings matched the queues."""
        if room not in self._forecasts:
            forecaster = self.simulator.forecaster
            schedules = map(self._build_booked_schedule, self.find_linked_rooms([room], self._moved_surgeons))
            for name, schedule in forecaster.link_schedules(schedules, self.timestamp).items():
                end = forecaster.predict_end_time(schedule, self.timestamp) if schedule.has_work else None
                self._forecasts[name] = RoomForecast(schedule, end)
        return self._forecasts[room]

    def compute_new_starts(self, name: str) -> dict[str, float]:
        """Return the new scheduled start of each case that must be rebooked in the room `name`, by case id."""
        room = self.rooms[name]
        new_starts = {}
        previous_start = -math.inf
        for index, case in enumerate(room.queue):
            if room.rebooked_from is None or index < room.rebooked_from:
                previous_start = case.status.due_time
            else:
                previous_start = max(self._compute_call_time(case.case_id, 0.5), previous_start + MINUTE)
                new_starts[case.case_id] = previous_start
        return new_starts

    def compute_ready_time(self, case_id: str) -> float:
        """Return the minute by which the patient must be ready, so the room waits with probability `room_waits`."""
        return self._compute_call_time(case_id, self.site.advice.room_waits)

    def _compute_call_time(self, case_id: str, level: float) -> float:
        """Return the quantile of the case's start at `level`, rounded down to a minute."""
        simulated_case = self.simulate_case(case_id)
        ready_time = compute_quantile(simulated_case.start_times, level)
        session_start = self.get_case(case_id).session_start
        if compute_quantile(simulated_case.room_ready_times, level) < session_start <= ready_time:
            # Remove the usual start delay, which is no reason to call a session's first patient later.
            start_delay = max(compute_quantile(self.simulator.start_delays, level), 0.0)
            ready_time = max(ready_time - start_delay, self.timestamp)
        return ready_time // MINUTE * MINUTE

    def _build_booked_schedule(self, name: str) -> RoomSchedule:
        room = self.rooms[name]
        new_starts = self.compute_new_starts(name)
        cases = [
            replace(case.status, scheduled_start=new_starts[case.case_id], has_original_start=False)
            if case.case_id in new_starts
            else case.status
            for case in room.queue
        ]
        schedule = build_room_schedule(name, [*room.other_cases, *cases], room.overrides, self.timestamp, self.site)
        return self.simulator.forecaster.apply_add_on_expectation(schedule, self.timestamp)

    def compute_overtime(self, rooms: Iterable[str]) -> float:
        """Return the total remaining overtime in the forecasts of `rooms`, in expected minutes."""
        return sum(
            end.compute_expected_overtime(max(self.rooms[name].overtime_start, self.timestamp))
            for name in rooms
            if (end := self.forecast_room(name).end)
        )

    def compute_queue_overtime(self, rooms: Iterable[str]) -> float:
        """Return the total expected remaining overtime of `rooms` if their queues run as given, in minutes."""
        seconds = 0.0
        for name in rooms:
            overtime_start = max(self.rooms[name].overtime_start, self.timestamp)
            seconds += float(np.add.reduce(np.maximum(self.simulate_room(name).end_times - overtime_start, 0.0)))
        return seconds / SAMPLE_COUNT / MINUTE

    def format_time(self, timestamp: float) -> str:
        return TextFormatter(self.site, self.timestamp).format_time(timestamp)

    def find_linked_rooms(self, rooms: Iterable[str], surgeons: Container[str] | None = None) -> list[str]:
        """Return `rooms` and every room connected to them through `surgeons`, or by default any surgeon, sorted."""
        linked_rooms = set(rooms)
        unvisited = list(linked_rooms)
        while unvisited:
            for surgeon in self.rooms[unvisited.pop()].surgeons:
                if surgeons is None or surgeon in surgeons:
                    unvisited += self._rooms_by_surgeon[surgeon] - linked_rooms
                    linked_rooms |= self._rooms_by_surgeon[surgeon]
        return sorted(linked_rooms)

    def find_changed_forecasts(self, other: "SiteSchedule", linked_rooms: Iterable[str]) -> set[str]:
        """Return the rooms whose forecast may differ in `other`, whose changes are all within `linked_rooms`.

        A forecast depends on another room only through a moved case's surgeon, or through new scheduled starts, which
        come from the joint simulation.
        """
        names = [
            name
            for name in linked_rooms
            if other.rooms[name] is not self.rooms[name] or self.rooms[name].rebooked_from is not None
        ]
        return {name for schedule in (self, other) for name in schedule.find_linked_rooms(names, other._moved_surgeons)}

    def replace_rooms(self, *changed_rooms: RoomQueue) -> "SiteSchedule":
        """Return a copy with `changed_rooms` substituted. It reuses the simulations of unaffected rooms."""
        rooms = self.rooms | {room.name: room for room in changed_rooms}
        site_schedule = SiteSchedule(self.site, self.simulator, self.timestamp, rooms.values(), self.service_rules)
        site_schedule._surgeon_stop_times = self._surgeon_stop_times
        site_schedule._parent_simulated_rooms = self._simulated_rooms
        rooms_by_surgeon = dict(self._rooms_by_surgeon)
        for room in changed_rooms:
            for surgeon in self.rooms[room.name].surgeons:
                rooms_by_surgeon[surgeon] = rooms_by_surgeon[surgeon] - {room.name}
            for surgeon in room.surgeons:
                rooms_by_surgeon[surgeon] = rooms_by_surgeon.get(surgeon, set()) | {room.name}
        site_schedule._rooms_by_surgeon = rooms_by_surgeon
        names = [room.name for room in changed_rooms]
        affected_rooms = {*self.find_linked_rooms(names), *site_schedule.find_linked_rooms(names)}
        site_schedule._simulated_rooms = {
            name: simulated_room for name, simulated_room in self._simulated_rooms.items() if name not in affected_rooms
        }
        site_schedule._moved_surgeons = self._moved_surgeons.union(*(room.moved_surgeons for room in changed_rooms))
        changed_forecasts = self.find_changed_forecasts(site_schedule, affected_rooms)
        site_schedule._forecasts = {
            name: forecast for name, forecast in self._forecasts.items() if name not in changed_forecasts
        }
        return site_schedule

    @cached_property
    def _moved_surgeons(self) -> set[str]:
        return {surgeon for room in self.rooms.values() for surgeon in room.moved_surgeons}

    @cached_property
    def _rooms_by_surgeon(self) -> dict[str, set[str]]:
        rooms = defaultdict(set)
        for room in self.rooms.values():
            for surgeon in room.surgeons:
                rooms[surgeon].add(room.name)
        return dict(rooms)

    @cached_property
    def _surgeon_stop_times(self) -> dict[str, dict[str, float]]:
        stop_times: dict[str, dict[str, float]] = defaultdict(dict)
        for room in self.rooms.values():
            for surgeon, stop in room.surgeon_stop_times.items():
                stop_times[surgeon][room.name] = stop
        return stop_times


def _get_room_overrides(
    room: str, overrides: Mapping[str, RoomOverrides], site: Site, timestamp: float
) -> RoomOverrides:
    """Return the overrides of `room`. A `closed_on` date in the settings acts as a closure at `timestamp`."""
    settings = site.rooms.get(room)
    if settings and site.get_working_day(timestamp) in settings.closed_on:
        return build_closed_overrides(timestamp)
    return overrides.get(room) or RoomOverrides()


def build_closed_overrides(timestamp: float) -> RoomOverrides:
    return RoomOverrides(closed=OverrideFlag(timestamp, is_set=True))


@dataclass(frozen=True)
class SchedulingProblem:
    """The optimizer's input for one site and time.

    Attributes:
        site_name: The site's name.
        site: Its settings.
        room_model: The fitted simulation parameters.
        timestamp: The as-of time in seconds since the epoch. For a future day, it is the start of the working day.
        updates: The latest update of each case.
        overrides: Coordinators' overrides, by room.
        notes: Assumptions to report to the plan's reader.
    """

    site_name: str
    site: Site
    room_model: RoomModel
    timestamp: float
    updates: Sequence[CaseUpdate]
    overrides: Mapping[str, RoomOverrides] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def build_site_schedule(self) -> SiteSchedule:
        """Return the schedule as booked, including configured rooms that have no case."""
        cases: dict[str, list[CaseStatus]] = {room: [] for room in self.site.rooms}
        for update in self.updates:
            if update.room:
                cases.setdefault(update.room, []).append(CaseStatus.from_update(update, self.site))
        simulator = ScheduleSimulator(RoomEndForecaster(self.site_name, self.site, self.room_model), self.site.advice)
        return SiteSchedule.from_cases(self.site, simulator, self.timestamp, cases, self.overrides)

    def apply_constraints(self, pinned_case_ids: Collection[str], closed_rooms: Collection[str]) -> "SchedulingProblem":
        """Return a copy in which `pinned_case_ids` cannot move and `closed_rooms` are closed.

        Raises:
            OrcastError: If a case id or a room name is unknown.
        """
        if unknown_names := sorted(set(pinned_case_ids) - {update.case_id for update in self.updates}):
            raise OrcastError(f"cannot pin {unknown_names[0]!r}: the day has no case with that id")
        if unknown_names := sorted(set(closed_rooms) - {update.room for update in self.updates} - set(self.site.rooms)):
            raise OrcastError(f"cannot close {unknown_names[0]!r}: the day has no room of that name")
        updates = [
            update.model_copy(update={"pinned": True}) if update.case_id in pinned_case_ids else update
            for update in self.updates
        ]
        overrides = {**self.overrides, **dict.fromkeys(closed_rooms, build_closed_overrides(self.timestamp))}
        return replace(self, updates=updates, overrides=overrides)
