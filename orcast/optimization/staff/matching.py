"""Minimum-cost assignment of people to rooms, subject to supervision ratios and services."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from orcast.common.arrays import FloatArray
from orcast.optimization.staff.providers import Provider

# Above every cost of leaving a room uncovered, so that a pair with this cost is never chosen.
INFEASIBLE = 1e9


class Matching(NamedTuple):
    """A solution. `providers` and `supervisors` map a room's index to a person's."""

    providers: dict[int, int]
    supervisors: dict[int, int]
    cost: float


class MatchingProblem(NamedTuple):
    """The inputs of `solve_matching`.

    Attributes:
        providers: The people.
        costs: The cost of each person in each room, or `INFEASIBLE`.
        uncovered_costs: The cost of leaving each room with nobody.
        supervision_costs: The cost of keeping each person out of the rooms to supervise, or `INFEASIBLE`.
        services: The service of each room's case.
        current_supervisors: By room, the supervisor to keep if possible.
    """

    providers: Sequence[Provider]
    costs: FloatArray
    uncovered_costs: FloatArray
    supervision_costs: FloatArray
    services: Sequence[str | None]
    current_supervisors: Mapping[int, int]


def solve_matching(problem: MatchingProblem) -> Matching:
    """Return an assignment that breaks no constraint. It is optimal if nobody needs supervision.

    Otherwise it is the best of one assignment for each number of supervisors, up to the first number that suffices.
    """
    candidates = []
    for supervisor_count in range(int((problem.supervision_costs < INFEASIBLE).sum()) + 1):
        providers, supervisor_indices = _assign_rooms(problem, problem.costs, supervisor_count)
        supervised_rooms = [room for room, index in providers.items() if problem.providers[index].supervision_ratio]
        supervisors = _assign_supervisors(problem, providers, supervised_rooms, supervisor_indices)
        is_sufficient = len(supervisors) == len(supervised_rooms)
        if not is_sufficient:
            providers = _reassign_unsupervised(problem, providers, supervisors)
            supervisors = {
                room: index for room, index in supervisors.items() if _is_supervised(problem, providers, room)
            }
        cost = sum(problem.costs[index, room] - problem.uncovered_costs[room] for room, index in providers.items())
        cost += sum(problem.supervision_costs[index] for index in sorted(set(supervisors.values())))
        candidates.append(Matching(providers, supervisors, float(cost)))
        if is_sufficient:
            break
    return min(candidates, key=lambda matching: matching.cost)


def _is_supervised(problem: MatchingProblem, providers: Mapping[int, int], room: int) -> bool:
    return room in providers and problem.providers[providers[room]].supervision_ratio > 0


def _assign_rooms(
    problem: MatchingProblem, costs: FloatArray, supervisor_count: int
) -> tuple[dict[int, int], list[int]]:
    """Return the person in each covered room, and the `supervisor_count` people who are kept to supervise."""
    person_count, room_count = costs.shape
    # The rows are rooms, then supervisors' places. The columns are people, then one "nobody" for each room.
    matrix = np.full((room_count + supervisor_count, person_count + room_count), INFEASIBLE)
    matrix[:room_count, :person_count] = costs.T
    matrix[:room_count, person_count:] = problem.uncovered_costs[:, np.newaxis]
    matrix[room_count:, :person_count] = problem.supervision_costs
    columns = linear_sum_assignment(matrix)[1].tolist()
    providers = {room: index for room, index in enumerate(columns[:room_count]) if index < person_count}
    return providers, columns[room_count:]


def _reassign_unsupervised(
    problem: MatchingProblem, providers: Mapping[int, int], supervisors: Mapping[int, int]
) -> dict[int, int]:
    """Solve again, with people who need supervision only in the rooms where they have it."""
    costs = problem.costs.copy()
    costs[[provider.supervision_ratio > 0 for provider in problem.providers]] = INFEASIBLE
    for room, supervisor_index in supervisors.items():
        costs[providers[room], room] = problem.costs[providers[room], room]
        costs[supervisor_index] = INFEASIBLE
    return _assign_rooms(problem, costs, supervisor_count=0)[0]


def _assign_supervisors(
    problem: MatchingProblem, providers: Mapping[int, int], rooms: Sequence[int], supervisor_indices: Sequence[int]
) -> dict[int, int]:
    """Give as many of `rooms` as possible a supervisor, keeping the current ones unless that supervises fewer."""
    if not rooms:
        return {}
    ratios = {room: problem.providers[providers[room]].supervision_ratio for room in rooms}

    def pack_rooms(preferred: Mapping[int, int]) -> dict[int, int]:
        ratios_by_supervisor: dict[int, list[int]] = defaultdict(list)
        supervisors = {}
        for room in sorted(
            rooms, key=lambda room: (room not in preferred, ratios[room], -problem.uncovered_costs[room])
        ):
            for index in sorted(supervisor_indices, key=lambda index: index != preferred.get(room)):
                group_ratios = [*ratios_by_supervisor[index], ratios[room]]
                if len(group_ratios) <= min(group_ratios) and problem.providers[index].can_cover(
                    problem.services[room]
                ):
                    ratios_by_supervisor[index] = group_ratios
                    supervisors[room] = index
                    break
        return supervisors

    supervisors = pack_rooms(problem.current_supervisors)
    return supervisors if len(supervisors) == len(rooms) else max(supervisors, pack_rooms({}), key=len)
