"""A single move or swap: its feasibility and its saving."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from orcast.common.time import MINUTE
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.schedule import build_queue_sort_key
from orcast.models.rooms.sampling import compute_median
from orcast.optimization.equipment import find_equipment_room_violation, find_exceeded_equipment
from orcast.optimization.problem import SiteSchedule
from orcast.optimization.room_queue import QueuedCase, RoomQueue
from orcast.presentation.text import format_room_label

_MAX_SIDE_EFFECT_MINUTES = 0.1


class Move(NamedTuple):
    """The reassignment of a case to `to_room`.

    The case is exchanged with `swap_with`, or inserted before `ahead_of`, or else appended to the queue. The cases
    from each changed position onwards get new scheduled starts. With `keeps_start`, only the booking's room changes, so
    the case's position follows from its scheduled start.
    """

    case_id: str
    to_room: str
    swap_with: str | None = None
    ahead_of: str | None = None
    keeps_start: bool = False

    @property
    def case_ids(self) -> tuple[str, ...]:
        return (self.case_id, self.swap_with) if self.swap_with else (self.case_id,)


@dataclass(frozen=True)
class MoveEvaluation:
    """A move, and the schedules before and after it. Savings are computed on first use."""

    move: Move
    before: SiteSchedule
    after: SiteSchedule

    @cached_property
    def saving_minutes(self) -> float:
        """The decrease of expected overtime in the two rooms' forecasts."""
        return self.before.compute_overtime(self.rooms) - self.after.compute_overtime(self.rooms)

    @cached_property
    def queue_saving_minutes(self) -> float:
        """The decrease of expected overtime in all linked rooms, if the queues run as given."""
        return self.before.compute_queue_overtime(self.linked_rooms) - self.after.compute_queue_overtime(
            self.linked_rooms
        )

    @property
    def score(self) -> float:
        """The mean of the two savings, by which moves are ranked."""
        return (self.queue_saving_minutes + self.saving_minutes) / 2

    @cached_property
    def linked_rooms(self) -> list[str]:
        return sorted({*self.before.find_linked_rooms(self.rooms), *self.after.find_linked_rooms(self.rooms)})

    @property
    def from_room(self) -> str:
        return self.before.get_case_room(self.move.case_id).name

    @property
    def rooms(self) -> tuple[str, str]:
        return self.from_room, self.move.to_room


def evaluate_move(site_schedule: SiteSchedule, move: Move) -> MoveEvaluation:
    """Simulate `move` on `site_schedule`, without checking that it is feasible."""
    if move.keeps_start and not move.swap_with:
        sort_key = build_queue_sort_key(
            _reassign_case(site_schedule, move, move.case_id, site_schedule.timestamp).status
        )
        queue = site_schedule.rooms[move.to_room].queue
        move = move._replace(
            ahead_of=next((case.case_id for case in queue if build_queue_sort_key(case.status) > sort_key), None)
        )
    return MoveEvaluation(move, site_schedule, apply_move(site_schedule, move, site_schedule.timestamp))


def apply_move(site_schedule: SiteSchedule, move: Move, timestamp: float) -> SiteSchedule:
    """Return a copy of `site_schedule` with `move` made at `timestamp`."""
    source = site_schedule.get_case_room(move.case_id)
    target = site_schedule.rooms[move.to_room]
    source_queue = list(source.queue)
    target_queue = list(target.queue)
    case = _reassign_case(site_schedule, move, move.case_id, timestamp)
    successor_id = move.swap_with or move.ahead_of
    target_index = site_schedule.case_positions[successor_id][1] if successor_id else len(target_queue)
    target_queue[target_index : target_index + bool(move.swap_with)] = [case]
    if move.case_id in site_schedule.case_positions:
        _, index = site_schedule.case_positions[move.case_id]
        source_queue[index : index + 1] = (
            [_reassign_case(site_schedule, move, move.swap_with, timestamp)] if move.swap_with else []
        )
        source = source.replace_queue(source_queue, None if move.keeps_start else index)
    else:
        source = replace(source, displaced=tuple(other for other in source.displaced if other.case_id != case.case_id))
    return site_schedule.replace_rooms(
        source, target.replace_queue(target_queue, None if move.keeps_start else target_index)
    )


def _reassign_case(site_schedule: SiteSchedule, move: Move, case_id: str, timestamp: float) -> QueuedCase:
    """Return one of the cases of `move` as it is in its new room.

    It starts no earlier than the session that it joins, nor than its own session, when its surgeon arrives.
    """
    case = site_schedule.get_case(case_id)
    room = move.to_room if case_id == move.case_id else site_schedule.get_case_room(move.case_id).name
    if move.swap_with:
        session_start = max(site_schedule.get_case(other_id).session_start for other_id in move.case_ids)
    else:
        session_start = max(case.session_start, site_schedule.rooms[room].start_time)
    status = replace(
        case.status, room=room, booked_at=timestamp, moved_at=timestamp, has_original_start=move.keeps_start
    )
    return replace(case, session_start=session_start, status=status, moved_at=timestamp)


def find_source_violation(site_schedule: SiteSchedule, case: QueuedCase) -> str | None:
    """Return why `case` cannot leave its room, as user-facing text, or None if it can."""
    if case.case_id not in site_schedule.case_positions:
        return None
    if case.pinned:
        return f"Case {case.case_id} is pinned"
    if case.moved_at is not None:
        return f"Case {case.case_id} has been moved already"
    simulated_case = site_schedule.simulate_case(case.case_id)
    earliest_start = site_schedule.timestamp + site_schedule.site.advice.notice_minutes * MINUTE
    if compute_median(simulated_case.start_times) < earliest_start:
        return f"Case {case.case_id} is about to begin"
    has_fixed_arrival = site_schedule.simulator.has_fixed_arrival(case, site_schedule.get_case_room(case.case_id))
    if has_fixed_arrival and compute_median(simulated_case.case_ready_times) > compute_median(
        simulated_case.room_ready_times
    ):
        return f"Case {case.case_id} is not waiting for a room, and could begin sooner where it is"
    return None


def find_target_violation(site_schedule: SiteSchedule, room: RoomQueue, case: CaseStatus) -> str | None:
    """Return why `room` cannot accept `case`, as user-facing text, or None if it can."""
    if room.schedule.is_closed:
        reason = "is closed"
    elif not room.is_in_use:
        reason = "is not in use on this day"
    elif mismatch := site_schedule.service_rules.find_violation(
        room.name, case.service
    ) or find_equipment_room_violation(site_schedule, case, room.name):
        reason = mismatch
    elif room.overtime_start == math.inf:
        reason = "has no shift end left, so the cost of more work there is not known"
    elif room.has_team_left(site_schedule.timestamp):
        reason = "has finished, and its shift is over"
    else:
        return None
    return f"{format_room_label(room.name)} {reason}"


def find_schedule_violation(evaluation: MoveEvaluation) -> str | None:
    """Return why the schedule after the move is infeasible, given the rooms' hours and the equipment, or None."""
    before, after = evaluation.before, evaluation.after
    for name in evaluation.linked_rooms:
        room = after.rooms[name]
        moved_case_ids = {case.case_id for case in room.queue if case.moved_at is not None}
        if not moved_case_ids:
            continue
        end_time = compute_median(after.simulate_room(name).end_times)
        is_later = end_time > compute_median(before.simulate_room(name).end_times)
        if end_time > room.staffed_hours.end and (is_later or moved_case_ids & set(evaluation.move.case_ids)):
            return f"{format_room_label(name)} is staffed only until {after.format_time(room.staffed_hours.end)}"
        if is_later and room.usual_hours and end_time > room.usual_hours.end:
            return f"{format_room_label(name)} rarely works past {after.format_time(room.usual_hours.end)}"
    if equipment := find_exceeded_equipment(before, after, evaluation.move.case_ids):
        return f"No {equipment} would be free"
    return None


def _find_side_effect(evaluation: MoveEvaluation) -> str | None:
    """Return a reason if the move changes a third room's overtime, which its saving would not show."""
    for name in sorted(evaluation.before.find_changed_forecasts(evaluation.after, evaluation.linked_rooms)):
        if name not in evaluation.rooms:
            added_minutes = evaluation.after.compute_overtime([name]) - evaluation.before.compute_overtime([name])
            if abs(added_minutes) > _MAX_SIDE_EFFECT_MINUTES:
                return f"It would change the time of a surgeon's case in {format_room_label(name)}"
    return None


def find_constraint_violation(evaluation: MoveEvaluation) -> str | None:
    """Return the first reason for which the move is infeasible, or None if it is feasible."""
    site_schedule = evaluation.before
    for case_id, room in zip(evaluation.move.case_ids, reversed(evaluation.rooms), strict=False):
        case = site_schedule.get_case(case_id)
        if reason := find_target_violation(
            site_schedule, site_schedule.rooms[room], case.status
        ) or find_source_violation(site_schedule, case):
            return reason
    return find_schedule_violation(evaluation) or _find_side_effect(evaluation)
