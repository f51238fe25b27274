"""Decides who covers each room now. It prices every pair of a person and a room, and solves the assignment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.time import HOUR, MINUTE
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.schedule import RoomSchedule
from orcast.optimization.staff.costs import SampledDays, compute_coverage_costs, compute_staying_cost
from orcast.optimization.staff.matching import INFEASIBLE, MatchingProblem, solve_matching
from orcast.optimization.staff.providers import Provider
from orcast.optimization.staff.state import AdvisorState

# A room gets a provider once its next case is expected within this time.
COVERAGE_LEAD_MINUTES = 180
_EARLY_START_MINUTES = 60
# A person who has been off duty for longer than this is assumed to have gone home.
_RECALL_SECONDS = 2 * HOUR

# The costs that rank the rules. Each is far above any overtime, and above the sum of those after it.
_UNCOVERED_RUNNING_COST = 1e8
_OVERRULE_COST = 1e7
_UNCOVERED_WAITING_COST = 2e5
_UNCOVERED_COST_PER_MINUTE = 500.0
_LAST_RESORT_COST = 2e3
_ROSTERED_ROOM_BONUS = 1e3
_DIVERSION_COST = 200.0
# Small costs, in minutes, which keep the advice stable and break ties.
_CHANGE_COST = 0.05
_REVISION_COST = 0.5
_UNPLANNED_COST = 0.04
_SUPERVISOR_IN_ROOM_COST = 2.0
_CALL_ORDER_COST = 0.02


@dataclass(frozen=True, slots=True)
class StaffingProblem:
    """The inputs of one solve.

    Attributes:
        timestamp: The current time, in seconds since the epoch.
        providers: Everybody on the roster, by id.
        schedules: The rooms that have work.
        days: Their sampled days, in the same order.
        handoff_minutes: The cost of a handoff.
    """

    timestamp: float
    providers: Mapping[str, Provider]
    schedules: Sequence[RoomSchedule]
    days: SampledDays
    handoff_minutes: float

    def to_minutes(self, timestamp: float) -> float:
        return (timestamp - self.timestamp) / MINUTE


class Coverage(NamedTuple):
    """A solution, by room: its provider, its supervisor, or the time from which it has no provider."""

    providers: dict[str, Provider]
    supervisor_ids: dict[str, str]
    uncovered_since: dict[str, float]


def get_next_case(schedule: RoomSchedule) -> CaseStatus | None:
    """Return the running case, or else the first waiting one."""
    return schedule.running or next(iter(schedule.waiting), None)


def sort_by_departure(providers: Sequence[Provider], late_stays: Mapping[str, float]) -> list[Provider]:
    """Return `providers` in the order of going home: by call order, and then whoever stayed late most recently."""
    return sorted(
        providers,
        key=lambda provider: (
            -provider.call_order,
            -late_stays.get(provider.staff_id, 0.0),
            provider.end,
            provider.staff_id,
        ),
    )


def solve_coverage(problem: StaffingProblem, state: AdvisorState, booked_ids: Mapping[str, str]) -> Coverage:
    """Return who should cover each room that has a case running or due.

    Args:
        problem: The rooms and people.
        state: The current assignments, advice and entries.
        booked_ids: By room, the person whom the booking of its next case names.
    """
    first_starts = np.sort(problem.days.starts[:, 0], axis=-1)[:, problem.days.starts.shape[-1] // 2]
    room_indices = np.flatnonzero(first_starts <= COVERAGE_LEAD_MINUTES)
    schedules = [problem.schedules[index] for index in room_indices.tolist()]
    first_starts = first_starts[room_indices]
    engaged_ids = state.get_engaged_ids()
    providers = _list_candidates(problem, state, engaged_ids)
    indices_by_id = {provider.staff_id: index for index, provider in enumerate(providers)}
    is_running = np.array([schedule.running is not None for schedule in schedules], dtype=np.bool_)
    services = [case.service if (case := get_next_case(schedule)) else None for schedule in schedules]

    costs = np.zeros((len(providers), len(schedules)))
    if costs.size:
        builder = _CostBuilder(problem, state, providers, indices_by_id, engaged_ids)
        costs = builder.build_costs(room_indices.tolist(), services, booked_ids)
        arrivals = np.array([problem.to_minutes(provider.start) for provider in providers])[:, np.newaxis]
        # A case can start earlier than expected, so somebody who is present keeps its room until the other arrives.
        earliest_starts = problem.days.starts[room_indices, 0].min(axis=-1) - _EARLY_START_MINUTES
        costs += _DIVERSION_COST * ((arrivals > 0) & (arrivals > earliest_starts))
        costs[(arrivals > 0) & (is_running | (arrivals > first_starts + 1))] = INFEASIBLE
    current_supervisors = {
        column: indices_by_id[position.supervisor_id]
        for column, schedule in enumerate(schedules)
        if (position := state.positions.get(schedule.room)) and position.supervisor_id in indices_by_id
    }
    matching = solve_matching(
        MatchingProblem(
            providers,
            costs,
            np.where(
                is_running, _UNCOVERED_RUNNING_COST, _UNCOVERED_WAITING_COST - _UNCOVERED_COST_PER_MINUTE * first_starts
            ),
            _compute_supervision_costs(problem, providers, set(current_supervisors.values())),
            services,
            current_supervisors,
        )
    )
    return Coverage(
        {schedules[column].room: providers[index] for column, index in matching.providers.items()},
        {schedules[column].room: providers[index].staff_id for column, index in matching.supervisors.items()},
        {
            schedule.room: problem.timestamp + float(first_starts[column]) * MINUTE
            for column, schedule in enumerate(schedules)
            if column not in matching.providers and get_next_case(schedule)
        },
    )


def _list_candidates(problem: StaffingProblem, state: AdvisorState, engaged_ids: set[str]) -> list[Provider]:
    """Return the people who are present or soon will be, with those who should go home last first."""
    now = problem.timestamp
    candidates = [
        provider
        for staff_id, provider in problem.providers.items()
        if provider.absence is None
        and provider.start <= now + COVERAGE_LEAD_MINUTES * MINUTE
        and (staff_id in engaged_ids or now < max(provider.end, state.released_at.get(staff_id, 0.0)) + _RECALL_SECONDS)
    ]
    return sort_by_departure(candidates, state.late_stays)[::-1]


def _compute_supervision_costs(
    problem: StaffingProblem, providers: Sequence[Provider], current_indices: set[int]
) -> FloatArray:
    now = problem.timestamp
    return np.array(
        [
            _CHANGE_COST * (index not in current_indices)
            + (provider.end <= now) * (problem.handoff_minutes + 1 if index in current_indices else _LAST_RESORT_COST)
            if provider.can_supervise and provider.start <= now
            else INFEASIBLE
            for index, provider in enumerate(providers)
        ]
    )


class _CostBuilder:
    """Builds the cost matrix, with a row for each of `providers`."""

    def __init__(
        self,
        problem: StaffingProblem,
        state: AdvisorState,
        providers: Sequence[Provider],
        indices_by_id: Mapping[str, int],
        engaged_ids: set[str],
    ) -> None:
        self._problem = problem
        self._state = state
        self._providers = providers
        self._indices_by_id = indices_by_id
        self._acceptances = state.get_pending_acceptances()
        self._shift_ends = np.array([problem.to_minutes(provider.end) for provider in providers])
        # Bringing a person back costs all the time since their shift end, and is a last resort.
        self._is_released = is_released = np.array([provider.staff_id not in engaged_ids for provider in providers])
        self._person_costs = np.where(is_released & (self._shift_ends <= 0), _LAST_RESORT_COST - self._shift_ends, 0.0)
        self._person_costs += np.linspace(0.0, _CALL_ORDER_COST, len(providers))
        if any(provider.supervision_ratio for provider in providers):
            self._person_costs += [_SUPERVISOR_IN_ROOM_COST * provider.can_supervise for provider in providers]

    def build_costs(
        self, room_indices: Sequence[int], services: Sequence[str | None], booked_ids: Mapping[str, str]
    ) -> FloatArray:
        problem = self._problem
        distinct_ends, end_indices = np.unique(self._shift_ends, return_inverse=True)
        committed_ends = np.array(
            [
                self._shift_ends[holder] if schedule.running and holder is not None else -np.inf
                for schedule in problem.schedules
                for holder in [self._find_holder(schedule.room)]
            ]
        )
        case_costs, future_costs = compute_coverage_costs(
            problem.days, distinct_ends, committed_ends, problem.handoff_minutes
        )
        case_costs = case_costs[end_indices] + self._person_costs[:, np.newaxis]
        future_costs = future_costs[end_indices]
        restricted_indices = [index for index, provider in enumerate(self._providers) if provider.services]
        costs = np.empty((len(self._providers), len(room_indices)))
        for column, room_index in enumerate(room_indices):
            schedule = problem.schedules[room_index]
            holder = self._find_holder(schedule.room)
            if schedule.running and holder is not None:
                room_costs = self._price_running_room(
                    schedule.room, schedule.running, holder, case_costs[:, room_index]
                )
            else:
                room_costs = case_costs[:, room_index] + future_costs[:, room_index]
                self._add_change_costs(room_costs, schedule.room, holder, booked_ids.get(schedule.room))
                if schedule.running:
                    # The case has begun with nobody assigned, so it needs somebody who is not expected elsewhere.
                    room_costs += _DIVERSION_COST * ~self._is_released
            self._apply_acceptances(room_costs, room_index, holder)
            # Where a coordinator or a booking has put a person is a fact, even outside their services.
            position = self._state.positions.get(schedule.room)
            is_fact = position is not None and position.source != "advice" and (position.is_pinned or schedule.running)
            for index in restricted_indices:
                if not self._providers[index].can_cover(services[column]) and not (is_fact and index == holder):
                    room_costs[index] = INFEASIBLE
            costs[:, column] = room_costs
        return costs

    def _find_holder(self, room: str) -> int | None:
        position = self._state.positions.get(room)
        return self._indices_by_id.get(position.staff_id) if position else None

    def _price_running_room(self, room: str, case: CaseStatus, holder: int, case_costs: FloatArray) -> FloatArray:
        handoff_minutes = self._problem.handoff_minutes
        # Only a person in overtime is relieved during a case, and only by a person who is on shift.
        is_last_resort = (self._shift_ends <= 0) | (self._shift_ends[holder] > 0)
        costs: FloatArray = case_costs + handoff_minutes + _LAST_RESORT_COST * 2 * is_last_resort
        costs[holder] = 0.0
        if self._shift_ends[holder] <= 0:
            self._add_unplanned_costs(costs, room)
            remaining_minutes = np.maximum(np.array(case.quantiles) + self._problem.to_minutes(case.as_of), 0.0)
            costs[holder] = compute_staying_cost(remaining_minutes, handoff_minutes)
        return costs

    def _add_change_costs(self, costs: FloatArray, room: str, holder: int | None, booked_id: str | None) -> None:
        """Prefer the current provider or, for an empty room, the one whom the booking or the roster names."""
        if holder is None:
            costs += [
                _CHANGE_COST * (provider.staff_id != booked_id)
                - _ROSTERED_ROOM_BONUS * (provider.shift.room == room and self._is_first_room(provider))
                for provider in self._providers
            ]
        else:
            holder_cost = costs[holder]
            # A change that has been announced is revised only for a larger gain.
            is_announced = self._state.last_providers.get(room) != self._providers[holder].staff_id
            costs += _REVISION_COST if is_announced else _CHANGE_COST
            self._add_unplanned_costs(costs, room)
            costs[holder] = -_OVERRULE_COST if self._state.positions[room].is_pinned else holder_cost

    def _is_first_room(self, provider: Provider) -> bool:
        return self._state.released_at.get(provider.staff_id, 0.0) < provider.start

    def _add_unplanned_costs(self, costs: FloatArray, room: str) -> None:
        relief = self._state.reliefs.get(room)
        if relief and (index := self._indices_by_id.get(relief.incoming_id or "")) is not None:
            costs += _UNPLANNED_COST
            costs[index] -= _UNPLANNED_COST

    def _apply_acceptances(self, costs: FloatArray, room_index: int, holder: int | None) -> None:
        """Force an accepted change once it is due, and until then keep its person out of cases that would delay it."""
        problem = self._problem
        schedule = problem.schedules[room_index]
        case_ends = problem.days.ends[room_index, 0]
        for room, entry in self._acceptances.items():
            index = self._indices_by_id.get(entry.action.staff_id or "")
            if index is None or entry.relief is None or (index == holder and schedule.running):
                continue
            due_minutes = problem.to_minutes(entry.relief.at)
            if room != schedule.room:
                costs[index] += _LAST_RESORT_COST * float((case_ends > due_minutes).mean())
                continue
            is_handoff = schedule.running is not None and holder is not None
            if is_handoff:
                is_due = entry.relief.kind == "during_case" and due_minutes <= 0
            else:
                is_due = float(np.median(case_ends)) > due_minutes or not schedule.waiting[1:]
            if is_due and not self._is_in_case(index):
                costs[index] = -_OVERRULE_COST
            elif is_handoff:
                # Nobody else takes over a case for which a relief has been accepted.
                is_other = np.arange(len(costs)) != holder
                is_other[index] = False
                costs[is_other] += _LAST_RESORT_COST

    def _is_in_case(self, index: int) -> bool:
        return any(
            schedule.running and self._find_holder(schedule.room) == index for schedule in self._problem.schedules
        )
