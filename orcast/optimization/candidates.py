"""Vectorized approximation of the saving of every move and swap, so that only the best few are simulated.

A queue is divided into slots: one per case, and an empty one at the end and before each later session. A swap exchanges
the contents of two slots, and a move is a swap with an empty slot. Each room's end time is approximated as normal, with
moments derived from those of its cases.
"""

import math
from collections.abc import Collection, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from orcast.common.arrays import BoolArray, FloatArray
from orcast.common.time import MINUTE
from orcast.optimization.moves import Move, find_source_violation, find_target_violation
from orcast.optimization.problem import SiteSchedule
from orcast.optimization.room_queue import QueuedCase, RoomQueue

_MIN_VARIANCE = 1.0


class _Moments(NamedTuple):
    mean: float
    variance: float

    @classmethod
    def from_samples(cls, samples: FloatArray) -> "_Moments":
        # On arrays this small, NumPy's `mean` and `var` are three times slower.
        mean = float(samples.sum()) / len(samples)
        deviations = samples - mean
        return cls(mean, float(deviations @ deviations) / len(samples))


_ZERO_MOMENTS = _Moments(0.0, 0.0)


class _SlotContent(NamedTuple):
    """The case in a slot, in seconds. `ready_time` is its earliest start in another room.

    If its surgeon has later cases in its current room, that room ends at least `surgeon_tail` after this case starts,
    wherever it is performed.
    """

    ready_time: float
    ready_variance: float
    duration: float
    duration_variance: float
    surgeon_tail: float


_EMPTY_CONTENT = _SlotContent(*_ZERO_MOMENTS, duration=0.0, duration_variance=0.0, surgeon_tail=-math.inf)


class _SlotContext(NamedTuple):
    """A slot's position in its queue, as means in seconds.

    The room is ready for the slot at `room_ready_time`, and `tail` is the work after it. Later cases that wait for
    their session or surgeon keep the room running until `min_end_time`, whatever the slot holds. The last four fields
    describe the unchanged room.
    """

    room_ready_time: float
    room_ready_variance: float
    tail: float
    tail_variance: float
    min_end_time: float
    turnover: float
    end_variance: float
    overtime_start: float
    overtime: float


class _Slot(NamedTuple):
    room: RoomQueue
    case: QueuedCase | None
    ahead_of: str | None
    content: _SlotContent
    context: _SlotContext


def find_candidate_moves(
    site_schedule: SiteSchedule,
    rooms: Collection[str],
    max_moves: int,
    *,
    target_rooms: Collection[str] | None = None,
    latest_start: float = math.inf,
) -> list[Move]:
    """Return the moves with the highest approximate saving, best first.

    Args:
        site_schedule: The current schedule.
        rooms: The rooms between which cases can move.
        max_moves: The maximum number of candidates.
        target_rooms: If given, cases move only to these rooms, and swaps are excluded.
        latest_start: The time by which a moved case must start in its new room.
    """
    surgeon_free_times = _compute_surgeon_free_times(site_schedule, site_schedule.find_linked_rooms(rooms))
    slots = [
        slot for name in rooms for slot in _build_slots(site_schedule, site_schedule.rooms[name], surgeon_free_times)
    ]
    if not slots:
        return []
    is_empty = np.array([slot.case is None for slot in slots])
    is_compatible = _build_compatibility_mask(site_schedule, slots)
    is_compatible &= is_compatible.T & ~(is_empty & is_empty[:, None])
    start_times, added_overtime = _estimate_exchange_effects(slots, is_empty, is_compatible)
    is_compatible &= is_empty | (start_times <= latest_start)
    savings = -(added_overtime + added_overtime.T)
    # Each pair appears twice. Keep the entry whose row is a case in the room with the larger gain.
    has_larger_gain = (added_overtime < added_overtime.T) | (
        (added_overtime == added_overtime.T) & np.tri(len(slots), dtype=bool)
    )
    is_target = is_empty | has_larger_gain
    if target_rooms is not None:
        is_target = is_empty & [slot.room.name in target_rooms for slot in slots]
    is_candidate = ~is_empty[:, None] & is_target
    rows, columns = np.nonzero(is_candidate & is_compatible & is_compatible.T & (savings > 0))
    order = np.argsort(-savings[rows, columns], kind="stable")

    # This is the most expensive check, so it is applied lazily.
    @cache
    def is_movable(slot_index: int) -> bool:
        case = slots[slot_index].case
        return case is None or find_source_violation(site_schedule, case) is None

    pairs = zip(rows[order].tolist(), columns[order].tolist(), strict=True)
    moves = (_build_move(slots[row], slots[column]) for row, column in pairs if is_movable(row) and is_movable(column))
    return list(islice(moves, max_moves))


def _build_move(source: _Slot, target: _Slot) -> Move:
    assert source.case is not None
    swap_with = target.case.case_id if target.case else None
    return Move(source.case.case_id, target.room.name, swap_with, target.ahead_of)


def _estimate_exchange_effects(
    slots: list[_Slot], is_empty: BoolArray, is_needed: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Return the start time and the added overtime if slot i held the content of slot j, as two matrices.

    Only the entries in the symmetric mask `is_needed` are valid.
    """

    def compute_needed_excess(mean: FloatArray, variance: FloatArray) -> FloatArray:
        excess = np.zeros(is_needed.shape)
        excess[is_needed] = _compute_mean_excess(mean[is_needed], variance[is_needed])
        return excess

    ready_time, ready_variance, duration, duration_variance, surgeon_tail = np.array([slot.content for slot in slots]).T
    contexts = np.array([slot.context for slot in slots]).T[:, :, np.newaxis]
    (
        room_ready_time,
        room_ready_variance,
        tail,
        tail_variance,
        min_end_time,
        turnover,
        end_variance,
        overtime_start,
        overtime,
    ) = contexts

    start_times = room_ready_time + compute_needed_excess(
        ready_time - room_ready_time, room_ready_variance + ready_variance
    )
    # An empty slot needs no turnover.
    end_times = start_times + np.where(is_empty, -turnover, duration) + tail
    variances = (
        np.where(ready_time > room_ready_time, ready_variance, room_ready_variance) + duration_variance + tail_variance
    )
    end_lower_bounds = np.maximum(min_end_time, start_times.T + surgeon_tail[:, np.newaxis])
    variances = np.where(end_lower_bounds > end_times, end_variance, variances)
    end_times = np.maximum(end_times, end_lower_bounds)
    return start_times, compute_needed_excess(end_times - overtime_start, variances) - overtime


def _compute_mean_excess(mean: FloatArray, variance: FloatArray) -> FloatArray:
    """Return E[max(x, 0)] for a normal x with `mean` and `variance`."""
    standard_deviation = np.sqrt(np.maximum(variance, _MIN_VARIANCE))
    z = mean / standard_deviation
    excess: FloatArray = mean * ndtr(z) + standard_deviation * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return excess


def _build_compatibility_mask(site_schedule: SiteSchedule, slots: list[_Slot]) -> BoolArray:
    """Return a matrix of whether the room of slot i accepts the content of slot j from another room."""
    rooms = {slot.room.name: slot.room for slot in slots}
    room_indices = {name: index for index, name in enumerate(rooms)}
    slot_room_indices = np.array([room_indices[slot.room.name] for slot in slots])
    accepts_by_requirements = {}
    is_compatible: BoolArray = slot_room_indices[:, None] != slot_room_indices
    for column, slot in enumerate(slots):
        if slot.case:
            requirements = slot.case.service, slot.case.status.equipment
            if requirements not in accepts_by_requirements:
                violations = [find_target_violation(site_schedule, room, slot.case.status) for room in rooms.values()]
                accepts_by_requirements[requirements] = np.array([not reason for reason in violations])[
                    slot_room_indices
                ]
            is_compatible[:, column] &= accepts_by_requirements[requirements]
    return is_compatible


def _compute_surgeon_free_times(site_schedule: SiteSchedule, names: Collection[str]) -> dict[str, _Moments]:
    """Return, by waiting case id, the moments of the end of its surgeon's previous case in any of the rooms `names`."""
    rooms = [site_schedule.rooms[name] for name in names]
    surgeon_end_times = {
        room.running_surgeon: site_schedule.simulate_room(room.name).first_free_times
        for room in rooms
        if room.running_surgeon
    }
    free_times = {}
    for case in sorted((case for room in rooms for case in room.queue), key=lambda case: case.due_time):
        if case.surgeon in surgeon_end_times:
            free_times[case.case_id] = _Moments.from_samples(surgeon_end_times[case.surgeon])
        if case.surgeon:
            surgeon_end_times[case.surgeon] = site_schedule.simulate_case(case.case_id).end_times
    return free_times


def _build_slots(
    site_schedule: SiteSchedule, room: RoomQueue, surgeon_free_times: dict[str, _Moments]
) -> Iterator[_Slot]:
    """Yield the slots of `room` from last to first, accumulating the work after each."""
    simulated_room = site_schedule.simulate_room(room.name)
    travel_seconds = site_schedule.simulator.travel_seconds
    earliest_start = site_schedule.timestamp + site_schedule.site.advice.notice_minutes * MINUTE
    turnover = site_schedule.simulator.get_mean_turnover(room.name)
    # A room with no shift end accepts no case, so any finite upper bound is sufficient.
    overtime_start = min(
        max(room.overtime_start, site_schedule.timestamp), site_schedule.site.get_day_end(site_schedule.timestamp)
    )
    end = _Moments.from_samples(simulated_room.end_times)
    context = _SlotContext(
        room_ready_time=max(end.mean + turnover, room.start_time),
        room_ready_variance=end.variance,
        tail=0.0,
        tail_variance=0.0,
        min_end_time=-math.inf,
        turnover=turnover,
        end_variance=end.variance,
        overtime_start=overtime_start,
        overtime=float(_compute_mean_excess(np.array(end.mean - overtime_start), np.array(end.variance))),
    )
    yield _Slot(room, None, None, _EMPTY_CONTENT, context)

    # By surgeon, the seconds from the start of their next case in this room to the end of the queue.
    tail_by_surgeon: dict[str | None, float] = {}
    for case, simulated_case in zip(reversed(room.queue), reversed(simulated_room.cases), strict=True):
        duration = _Moments.from_samples(simulated_case.end_times - simulated_case.start_times)
        room_ready = _Moments.from_samples(simulated_case.room_ready_times)
        surgeon = surgeon_free_times.get(case.case_id, _ZERO_MOMENTS)
        ready_time = max(case.session_start, earliest_start, surgeon.mean + travel_seconds)
        surgeon_tail = duration.mean + travel_seconds + tail_by_surgeon.get(case.surgeon, -math.inf)
        content = _SlotContent(ready_time, surgeon.variance, duration.mean, duration.variance, surgeon_tail)
        room_ready_time = max(room_ready.mean, case.session_start, site_schedule.timestamp)
        yield _Slot(
            room,
            case,
            None,
            content,
            context._replace(room_ready_time=room_ready_time, room_ready_variance=room_ready.variance),
        )

        tail_with_case = duration.mean + context.tail
        if case.surgeon:
            tail_by_surgeon[case.surgeon] = tail_with_case
        context = context._replace(
            room_ready_time=max(room_ready.mean, room.start_time),
            room_ready_variance=room_ready.variance,
            tail=turnover + tail_with_case,
            tail_variance=max(end.variance - room_ready.variance, 0.0),
            min_end_time=max(context.min_end_time, float(simulated_case.case_ready_times.mean()) + tail_with_case),
        )
        starts_new_session = case.session_start > context.room_ready_time
        if starts_new_session:
            yield _Slot(room, None, case.case_id, _EMPTY_CONTENT, context)
