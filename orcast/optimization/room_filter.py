"""Selection of the rooms between which an intraday move is worth searching for."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from orcast.common.time import DAY, MINUTE
from orcast.config.sites import Site
from orcast.engine.rooms.case_status import CasesByRoom, CaseStatus, normalize_surgeon
from orcast.engine.rooms.schedule import RoomOverrides
from orcast.optimization.room_queue import compute_overtime_start
from orcast.optimization.simulation import ScheduleSimulator
from orcast.schemas.forecasts import QUANTILE_LEVELS

# The limit on source rooms and on target rooms, which bounds the cost of one search.
_MAX_CANDIDATE_ROOMS = 16
# A room is a source only if it would overrun with every case at this quantile.
_P80_INDEX = QUANTILE_LEVELS.index(0.8)


class _RoomCases(NamedTuple):
    """A room's cases in the current working day, by state."""

    ended: list[CaseStatus]
    running: list[CaseStatus]
    waiting: list[CaseStatus]


class CandidateRoomFilter:
    """A cheap prefilter of a site's rooms at one time, so that the search runs rarely and on few rooms.

    It reads the engine's case statuses directly, without building or simulating schedules, and prefers false positives.
    """

    def __init__(
        self,
        site: Site,
        simulator: ScheduleSimulator,
        rooms: CasesByRoom,
        overrides: Mapping[str, RoomOverrides],
        timestamp: float,
    ) -> None:
        self._site = site
        self._simulator = simulator
        self._overrides = overrides
        self._timestamp = timestamp
        self._horizon = timestamp + site.alerts.move_case.lead_minutes * MINUTE
        day_end = site.get_day_end(timestamp)
        day_start = site.to_timestamp(site.get_working_day(timestamp), site.day_starts)
        self._rooms = {name: _group_by_state(cases.values(), day_start, day_end) for name, cases in rooms.items()}

    def find_target_rooms(self, excluded_rooms: Collection[str]) -> list[str]:
        """Return the rooms that will soon run out of work before their shift end, by descending slack."""
        no_show_cutoff = self._timestamp - self._site.no_show_minutes * MINUTE
        slack_seconds = {}
        for name, room in self._rooms.items():
            if (
                name in excluded_rooms
                or not (room.ended or room.running)
                or any(case.due_time > no_show_cutoff for case in room.waiting)
            ):
                continue
            free_time = max((case.median_end_time for case in room.running), default=-math.inf)
            if free_time + self._simulator.get_mean_turnover(name) <= self._horizon:
                slack_seconds[name] = self._compute_overtime_start(name) - self._timestamp
        return _select_top_rooms(slack_seconds)

    def find_source_rooms(self, excluded_rooms: Collection[str]) -> list[str]:
        """Return the rooms that may overrun and have a case that could soon start elsewhere, by descending overrun."""
        overrun_seconds = {}
        for name, room in self._rooms.items():
            if name in excluded_rooms or not any(map(self._can_start_soon, room.waiting)):
                continue
            end = max(
                (case.as_of + case.quantiles[_P80_INDEX] * MINUTE for case in room.running), default=self._timestamp
            )
            for case in room.waiting:
                end = (
                    max(end + self._simulator.get_mean_turnover(name), case.due_time)
                    + case.quantiles[_P80_INDEX] * MINUTE
                )
            overrun_seconds[name] = end - self._compute_overtime_start(name)
        return _select_top_rooms(overrun_seconds)

    def find_linked_rooms(self, names: Iterable[str]) -> set[str]:
        """Return the rooms in `names` and every room connected to them through today's surgeons."""
        linked_rooms = set(names) & self._rooms.keys()
        unvisited = list(linked_rooms)
        while unvisited:
            room = self._rooms[unvisited.pop()]
            for case in (*room.running, *room.waiting):
                new_rooms = self._rooms_by_surgeon.get(normalize_surgeon(case.surgeon), set()) - linked_rooms
                unvisited += new_rooms
                linked_rooms |= new_rooms
        return linked_rooms

    def find_equipment_rooms(self) -> list[str]:
        """Return the rooms with a running or waiting case that needs limited equipment."""
        return [
            name for name, room in self._rooms.items() if any(case.equipment for case in (*room.running, *room.waiting))
        ]

    def _can_start_soon(self, case: CaseStatus) -> bool:
        surgeon_free_time = self._surgeon_free_times.get(normalize_surgeon(case.surgeon), -math.inf)
        return not case.pinned and surgeon_free_time + self._simulator.travel_seconds <= self._horizon

    def _compute_overtime_start(self, name: str) -> float:
        cases = [case for group in self._rooms[name] for case in group]
        scheduled_starts = [case.scheduled_start for case in cases if case.scheduled_start is not None]
        start_time = min(scheduled_starts or [case.effective_start for case in cases])
        room_overrides = self._overrides.get(name) or RoomOverrides()
        relieved_shift_ends = [end for end, flag in room_overrides.relieved.items() if flag.is_set]
        return compute_overtime_start(self._site, name, start_time, relieved_shift_ends, self._timestamp)

    @cached_property
    def _surgeon_free_times(self) -> dict[str | None, float]:
        running = (case for room in self._rooms.values() for case in room.running)
        return {surgeon: case.median_end_time for case in running if (surgeon := normalize_surgeon(case.surgeon))}

    @cached_property
    def _rooms_by_surgeon(self) -> dict[str | None, set[str]]:
        rooms = defaultdict(set)
        for name, room in self._rooms.items():
            for case in (*room.ended, *room.running, *room.waiting):
                if surgeon := normalize_surgeon(case.surgeon):
                    rooms[surgeon].add(name)
        return dict(rooms.items())


def is_schedule_in_progress(cases: Collection[CaseStatus], site: Site, timestamp: float) -> bool:
    """Return whether one of `cases` has started today and another is waiting. It is false for most of the day and
    night.
    """
    day_end = site.get_day_end(timestamp)
    day_start = day_end - DAY
    has_waiting_case = any(case.state == "waiting" and case.due_time < day_end for case in cases)
    return has_waiting_case and any(case.start_time and case.start_time >= day_start for case in cases)


def _group_by_state(cases: Iterable[CaseStatus], day_start: float, day_end: float) -> _RoomCases:
    room_cases = _RoomCases([], [], [])
    for case in cases:
        if case.state == "finished":
            if case.effective_start >= day_start:
                room_cases.ended.append(case)
        elif case.state == "running" and case.quantiles:
            room_cases.running.append(case)
        elif case.state == "waiting" and case.quantiles and case.due_time < day_end:
            room_cases.waiting.append(case)
    room_cases.waiting.sort(key=lambda case: (case.due_time, case.case_id))
    return room_cases


def _select_top_rooms(seconds_by_room: Mapping[str, float]) -> list[str]:
    candidates = [name for name in seconds_by_room if 0 < seconds_by_room[name] < math.inf]
    return sorted(candidates, key=lambda name: (-seconds_by_room[name], name))[:_MAX_CANDIDATE_ROOMS]
