"""The cost-minimizing number of rooms to staff after each shift end."""

from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np
from pydantic import Field

from orcast.common.time import HOUR, to_utc_datetime
from orcast.optimization.problem import SiteSchedule
from orcast.optimization.relief import compute_count_distribution
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message

# The assumed length of the interval after the day's last shift end.
_LAST_INTERVAL_SECONDS = 2 * HOUR
_GRID_POINTS_PER_INTERVAL = 12


class Staffing(Message):
    """The cost-minimizing number of rooms to staff from one shift end to the next."""

    shift_end: Instant
    until: Instant
    rooms: int
    expected_rooms: float = Field(description="How many should still be at work at the shift end")


def build_staffing_intervals(shift_ends: Collection[float]) -> Iterator[tuple[float, float]]:
    """Return the (start, end) intervals between a day's consecutive `shift_ends`, and one after the last."""
    return pairwise([*sorted(shift_ends), max(shift_ends) + _LAST_INTERVAL_SECONDS])


def optimize_staffing(planned_schedule: SiteSchedule) -> list[Staffing]:
    """Return the staffing level for each remaining interval of the day.

    This is a newsvendor problem: the optimum is the quantile of the running-room count at `overtime_cost / (1 +
    overtime_cost)`, which is 64% for the default of 1.75.
    """
    site = planned_schedule.site
    rooms = [room for room in planned_schedule.rooms.values() if planned_schedule.forecast_room(room.name).end]
    day_end = site.get_day_end(planned_schedule.timestamp)
    shift_ends = {end for room in rooms for end in site.get_shift_ends_between(room.name, room.start_time, day_end)}
    if not shift_ends:
        return []
    start_times = np.array([room.start_time for room in rooms])
    end_times = np.array(
        [end.end_time_samples for room in rooms if (end := planned_schedule.forecast_room(room.name).end)]
    )
    overtime_cost = site.advice.overtime_cost

    staffing_levels = []
    for shift_end, until in build_staffing_intervals(shift_ends):
        if until <= planned_schedule.timestamp:
            continue
        timestamps = np.linspace(
            max(shift_end, planned_schedule.timestamp), until, _GRID_POINTS_PER_INTERVAL, endpoint=False
        )
        running_probabilities = np.array(
            [(end_times > timestamp).mean(axis=1) * (start_times <= timestamp) for timestamp in timestamps]
        ).T
        probabilities = compute_count_distribution(running_probabilities).mean(axis=0)
        staffing_levels.append(
            Staffing(
                shift_end=to_utc_datetime(shift_end),
                until=to_utc_datetime(until),
                rooms=int(probabilities.cumsum().searchsorted(overtime_cost / (1 + overtime_cost))),
                expected_rooms=round(float(running_probabilities[:, 0].sum()), 1),
            )
        )
    return staffing_levels
