"""Plans who will relieve whom at the coming shift ends, by a second assignment over the sampled days."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from orcast.common.arrays import BoolArray, FloatArray
from orcast.common.time import MINUTE
from orcast.optimization.staff.coverage import StaffingProblem
from orcast.optimization.staff.matching import INFEASIBLE
from orcast.optimization.staff.providers import Provider
from orcast.optimization.staff.state import AdvisorState, PlannedRelief

_HORIZON_MINUTES = 240
# A room gets advice once it is this likely to outlast its provider's shift, and keeps it down to half of that.
_MIN_OVERRUN_PROBABILITY = 0.3
# The advice names another person only to save more than this.
_MIN_GAIN_MINUTES = 10.0
# The weight of the incoming person's own overrun, for which there will be other advice.
_SECOND_RELIEF_WEIGHT = 0.5
_ROUNDING_SECONDS = 5 * MINUTE


class _Need(NamedTuple):
    """A room that may outlast its provider's shift. The arrays cover only the sampled days on which it does.

    `case_starts` and `case_ends` are those of the first case that ends after the shift, in minutes from now.
    """

    room_index: int
    outgoing: Provider
    shift_end: float
    is_overrun: BoolArray
    case_starts: FloatArray
    case_ends: FloatArray
    room_ends: FloatArray


def plan_reliefs(problem: StaffingProblem, state: AdvisorState) -> dict[str, PlannedRelief]:
    """Return the advice for each room whose provider's shift it may outlast. Accepted advice is kept unchanged."""
    reliefs = {room: entry.relief for room, entry in state.get_pending_acceptances().items() if entry.relief}
    needs = [need for need in _find_needs(problem, state) if problem.schedules[need.room_index].room not in reliefs]
    if not needs:
        return reliefs
    reserved_ids = {relief.incoming_id for relief in reliefs.values()}
    reserved_ids |= {position.supervisor_id for position in state.positions.values()}
    candidates = [
        provider
        for provider in problem.providers.values()
        if provider.absence is None and provider.end > problem.timestamp and provider.staff_id not in reserved_ids
    ]
    free_times = _sample_free_times(problem, state, candidates)
    shift_ends = np.array([problem.to_minutes(provider.end) for provider in candidates])

    # After the candidates' columns, each room has one for no relief.
    matrix = np.full((len(needs), len(candidates) + len(needs)), INFEASIBLE)
    for row, need in enumerate(needs):
        room = problem.schedules[need.room_index].room
        previous_id = state.reliefs[room].incoming_id if room in state.reliefs else None
        costs = _compute_relief_costs(need, free_times, shift_ends, problem.handoff_minutes)
        for column in np.flatnonzero(shift_ends > need.shift_end).tolist():
            if _can_relieve(problem, need, candidates[column]):
                is_changed = previous_id is not None and candidates[column].staff_id != previous_id
                matrix[row, column] = costs[column] + _MIN_GAIN_MINUTES * is_changed
        overtime = float((need.room_ends - need.shift_end).sum()) / need.is_overrun.size
        matrix[row, len(candidates) + row] = overtime + _MIN_GAIN_MINUTES * (previous_id is not None)
    for need, column in zip(needs, linear_sum_assignment(matrix)[1].tolist(), strict=True):
        room = problem.schedules[need.room_index].room
        incoming = (candidates[column], free_times[column]) if column < len(candidates) else None
        reliefs[room] = _keep_time(_describe_relief(problem, need, incoming), state.reliefs.get(room))
    return reliefs


def _find_needs(problem: StaffingProblem, state: AdvisorState) -> list[_Need]:
    needs = []
    for index, schedule in enumerate(problem.schedules):
        position = state.positions.get(schedule.room)
        if position is None:
            continue
        outgoing = problem.providers[position.staff_id]
        shift_end = max(problem.to_minutes(outgoing.end), 0.0)
        if shift_end > _HORIZON_MINUTES:
            continue
        starts, ends = problem.days.starts[index], problem.days.ends[index]
        is_overrun = ends[-1] > shift_end
        threshold = _MIN_OVERRUN_PROBABILITY / (2 if schedule.room in state.reliefs else 1)
        if np.count_nonzero(is_overrun) >= threshold * is_overrun.size:
            day_indices = np.flatnonzero(is_overrun)
            case_indices = (ends[:, day_indices] > shift_end).argmax(axis=0)
            case_starts = starts[case_indices, day_indices]
            if schedule.running:
                case_starts[case_indices == 0] = -np.inf
            needs.append(
                _Need(
                    index,
                    outgoing,
                    shift_end,
                    is_overrun,
                    case_starts,
                    ends[case_indices, day_indices],
                    ends[-1, day_indices],
                )
            )
    return needs


def _sample_free_times(problem: StaffingProblem, state: AdvisorState, candidates: Sequence[Provider]) -> FloatArray:
    """Return when each candidate arrives or finishes their room, in minutes from now, with shape (people, days)."""
    room_ends = {
        state.positions[schedule.room].staff_id: problem.days.ends[index, -1]
        for index, schedule in enumerate(problem.schedules)
        if schedule.room in state.positions
    }
    free_times = np.empty((len(candidates), problem.days.ends.shape[-1]))
    for row, provider in enumerate(candidates):
        free_times[row] = room_ends.get(provider.staff_id, max(problem.to_minutes(provider.start), 0.0))
    return free_times


def _compute_relief_costs(
    need: _Need, free_times: FloatArray, shift_ends: FloatArray, handoff_minutes: float
) -> FloatArray:
    """Return the expected cost of `need` with each candidate as the reliever."""
    free_times = free_times[:, need.is_overrun]
    handoff_costs = handoff_minutes + np.maximum(free_times - need.shift_end, 0.0)
    # Letting the case finish is enough only if the reliever is free by then.
    finish_costs = np.where(free_times <= need.case_ends, need.case_ends, need.room_ends) - need.shift_end
    costs = np.minimum(handoff_costs, finish_costs) * (free_times > need.case_starts)
    costs += _SECOND_RELIEF_WEIGHT * np.clip(need.room_ends - shift_ends[:, np.newaxis], 0.0, handoff_minutes)
    return np.asarray(costs.sum(axis=1) / need.is_overrun.size)


def _can_relieve(problem: StaffingProblem, need: _Need, candidate: Provider) -> bool:
    # A person who needs supervision can only take over the outgoing person's place under their supervisor.
    if candidate.supervision_ratio and not 0 < need.outgoing.supervision_ratio <= candidate.supervision_ratio:
        return False
    if not candidate.services:
        return True
    schedule = problem.schedules[need.room_index]
    cases = filter(None, (schedule.running, *schedule.waiting))
    case_ends = problem.days.ends[need.room_index]
    return all(
        candidate.can_cover(case.service)
        for index, case in enumerate(cases)
        if case_ends[min(index, len(case_ends) - 1)].max() > need.shift_end
    )


def _describe_relief(
    problem: StaffingProblem, need: _Need, incoming: tuple[Provider, FloatArray] | None
) -> PlannedRelief:
    """Return the most likely course of the relief. `incoming` has the reliever and when they are free on each day."""
    relief = PlannedRelief("no_relief", need.outgoing.staff_id, None, 0.0, need.outgoing.end)
    is_nearly_over = float((need.case_ends - need.shift_end).mean()) <= problem.handoff_minutes
    is_last_case = float((need.room_ends == need.case_ends).mean()) >= 0.5
    times = need.room_ends
    free_times = incoming[1][need.is_overrun] if incoming else np.full_like(times, np.inf)
    if float((free_times <= need.case_starts).mean()) >= 0.5:
        relief.kind, times = "between_cases", need.case_starts[free_times <= need.case_starts]
    elif is_nearly_over and is_last_case:
        relief.kind = "finish_case"
    elif incoming and is_nearly_over:
        relief.kind, times = "between_cases", np.maximum(need.case_ends, free_times)
    elif incoming:
        relief.kind, times = "during_case", np.maximum(free_times, need.shift_end)
    if incoming and relief.kind != "finish_case":
        relief.incoming_id = incoming[0].staff_id
    relief.at = problem.timestamp + float(np.sort(times)[len(times) // 2]) * MINUTE
    if relief.at != need.outgoing.end:
        relief.at = max(round(relief.at / _ROUNDING_SECONDS) * _ROUNDING_SECONDS, problem.timestamp)
    return relief


def _keep_time(relief: PlannedRelief, previous: PlannedRelief | None) -> PlannedRelief:
    """Return `previous` if `relief` differs from it only by a few minutes."""
    if previous is None or (relief.kind, relief.outgoing_id, relief.incoming_id, relief.shift_end) != (
        previous.kind,
        previous.outgoing_id,
        previous.incoming_id,
        previous.shift_end,
    ):
        return relief
    return previous if abs(relief.at - previous.at) <= _ROUNDING_SECONDS else relief
