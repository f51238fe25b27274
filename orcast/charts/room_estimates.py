"""Rooms' own estimates of when a running case will end."""

import math
from typing import NamedTuple

from orcast.charts.chart import Chart
from orcast.common.limits import MAX_ESTIMATE_MINUTES
from orcast.common.time import MINUTE
from orcast.schemas.records import ROOM_ESTIMATE


class RoomEstimate(NamedTuple):
    """A `room_estimate` event, in seconds since the epoch. `end_time` is None for a withdrawal."""

    estimated_at: float
    end_time: float | None


def find_room_estimate(chart: Chart, timestamp: float) -> RoomEstimate | None:
    """Return the latest `room_estimate` event at `timestamp`. One with no value withdraws the earlier ones."""
    if chart.get_first_documented_time("event", ROOM_ESTIMATE) > timestamp:
        return None
    estimates = [entry for entry in chart.get_valid_entries(-math.inf, timestamp) if entry.name == ROOM_ESTIMATE]
    latest = max(estimates, key=lambda entry: (entry.occurred_time, entry.precedence), default=None)
    if latest is None:
        return None
    if latest.amount is None:
        return RoomEstimate(estimated_at=latest.occurred_time, end_time=None)
    minutes = min(max(latest.amount, 0), MAX_ESTIMATE_MINUTES)
    return RoomEstimate(estimated_at=latest.occurred_time, end_time=latest.occurred_time + minutes * MINUTE)
