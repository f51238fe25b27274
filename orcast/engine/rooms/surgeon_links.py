"""Dependencies between rooms, where a move has split one surgeon's cases.

Only a moved case and its surgeon's adjacent cases are linked. A surgeon who was booked in two rooms is left as booked,
since such cases often overlap by design.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from orcast.engine.rooms.case_status import CasesByRoom, CaseStatus, normalize_surgeon
from orcast.engine.rooms.schedule import RoomSchedule, build_queue_sort_key
from orcast.models.rooms.sampling import decorrelate_samples
from orcast.models.rooms.simulation import RoomSimulator


class _CasePosition(NamedTuple):
    """A case in the schedule of `room`. `waiting_index` is None for the running case."""

    case: CaseStatus
    room: str
    waiting_index: int | None

    @property
    def sort_key(self) -> tuple[bool, tuple[bool, float, str]]:
        return self.waiting_index is not None, build_queue_sort_key(self.case)


def find_rooms_linked_by_moves(room: str, cases_by_room: CasesByRoom, moved_cases: Collection[CaseStatus]) -> set[str]:
    """Return `room` and every room that is connected to it through the surgeons of `moved_cases`."""
    unvisited_surgeons = {normalize_surgeon(case.surgeon) for case in moved_cases} - {None}
    linked_rooms = {room}
    while unvisited_surgeons:
        surgeons = unvisited_surgeons & {
            normalize_surgeon(case.surgeon) for name in linked_rooms for case in cases_by_room.get(name, {}).values()
        }
        if not surgeons:
            break
        unvisited_surgeons -= surgeons
        linked_rooms |= {
            name
            for name, cases in cases_by_room.items()
            if any(normalize_surgeon(case.surgeon) in surgeons for case in cases.values())
        }
    return linked_rooms


def link_schedules(
    schedules: Iterable[RoomSchedule], simulator: RoomSimulator, travel_seconds: float, timestamp: float
) -> dict[str, RoomSchedule]:
    """Return `schedules` by room, with `surgeon_ready_times` set for each case that waits for another room."""
    linked = {schedule.room: schedule for schedule in schedules}
    for previous, following in sorted(_iter_links(linked.values()), key=lambda link: link[1].sort_key):
        if following.waiting_index is None:
            continue
        if previous.waiting_index is None:
            end_times = simulator.sample_first_free_times(linked[previous.room], timestamp)
        else:
            timings = simulator.simulate_timings(linked[previous.room], timestamp)
            end_times = timings[previous.waiting_index].end_times
        ready_times = decorrelate_samples(end_times, previous.room, following.room) + travel_seconds
        schedule = linked[following.room]
        linked[following.room] = replace(
            schedule, surgeon_ready_times={**schedule.surgeon_ready_times, following.waiting_index: ready_times}
        )
    return linked


def _iter_links(schedules: Iterable[RoomSchedule]) -> Iterator[tuple[_CasePosition, _CasePosition]]:
    """Yield each surgeon's consecutive cases that are in different rooms, if either of them was moved."""
    positions_by_surgeon = defaultdict(list)
    for schedule in schedules:
        for index, case in ((None, schedule.running), *enumerate(schedule.waiting)):
            if case and (surgeon := normalize_surgeon(case.surgeon)):
                positions_by_surgeon[surgeon].append(_CasePosition(case, schedule.room, index))
    for positions in positions_by_surgeon.values():
        for previous, following in pairwise(sorted(positions, key=lambda position: position.sort_key)):
            if previous.room != following.room and (previous.case.moved_at or following.case.moved_at):
                yield previous, following
