"""Compares the rooms that run with the teams that a roster provides."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date, timedelta

import numpy as np

from orcast.analytics.review.cases import PerformedCase
from orcast.analytics.scenarios.definition import RosterShift
from orcast.common.time import HOUR
from orcast.config.sites import WEEKDAYS, Site

STAFFING_METRICS = ("rostered_hours", "uncovered_hours")


def measure_staffing(
    cases: Iterable[PerformedCase], roster: Sequence[RosterShift], site: Site, days: Collection[date]
) -> dict[date, dict[str, float]]:
    """Return each day's rostered hours, and its hours of cases that exceed the number of teams on shift."""
    changes_by_day: dict[date, list[tuple[float, int]]] = defaultdict(list)
    for case in cases:
        if case.room_out_time:
            changes_by_day[case.day] += ((case.room_in_time, 1), (case.room_out_time, -1))
    totals = {}
    for day in days:
        changes = changes_by_day[day]
        rostered_seconds = 0.0
        for shift in roster:
            if WEEKDAYS[day.weekday()] in shift.weekdays:
                start = site.to_timestamp(day, shift.start)
                end = site.to_timestamp(day + timedelta(days=shift.end <= shift.start), shift.end)
                changes += ((start, -shift.count), (end, shift.count))
                rostered_seconds += shift.count * (end - start)
        times, steps = np.reshape(sorted(changes), (-1, 2)).T
        uncovered_seconds = float(np.maximum(steps.cumsum()[:-1], 0) @ np.diff(times))
        totals[day] = {"rostered_hours": rostered_seconds / HOUR, "uncovered_hours": uncovered_seconds / HOUR}
    return totals
