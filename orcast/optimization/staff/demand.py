"""Compares the demand for teams with the roster: the risk of too few, whom to call in, and who can go home."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.optimization.staff.coverage import StaffingProblem, sort_by_departure
from orcast.optimization.staff.providers import Provider, count_teams
from orcast.optimization.staff.state import AdvisorState
from orcast.schemas.staff import Departure, StaffingRisk

_STEP_MINUTES = 15
# A shorter shortage is covered by overtime, and is no reason to call somebody in.
_MIN_SHORTAGE_MINUTES = 30
# The time for the coordinator to decide, in addition to the person's notice.
_DECISION_MINUTES = 30
_MAX_DEPARTURE_RISK = 0.1
_MAX_DEPARTURE_COUNT = 5
_MAX_DEPARTURE_HORIZON_MINUTES = 16 * 60


class Shortage(NamedTuple):
    """The on-call person to call, and the time and probability of the shortage that they would cover."""

    provider: Provider
    at: float
    probability: float


def _count_teams_at(providers: Iterable[Provider], timestamp: float) -> int:
    return count_teams(provider for provider in providers if provider.is_on_shift(timestamp))


def forecast_risks(problem: StaffingProblem, timestamps: Sequence[float]) -> list[StaffingRisk]:
    """Return the probability that more rooms have a case running than there are teams, at each of `timestamps`."""
    room_counts = problem.days.count_running_rooms(np.array([problem.to_minutes(at) for at in timestamps]))
    return [
        StaffingRisk(
            at=to_utc_datetime(timestamp),
            team_count=(team_count := _count_teams_at(problem.providers.values(), timestamp)),
            expected_room_count=round(float(counts.mean()), 1),
            probability=round(float((counts > team_count).mean()), 2),
        )
        for timestamp, counts in zip(timestamps, room_counts, strict=True)
    ]


def find_shortage(problem: StaffingProblem) -> Shortage | None:
    """Return the likeliest lasting shortage for which the first person on call must be called about now."""
    on_call = sorted(
        (provider for provider in problem.providers.values() if provider.absence == "on_call"),
        key=lambda provider: (provider.call_order, provider.staff_id),
    )
    for provider in on_call:
        notice_minutes = provider.shift.notice_minutes or 0.0
        timestamps = [
            timestamp
            for minutes in range(0, _DECISION_MINUTES + 1, _STEP_MINUTES)
            if provider.start <= (timestamp := problem.timestamp + (notice_minutes + minutes) * MINUTE) < provider.end
        ]
        shortages = [Shortage(provider, at, _compute_shortage_probability(problem, at)) for at in timestamps]
        if shortages:
            return max(shortages, key=lambda shortage: shortage.probability)
    return None


def _compute_shortage_probability(problem: StaffingProblem, start: float) -> float:
    timestamps = (start, start + _MIN_SHORTAGE_MINUTES * MINUTE)
    room_counts = problem.days.count_running_rooms(np.array([problem.to_minutes(at) for at in timestamps]))
    team_counts = np.array([[_count_teams_at(problem.providers.values(), at)] for at in timestamps])
    return float((room_counts > team_counts).all(axis=0).mean())


def plan_departures(problem: StaffingProblem, state: AdvisorState) -> list[Departure]:
    """Return the next people who can leave before their shift ends, each assuming that those before them have left."""
    now = problem.timestamp
    step_seconds = _STEP_MINUTES * MINUTE
    first_step = (now // step_seconds + 1) * step_seconds
    timestamps = np.array([now, *np.arange(first_step, now + _MAX_DEPARTURE_HORIZON_MINUTES * MINUTE, step_seconds)])
    minutes = (timestamps - now) / MINUTE
    room_ends = problem.days.ends[:, -1]
    # A room needs a team until its day ends, turnovers included.
    open_counts = (room_ends > minutes[:, np.newaxis, np.newaxis]).sum(axis=1)
    reserved_ids = {relief.incoming_id for relief in state.reliefs.values()}
    reserved_ids |= {position.supervisor_id for position in state.positions.values()}
    room_indices = {
        state.positions[schedule.room].staff_id: index
        for index, schedule in enumerate(problem.schedules)
        if schedule.room in state.positions
    }
    services = {case.service for room in problem.schedules for case in (room.running, *room.waiting) if case}
    remaining = dict(problem.providers)
    on_shift = [provider for provider in remaining.values() if provider.is_on_shift(now)]
    # Those who are free go before those who must first finish a room.
    candidates = sorted(
        sort_by_departure(on_shift, state.late_stays), key=lambda provider: provider.staff_id in room_indices
    )
    departures: list[Departure] = []
    for provider in candidates[: 4 * _MAX_DEPARTURE_COUNT]:
        others = [other for other in remaining.values() if other is not provider]
        if provider.staff_id in reserved_ids or not _are_services_covered(provider, others, services):
            continue
        shift_times = timestamps[timestamps < provider.end]
        team_counts = _count_teams_over_time(others, shift_times.tolist())
        is_needed = open_counts[: len(shift_times)] > np.array(team_counts)[:, np.newaxis]
        if provider.staff_id in room_indices:
            is_needed |= room_ends[room_indices[provider.staff_id]] > minutes[: len(shift_times), np.newaxis]
        # The probability of being needed at any time from each step to the shift end.
        risks = np.logical_or.accumulate(is_needed[::-1])[::-1].mean(axis=1)
        if risks[-1] <= _MAX_DEPARTURE_RISK:
            index = int((risks <= _MAX_DEPARTURE_RISK).argmax())
            at = to_utc_datetime(float(shift_times[index]))
            departures.append(Departure(staff_id=provider.staff_id, at=at, probability=round(float(risks[index]), 2)))
            del remaining[provider.staff_id]
        if len(departures) == _MAX_DEPARTURE_COUNT:
            break
    return sorted(departures, key=lambda departure: departure.at)


def _count_teams_over_time(providers: Sequence[Provider], timestamps: Sequence[float]) -> list[int]:
    """Return the team count at each of the ascending `timestamps`, recounting only when a shift starts or ends."""
    changes = sorted({boundary for provider in providers for boundary in (provider.start, provider.end)})
    periods = np.searchsorted(changes, timestamps, side="right").tolist()
    counts = {
        period: _count_teams_at(providers, at) for period, at in dict(zip(periods, timestamps, strict=True)).items()
    }
    return [counts[period] for period in periods]


def _are_services_covered(provider: Provider, others: Sequence[Provider], services: Iterable[str | None]) -> bool:
    """Return whether, for each service that `provider` can cover, one of `others` can until the same time."""
    staying = [other for other in others if other.absence is None and other.end >= provider.end]
    return all(
        any(other.can_cover(service) for other in staying)
        for service in services
        if service and provider.can_cover(service) and not all(other.can_cover(service) for other in others)
    )
