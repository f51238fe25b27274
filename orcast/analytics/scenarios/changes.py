"""Applies a scenario's changes to a past period's room lists, and places the cases that they displace.

Timestamps are seconds since the epoch.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta
from statistics import median
from typing import NamedTuple

from orcast.analytics.blocks.usage import RoomHistory, normalize_name
from orcast.analytics.review.cases import PerformedCase, RoomDay, create_room_day
from orcast.analytics.scenarios.definition import MovedBlock, Scenario
from orcast.analytics.scenarios.simulation import ReplayedCase, RoomList, build_room_list, simulate_room_list
from orcast.common.time import MINUTE
from orcast.config.sites import WEEKDAYS, Site
from orcast.engine.rooms.case_status import normalize_surgeon

# An added room opens on a weekday only if that weekday has this fraction of the busiest weekday's staffed rooms.
_MIN_WEEKDAY_ACTIVITY = 0.5


class _Placement(NamedTuple):
    """A position for a case. Placements sort by `cost`, which is in idle seconds, and then by `start_time`."""

    cost: float
    start_time: float
    room: str
    position: int


class PeriodSimulation:
    """A site's past period under `scenario`. With a default `Scenario`, it is the baseline.

    Args:
        history: The period as it happened.
        scenario: The changes. Its room and service names must be spelt as in `history`.

    Attributes:
        site: The site's settings under the scenario.
        unplaced_cases: The cases for which no room was found, each on the day that it needed one.
        added_case_count: The number of cases that `volume_increases` added.
    """

    def __init__(self, history: RoomHistory, scenario: Scenario) -> None:
        self._history = history
        self._scenario = scenario
        self.site = _apply_shift_ends(history.site, scenario)
        self.unplaced_cases: list[PerformedCase] = []
        self.added_case_count = 0
        self._services_by_room = _find_services_by_room(history, scenario)
        self._lists: dict[date, dict[str, RoomList]] = defaultdict(dict)
        self._room_days: dict[date, dict[str, RoomDay]] = defaultdict(dict)
        self._staffed_keys = {(room_day.day, room_day.room) for room_day in history.room_days if room_day.staffed_hours}

        displaced_cases = []
        for room_day in history.room_days:
            room_list = self._adjust_timing(build_room_list(room_day, history))
            if room_day.room in scenario.closed_rooms:
                displaced_cases += room_list.waiting
            else:
                self._set_list(room_list)
        for moved_block in scenario.moved_blocks:
            displaced_cases = self._move_block(moved_block, displaced_cases)
        self._open_added_rooms()
        for replayed in sorted([*displaced_cases, *self._iter_added_cases()], key=lambda item: item.case.room_in_time):
            self._place_case(replayed)
        for day in list(self._lists) if scenario.added_rooms else ():
            while self._relieve_latest_room(day):
                pass

    def iter_room_days(self) -> Iterator[tuple[RoomDay, bool]]:
        """Yield each simulated room-day, and whether it is staffed even if it has no case in its hours."""
        for day, room_days in self._room_days.items():
            for room, room_day in room_days.items():
                yield room_day, (day, room) in self._staffed_keys

    def _set_list(self, room_list: RoomList) -> None:
        cases = simulate_room_list(room_list)
        room_day = create_room_day(room_list.room, room_list.day, cases, self.site, self._history.opening)
        self._lists[room_list.day][room_list.room] = room_list
        self._room_days[room_list.day][room_list.room] = room_day

    def _get_list(self, room: str, day: date) -> RoomList:
        return self._lists[day].get(room) or RoomList(room, day)

    def _get_room_day(self, room: str, day: date) -> RoomDay:
        return self._room_days[day].get(room) or create_room_day(room, day, [], self.site, self._history.opening)

    def _adjust_timing(self, room_list: RoomList) -> RoomList:
        reduction_seconds = self._scenario.turnover_reduction_minutes * MINUTE
        cases = [
            replace(replayed, turnover_seconds=max(replayed.turnover_seconds - reduction_seconds, 0.0))
            for replayed in room_list.waiting
        ]
        opening_time = self._history.get_room_day(room_list.room, room_list.day).open_hours.start
        # A night emergency can precede the list, so the first case is the first that was scheduled in the day.
        for index, replayed in enumerate(cases if self._scenario.first_cases_on_time else []):
            if (scheduled_start := replayed.case.scheduled_start) and scheduled_start >= opening_time - 60 * MINUTE:
                cases[index] = replace(replayed, ready_time=min(replayed.ready_time, scheduled_start))
                break
        return replace(room_list, waiting=cases)

    def _move_block(self, block: MovedBlock, displaced_cases: Sequence[ReplayedCase]) -> list[ReplayedCase]:
        """Append the cases of `block` to its destination's lists. Return the `displaced_cases` that it did not move."""
        weekday = WEEKDAYS.index(block.weekday)
        day_offset = timedelta(days=WEEKDAYS.index(block.to_weekday or block.weekday) - weekday)

        def is_in_block(replayed: ReplayedCase) -> bool:
            case = replayed.case
            return (case.room, case.day.weekday(), case.service) == (block.room, weekday, block.service)

        moved_cases = list(filter(is_in_block, displaced_cases))
        for day in list(self._lists):
            room_list = self._get_list(block.room, day)
            if day.weekday() == weekday and any(map(is_in_block, room_list.waiting)):
                moved_cases += filter(is_in_block, room_list.waiting)
                self._set_list(
                    replace(room_list, waiting=[item for item in room_list.waiting if not is_in_block(item)])
                )
                # The room is released, and is staffed only if other cases remain.
                self._staffed_keys.discard((day, block.room))
        for replayed in moved_cases:
            shifted = self._shift_to_day(replayed, replayed.case.day + day_offset)
            destination = self._get_list(block.to_room or block.room, shifted.case.day)
            cases = sorted([*destination.waiting, shifted], key=lambda item: item.case.room_in_time)
            self._set_list(replace(destination, waiting=cases))
        return [replayed for replayed in displaced_cases if not is_in_block(replayed)]

    def _shift_to_day(self, replayed: ReplayedCase, day: date) -> ReplayedCase:
        """Return `replayed` at the same local times on `day`."""
        case = replayed.case
        opening = self._history.opening
        offset = self.site.to_timestamp(day, opening) - self.site.to_timestamp(case.day, opening)
        shifted_case = replace(
            case,
            day=day,
            scheduled_start=case.scheduled_start and case.scheduled_start + offset,
            room_in_time=case.room_in_time + offset,
            room_out_time=case.room_out_time and case.room_out_time + offset,
            booked_at=case.booked_at + offset,
        )
        return replace(replayed, case=shifted_case, ready_time=replayed.ready_time + offset)

    def _open_added_rooms(self) -> None:
        room_counts = Counter(day for day, _ in self._staffed_keys)
        median_counts = {
            weekday: median(count for day, count in room_counts.items() if day.weekday() == weekday)
            for weekday in {day.weekday() for day in room_counts}
        }
        for day in self._history.working_dates:
            if median_counts.get(day.weekday(), 0) >= _MIN_WEEKDAY_ACTIVITY * max(median_counts.values(), default=0):
                for added_room in self._scenario.added_rooms:
                    self._set_list(self._get_list(added_room.name, day))
                    self._staffed_keys.add((day, added_room.name))

    def _iter_added_cases(self) -> Iterator[ReplayedCase]:
        """Yield copies of each growing service's cases, evenly spaced over the period."""
        for service, increase in self._scenario.volume_increases.items():
            cases = [case for case in self._history.cases if case.service == service and case.room_out_time]
            added_count = round(increase * len(cases))
            self.added_case_count += added_count
            turnover_seconds = self._history.turnover_seconds - self._scenario.turnover_reduction_minutes * MINUTE
            for index in range(added_count):
                case = cases[int((index + 0.5) * len(cases) / added_count)]
                yield ReplayedCase(case, min(case.added_at, case.room_in_time), max(turnover_seconds, 0.0))

    def _place_case(self, replayed: ReplayedCase) -> None:
        if placement := self._find_placement(replayed, self._services_by_room):
            self._insert_case(replayed, placement)
        else:
            self.unplaced_cases.append(replayed.case)

    def _insert_case(self, replayed: ReplayedCase, placement: _Placement) -> None:
        room_list = self._get_list(placement.room, replayed.case.day)
        # It is on this room's list from the morning, so a wait before it does not end the room's day.
        case = replayed.case
        if self._is_regular_case(case):
            case = replace(case, booked_at=-math.inf)
        cases = list(room_list.waiting)
        cases.insert(placement.position, replace(replayed, case=case, ready_time=placement.start_time))
        self._set_list(replace(room_list, waiting=cases))

    def _is_regular_case(self, case: PerformedCase) -> bool:
        """Return whether `case` was part of its room's day, as opposed to out-of-hours work."""
        room_day = self._history.get_room_day(case.room, case.day)
        is_in_day = case.room_in_time < (room_day.last_room_out_time or -math.inf)
        return (
            bool(room_day.staffed_hours) and is_in_day and case.room_in_time >= room_day.open_hours.start - 60 * MINUTE
        )

    def _relieve_latest_room(self, day: date) -> bool:
        """Move the last case of a late room to an added room, if that saves overtime. Return True if so."""
        added_names = [added_room.name for added_room in self._scenario.added_rooms]
        late_room_days = [
            room_day
            for room_day in self._room_days[day].values()
            if room_day.room not in added_names and _compute_overtime_seconds(room_day, room_day.last_room_out_time)
        ]
        for room_day in sorted(
            late_room_days, key=lambda item: -_compute_overtime_seconds(item, item.last_room_out_time)
        ):
            room_list = self._lists[day][room_day.room]
            index = len(room_day.regular_cases) - 1
            replayed = room_list.waiting[index]
            self._set_list(replace(room_list, waiting=room_list.waiting[:index] + room_list.waiting[index + 1 :]))
            shortened_day = self._room_days[day][room_day.room]
            saved_seconds = _compute_overtime_seconds(room_day, room_day.last_room_out_time)
            saved_seconds -= _compute_overtime_seconds(shortened_day, shortened_day.last_room_out_time)
            # A case that was booked in advance could have been booked earlier in the day.
            earlier = replace(replayed, ready_time=min(replayed.ready_time, replayed.case.booked_at))
            open_names = [name for name in added_names if (day, name) in self._staffed_keys]
            placement = self._find_placement(earlier, open_names)
            if placement and placement.cost < self.site.advice.overtime_cost * saved_seconds:
                self._insert_case(earlier, placement)
                return True
            self._set_list(room_list)
        return False

    def _find_placement(self, replayed: ReplayedCase, rooms: Iterable[str]) -> _Placement | None:
        """Return the cheapest position for `replayed` in any of `rooms` that takes its service, or None."""
        case = replayed.case
        surgeon = normalize_surgeon(case.surgeon)
        surgeon_cases = sorted(
            (
                other
                for room_day in (self._room_days[case.day].values() if surgeon else ())
                for other in room_day.cases
                if normalize_surgeon(other.surgeon) == surgeon
            ),
            key=lambda other: other.room_in_time,
        )
        is_regular = self._is_regular_case(case)
        placements = (
            self._find_gap(replayed, self._get_room_day(room, case.day), surgeon_cases, is_regular=is_regular)
            for room in rooms
            if self._accepts_case(room, case)
        )
        return min(filter(None, placements), default=None)

    def _accepts_case(self, room: str, case: PerformedCase) -> bool:
        room_settings = self.site.rooms.get(room)
        services = self._services_by_room[room]
        is_open = not (room_settings and case.day in room_settings.closed_on)
        return is_open and (services is None or normalize_name(case.service) in services)

    def _find_gap(
        self, replayed: ReplayedCase, room_day: RoomDay, surgeon_cases: Sequence[PerformedCase], *, is_regular: bool
    ) -> _Placement | None:
        """Return the earliest position in `room_day` that delays no other case and leaves the surgeon free."""
        turnover_seconds = replayed.turnover_seconds
        travel_seconds = self.site.advice.surgeon_travel_minutes * MINUTE
        blockers = [(other, turnover_seconds, self._history.turnover_seconds) for other in room_day.cases]
        blockers += [(other, travel_seconds, travel_seconds) for other in surgeon_cases if other.room != room_day.room]
        start_time = max(replayed.ready_time, room_day.open_hours.start) if is_regular else replayed.case.room_in_time
        for other, gap_after, gap_before in sorted(blockers, key=lambda blocker: blocker[0].room_in_time):
            if start_time + replayed.duration_seconds + gap_before > other.room_in_time:
                start_time = max(start_time, (other.room_out_time or other.room_in_time) + gap_after)
        end_time = start_time + replayed.duration_seconds
        position = sum(other.room_in_time < start_time for other in room_day.cases)
        if not is_regular:
            return _Placement(0.0, start_time, room_day.room, position)

        overtime_seconds = _compute_overtime_seconds(room_day, end_time)
        # A case that ran later than the limit in its own room may run as late in another.
        own_day = self._history.get_room_day(replayed.case.room, replayed.case.day)
        max_overtime_seconds = max(
            self._scenario.max_overtime_minutes * MINUTE,
            _compute_overtime_seconds(own_day, replayed.case.room_out_time),
        )
        if room_day.shift_end is None or overtime_seconds > max_overtime_seconds:
            return None
        added_seconds = max(overtime_seconds - _compute_overtime_seconds(room_day, room_day.last_room_out_time), 0.0)
        cost = self.site.advice.overtime_cost * added_seconds
        if (room_day.day, room_day.room) not in self._staffed_keys and not room_day.cases:
            cost += room_day.shift_end - room_day.open_hours.start
        return _Placement(cost, start_time, room_day.room, position)


def _compute_overtime_seconds(room_day: RoomDay, end_time: float | None) -> float:
    return max(end_time - room_day.shift_end, 0.0) if end_time and room_day.shift_end else 0.0


def _apply_shift_ends(site: Site, scenario: Scenario) -> Site:
    if scenario.shift_ends is None:
        return site
    rooms = {name: settings.model_copy(update={"shift_ends": None}) for name, settings in site.rooms.items()}
    return site.model_copy(update={"shift_ends": scenario.shift_ends, "rooms": rooms})


def _find_services_by_room(history: RoomHistory, scenario: Scenario) -> dict[str, set[str] | None]:
    """Return the normalized services that each open room takes, where None means any."""
    past_services = defaultdict(set)
    for case in history.cases:
        past_services[case.room].add(case.service)
    services_by_room: dict[str, set[str] | None] = {}
    for room in sorted(past_services.keys() - set(scenario.closed_rooms)):
        room_settings = history.site.rooms.get(room)
        # Any room can take a case whose service is unknown, unless the settings restrict the room.
        services = room_settings.services if room_settings and room_settings.services else {*past_services[room], ""}
        services_by_room[room] = set(map(normalize_name, services)) if history.site.advice.match_services else None
    for added_room in scenario.added_rooms:
        services_by_room[added_room.name] = set(map(normalize_name, added_room.services)) or None
    return services_by_room
