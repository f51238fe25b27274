"""The assignment of people to rooms for a whole day that has not begun, with late shifts in the rooms that run late."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field

from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import StaffingSettings
from orcast.optimization.staff.matching import INFEASIBLE, MatchingProblem, solve_matching
from orcast.optimization.staff.providers import Provider, group_shifts
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message
from orcast.schemas.staff import Roster

_UNCOVERED_COST = 1e6
_ROSTERED_ROOM_BONUS = 1e4
# The weight of overtime beyond the cost of a handoff, for the chance that nobody is free to take over.
_SCARCITY_WEIGHT = 0.25
_SUPERVISOR_IN_ROOM_COST = 2.0


class RoomDay(NamedTuple):
    """A room's first start and samples of its end, in seconds since the epoch, and its cases' services."""

    room: str
    start: float
    end_times: FloatArray
    services: Sequence[str | None]


class PlannedAssignment(Message):
    """Who should start the day in one room."""

    room: str = Field(description="The room's name")
    start: Instant = Field(description="The start of its first case")
    expected_end: Instant = Field(description="The median end of its day")
    name: str | None = Field(description="The provider; null if nobody on the roster can cover the room")
    supervisor_name: str | None = Field(description="The supervisor, if the provider's role needs one")
    shift_end: Instant | None = Field(description="The end of the provider's shift")
    probability: float | None = Field(description="The probability that the room runs past `shift_end`")


def plan_assignments(rooms: Sequence[RoomDay], roster: Roster, settings: StaffingSettings) -> list[PlannedAssignment]:
    """Return a provider for each of `rooms`, who is present at its start and can cover all its services."""
    providers = [
        shift
        for shifts in group_shifts([roster], settings).values()
        if (shift := next((shift for shift in shifts if shift.absence is None), None))
    ]
    costs = np.full((len(providers), len(rooms)), INFEASIBLE)
    for column, room in enumerate(rooms):
        for row, provider in enumerate(providers):
            if provider.is_on_shift(room.start) and all(map(provider.can_cover, room.services)):
                costs[row, column] = _compute_cost(provider, room, settings.handoff_cost_minutes)
    first_start = min((room.start for room in rooms), default=0.0)
    supervision_costs = [
        0.0 if provider.can_supervise and provider.is_on_shift(first_start) else INFEASIBLE for provider in providers
    ]
    matching = solve_matching(
        MatchingProblem(
            providers,
            costs,
            np.full(len(rooms), _UNCOVERED_COST),
            np.array(supervision_costs),
            [next(iter(room.services), None) for room in rooms],
            {},
        )
    )
    chosen = {column: providers[row] for column, row in matching.providers.items()}
    supervisors = {column: providers[row] for column, row in matching.supervisors.items()}
    return [_build_row(room, chosen.get(column), supervisors.get(column)) for column, room in enumerate(rooms)]


def _compute_cost(provider: Provider, room: RoomDay, handoff_minutes: float) -> float:
    overtime = np.maximum(room.end_times - provider.end, 0.0) / MINUTE
    cost = float((np.minimum(overtime, handoff_minutes) + _SCARCITY_WEIGHT * overtime).mean())
    cost += _SUPERVISOR_IN_ROOM_COST * provider.can_supervise
    return cost - _ROSTERED_ROOM_BONUS * (provider.shift.room == room.room)


def _build_row(room: RoomDay, provider: Provider | None, supervisor: Provider | None) -> PlannedAssignment:
    return PlannedAssignment(
        room=room.room,
        start=to_utc_datetime(room.start),
        expected_end=to_utc_datetime(round(float(np.median(room.end_times)))),
        name=provider.name if provider else None,
        supervisor_name=supervisor.name if supervisor else None,
        shift_end=to_utc_datetime(provider.end) if provider else None,
        probability=round(float((room.end_times > provider.end).mean()), 2) if provider else None,
    )
