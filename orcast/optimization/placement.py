"""Joint placement of the cases that have no room, or whose room is closed."""

from collections.abc import Iterable
from dataclasses import replace

from orcast.common.time import MINUTE
from orcast.engine.rooms.case_status import CaseStatus
from orcast.models.rooms.sampling import compute_median
from orcast.optimization.equipment import find_exceeded_equipment
from orcast.optimization.moves import find_target_violation
from orcast.optimization.problem import SiteSchedule
from orcast.optimization.room_queue import QueuedCase, RoomQueue
from orcast.schemas.forecasts import MEDIAN_INDEX

# The cost of ending one minute later, relative to a minute of overtime. It breaks ties towards the emptiest room.
_END_TIME_WEIGHT = 0.01


def place_cases(site_schedule: SiteSchedule, unassigned_cases: Iterable[CaseStatus]) -> SiteSchedule:
    """Append `unassigned_cases` and the closed rooms' cases to the queues, where they add the least overtime.

    The longest is placed first, and each placement allows for the previous ones. A case that no room accepts is
    omitted. Rooms' usual hours do not apply, since these cases have no alternative.
    """
    cases = [case for _, case in site_schedule.displaced_cases.values()]
    cases += [QueuedCase.from_status(case, site_schedule.timestamp) for case in unassigned_cases]
    for case in sorted(cases, key=lambda case: (-case.quantiles[MEDIAN_INDEX], case.case_id)):
        candidates = [
            candidate
            for room in site_schedule.rooms.values()
            if (candidate := _evaluate_placement(site_schedule, case, room))
        ]
        if candidates:
            _, site_schedule = min(candidates, key=lambda candidate: candidate[0])
    return site_schedule


def _evaluate_placement(before: SiteSchedule, case: QueuedCase, room: RoomQueue) -> tuple[float, SiteSchedule] | None:
    """Return the cost of appending `case` to `room` and the resulting schedule, or None if that is infeasible."""
    if find_target_violation(before, room, case.status):
        return None
    placed_case = replace(
        case,
        session_start=max(case.session_start, room.start_time),
        status=replace(case.status, room=room.name, moved_at=before.timestamp),
        moved_at=before.timestamp,
    )
    after = before.replace_rooms(room.replace_queue((*room.queue, placed_case), len(room.queue)))
    end_time = compute_median(after.simulate_room(room.name).end_times)
    if end_time > room.staffed_hours.end or find_exceeded_equipment(before, after, [case.case_id]):
        return None
    linked_rooms = after.find_linked_rooms([room.name])
    added_minutes = after.compute_queue_overtime(linked_rooms) - before.compute_queue_overtime(linked_rooms)
    return added_minutes + _END_TIME_WEIGHT * (end_time - before.timestamp) / MINUTE, after
