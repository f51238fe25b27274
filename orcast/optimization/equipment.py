"""The constraint that no more cases use a type of equipment at once than the site has."""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise

from orcast.common.time import MINUTE
from orcast.engine.rooms.case_status import CaseStatus
from orcast.models.rooms.sampling import compute_quantile
from orcast.optimization.problem import SiteSchedule

# A case reserves its equipment from this quantile of its start to the complementary quantile of its end.
_RESERVATION_LEVEL = 0.2
# The increase of an existing conflict that is attributed to sampling noise.
_TOLERANCE_SECONDS = MINUTE

# By case id, the room and the start and end of a reservation.
_Reservations = dict[str, tuple[str, float, float]]


def find_equipment_room_violation(site_schedule: SiteSchedule, case: CaseStatus, room: str) -> str | None:
    """Return why the equipment of `case` cannot be used in `room`, as a phrase that follows its label, or None."""
    for name in case.equipment:
        settings = site_schedule.site.equipment.get(name)
        if settings and settings.rooms and room not in settings.rooms:
            return f"cannot use the {name}"
    return None


def find_exceeded_equipment(before: SiteSchedule, after: SiteSchedule, case_ids: Collection[str]) -> str | None:
    """Return the name of equipment that a change overbooks, or None.

    Args:
        before: The schedule before the change. Its conflicts are tolerated, but must not grow.
        after: The schedule after the change, in which other cases may have been delayed or advanced.
        case_ids: The moved or added cases, which must be in no conflict.
    """
    for name, settings in after.site.equipment.items():
        for level in (_RESERVATION_LEVEL, 0.5):
            conflict_seconds, conflicting_ids = _find_conflicts(_list_reservations(after, name, level), settings.count)
            if not conflict_seconds:
                break
            previous_seconds, _ = _find_conflicts(_list_reservations(before, name, level), settings.count)
            tolerance_seconds = _TOLERANCE_SECONDS if previous_seconds else 0.0
            if not conflicting_ids.isdisjoint(case_ids) or conflict_seconds > previous_seconds + tolerance_seconds:
                return name
    return None


def list_release_times(site_schedule: SiteSchedule, case: CaseStatus) -> list[float]:
    """Return the sorted times at which other cases release equipment that `case` needs."""
    return sorted(
        end
        for name in case.equipment
        for _, _, end in _list_reservations(site_schedule, name, _RESERVATION_LEVEL).values()
    )


def _list_reservations(site_schedule: SiteSchedule, name: str, level: float) -> _Reservations:
    reservations = {}
    for room in site_schedule.rooms.values():
        running = room.schedule.running
        if running and name in running.equipment:
            end_times = site_schedule.simulate_room(room.name).first_free_times
            reservations[running.case_id] = (room.name, site_schedule.timestamp, compute_quantile(end_times, 1 - level))
        for case in room.queue:
            if name in case.status.equipment:
                simulated_case = site_schedule.simulate_case(case.case_id)
                reservations[case.case_id] = (
                    room.name,
                    compute_quantile(simulated_case.start_times, level),
                    compute_quantile(simulated_case.end_times, 1 - level),
                )
    return reservations


def _find_conflicts(reservations: _Reservations, count: int) -> tuple[float, set[str]]:
    """Return the time integral of the number of rooms above `count`, and the ids of the cases involved."""
    conflict_seconds = 0.0
    conflicting_ids: set[str] = set()
    for start, end in pairwise(sorted({time for _, *times in reservations.values() for time in times})):
        # Consecutive cases in one room cannot overlap, even if their reservations do.
        case_ids_by_room = defaultdict(list)
        for case_id, (room, reserved_from, reserved_until) in reservations.items():
            if reserved_from <= start < reserved_until:
                case_ids_by_room[room].append(case_id)
        if len(case_ids_by_room) > count:
            conflict_seconds += (len(case_ids_by_room) - count) * (end - start)
            conflicting_ids.update(*case_ids_by_room.values())
    return conflict_seconds, conflicting_ids
