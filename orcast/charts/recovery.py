"""A case's times in the recovery room, as documented at a given time."""

import math
from typing import NamedTuple

from orcast.charts.chart import END_OF_TIME, Chart, ChartEntry
from orcast.schemas.records import RECOVERY_EVENTS


class RecoveryTimes(NamedTuple):
    """The first arrival and the last departure, in seconds since the epoch."""

    in_time: float | None = None
    out_time: float | None = None


NO_RECOVERY_TIMES = RecoveryTimes()


def list_recovery_entries(chart: Chart) -> list[ChartEntry]:
    """Return every version of the `recovery_in` and `recovery_out` events, in documentation order."""
    first_time = min(chart.get_first_documented_time("event", name) for name in RECOVERY_EVENTS)
    if first_time == math.inf:
        return []
    entries = chart.get_documented_entries(math.nextafter(first_time, -math.inf), END_OF_TIME)
    return [entry for entry in entries if entry.kind == "event" and entry.name in RECOVERY_EVENTS]


def find_recovery_times(chart: Chart, timestamp: float) -> RecoveryTimes:
    """Return the times that are valid at `timestamp`."""
    entries = [entry for entry in list_recovery_entries(chart) if entry.is_valid_at(timestamp)]
    if not entries:
        return NO_RECOVERY_TIMES
    in_times, out_times = ([entry.occurred_time for entry in entries if entry.name == name] for name in RECOVERY_EVENTS)
    return RecoveryTimes(min(in_times, default=None), max(out_times, default=None))
