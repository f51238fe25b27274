"""Simulates one past room-day from its cases' real durations and turnovers.

The room simulator runs with no randomness, so every difference between a scenario and its baseline is caused by the
scenario's changes. Timestamps are seconds since the epoch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date

from orcast.analytics.blocks.usage import RoomHistory
from orcast.analytics.review.cases import MAX_TURNOVER_MINUTES, PerformedCase, RoomDay
from orcast.analytics.review.metrics import compute_duration_minutes
from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE
from orcast.models.rooms.sampling import MEDIAN_SAMPLE_INDEX
from orcast.models.rooms.simulation import RoomSimulator
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.schemas.forecasts import QUANTILE_LEVELS

_ZERO_QUANTILES = (0.0,) * len(QUANTILE_LEVELS)
# Each case carries its own turnover, and nothing is delayed, cancelled, moved or added at random.
_SIMULATOR = RoomSimulator(
    SiteParameters(
        turnover=_ZERO_QUANTILES,
        first_delay=_ZERO_QUANTILES,
        later_delay=_ZERO_QUANTILES,
        cancellation_rates=tuple(0.0 for _ in SiteParameters().cancellation_rates),
    )
)


@dataclass(frozen=True, slots=True)
class ReplayedCase:
    """A past case, as the room simulator's `ScheduledCase`. Its simulated duration begins with its turnover.

    Attributes:
        case: The case as it happened.
        ready_time: The earliest time at which its patient can enter a room.
        turnover_seconds: The time that a room needs between the previous case and this one.
    """

    case: PerformedCase
    ready_time: float
    turnover_seconds: float

    @property
    def duration_seconds(self) -> float:
        return compute_duration_minutes(self.case) * MINUTE

    @property
    def quantiles(self) -> tuple[float, ...]:
        return ((self.turnover_seconds + self.duration_seconds) / MINUTE,) * len(QUANTILE_LEVELS)

    @property
    def due_time(self) -> float:
        return self.ready_time - self.turnover_seconds

    scheduled_start = as_of = due_time
    moved_at = None
    has_original_start = False


@dataclass
class RoomList:
    """The ordered cases of one room on one working day, as the room simulator's `ScheduleView`."""

    room: str
    day: date
    waiting: list[ReplayedCase] = field(default_factory=list)
    running = first_start = free_since = None
    is_closed = True
    surgeon_ready_times: dict[int, FloatArray] = field(default_factory=dict)

    @property
    def start_time(self) -> float:
        return min(case.due_time for case in self.waiting)


def build_room_list(room_day: RoomDay, history: RoomHistory) -> RoomList:
    """Infer why each case of `room_day` started when it did: it waited either for the room or for its patient."""
    room_list = RoomList(room_day.room, room_day.day)
    previous_end = -math.inf
    for case in room_day.cases:
        gap_seconds = case.room_in_time - previous_end
        if gap_seconds <= MAX_TURNOVER_MINUTES * MINUTE:
            room_list.waiting.append(ReplayedCase(case, case.added_at, max(gap_seconds, 0.0)))
        else:
            room_list.waiting.append(ReplayedCase(case, case.room_in_time, history.turnover_seconds))
        previous_end = max(previous_end, case.room_out_time or case.room_in_time)
    return room_list


def simulate_room_list(room_list: RoomList) -> Sequence[PerformedCase]:
    """Return the cases of `room_list` in its order, with their simulated room, day and times."""
    if not room_list.waiting:
        return []
    timings = _SIMULATOR.simulate_timings(room_list, room_list.start_time - MINUTE)
    simulated_cases = []
    for replayed, timing in zip(room_list.waiting, timings, strict=True):
        room_out_time = round(float(timing.end_times[MEDIAN_SAMPLE_INDEX]), 3)
        simulated_cases.append(
            replace(
                replayed.case,
                room=room_list.room,
                day=room_list.day,
                room_in_time=round(room_out_time - replayed.duration_seconds, 3),
                room_out_time=room_out_time if replayed.case.room_out_time else None,
            )
        )
    return simulated_cases
