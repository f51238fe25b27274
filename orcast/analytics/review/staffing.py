"""The cost-minimising number of rooms to staff after each shift end on each weekday, and its estimated savings.

An idle staffed hour costs 1, and an unstaffed hour of work costs the site's `overtime_cost`. Room counts are fitted on
the earlier weeks and evaluated on a holdout of the later ones. The field names of `StaffingLevel`, `StaffingSavings`
and `StaffingRecommendation` are keys of review.json.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from statistics import median_high
from typing import NamedTuple

import numpy as np

from orcast.analytics.review.cases import RoomDay
from orcast.analytics.review.estimators import SampleEstimate, estimate_mean
from orcast.common.arrays import FloatArray
from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import WEEKDAYS, Site
from orcast.optimization.staffing import build_staffing_intervals

MIN_WEEKS_FOR_HOLDOUT = 4
_HOLDOUT_FRACTION = 0.25
_STEP_SECONDS = 5 * MINUTE


class StaffingInterval(NamedTuple):
    """The interval from one shift end to the next on one `weekday`, where Monday is 0."""

    weekday: int
    start: time
    end: time


class StaffingLevel(NamedTuple):
    """The number of `rooms` to staff from `begins` to `until`, fitted on a sample of `days` days.

    If `begins` is None, the level starts at opening, and `rooms` is the median number that open.
    """

    weekday: str
    begins: time | None
    until: time
    rooms: int
    days: int


class StaffingSavings(NamedTuple):
    """The savings on the holdout weeks, in paid hours per week.

    Attributes:
        first_day: The first day of the holdout.
        weeks: The number of holdout weeks.
        against_none_late: The savings relative to staffing no room after the first shift end.
        against_all_late: The savings relative to staffing every open room until the last shift end.
    """

    first_day: date
    weeks: int
    against_none_late: SampleEstimate | None
    against_all_late: SampleEstimate | None


class StaffingRecommendation(NamedTuple):
    """The staffing levels in `needs`, and their `savings`, which is None if there is no holdout."""

    overtime_cost: float
    needs: list[StaffingLevel]
    savings: StaffingSavings | None


@dataclass(frozen=True)
class _Demand:
    """The number of busy rooms at each time step of one day's interval, and the number that opened that day."""

    day: date
    interval: StaffingInterval
    busy_counts: FloatArray
    opened_count: int

    def compute_cost(self, staffed_count: int, overtime_cost: float) -> float:
        idle = np.maximum(staffed_count - self.busy_counts, 0).sum()
        overtime = np.maximum(self.busy_counts - staffed_count, 0).sum()
        return float(idle + overtime_cost * overtime) * _STEP_SECONDS / HOUR


def get_week_start(day: date) -> date:
    return day - timedelta(days=day.weekday())


def recommend_staffing(days: Iterable[RoomDay], site: Site, opening: time) -> StaffingRecommendation:
    """Fit staffing levels to one site's room-days. `opening` is the time at which its rooms usually open."""
    demands = _compute_demands(days, site, opening)
    weeks = sorted({get_week_start(demand.day) for demand in demands})
    holdout_weeks = weeks[-round(_HOLDOUT_FRACTION * len(weeks)) :] if len(weeks) >= MIN_WEEKS_FOR_HOLDOUT else []
    demands_by_interval: dict[StaffingInterval, list[_Demand]] = defaultdict(list)
    for demand in demands:
        if get_week_start(demand.day) not in holdout_weeks:
            demands_by_interval[demand.interval].append(demand)

    overtime_cost = site.advice.overtime_cost
    room_counts = {
        interval: _find_optimal_room_count(interval_demands, overtime_cost)
        for interval, interval_demands in demands_by_interval.items()
    }
    holdout_demands = [
        demand for demand in demands if get_week_start(demand.day) in holdout_weeks and demand.interval in room_counts
    ]
    if not holdout_demands:
        return StaffingRecommendation(
            overtime_cost, _build_staffing_levels(demands_by_interval, room_counts), savings=None
        )
    days_per_week = len({demand.day for demand in demands}) / len(weeks)
    return StaffingRecommendation(
        overtime_cost,
        _build_staffing_levels(demands_by_interval, room_counts),
        _estimate_savings(holdout_demands, room_counts, overtime_cost, days_per_week),
    )


def _find_optimal_room_count(demands: Sequence[_Demand], overtime_cost: float) -> int:
    max_room_count = int(max(demand.busy_counts.max() for demand in demands))
    return min(
        range(max_room_count + 1),
        key=lambda staffed_count: sum(demand.compute_cost(staffed_count, overtime_cost) for demand in demands),
    )


def _compute_demands(days: Iterable[RoomDay], site: Site, opening: time) -> list[_Demand]:
    by_date: dict[date, list[RoomDay]] = defaultdict(list)
    for room_day in days:
        by_date[room_day.day].append(room_day)

    demands = []
    for day, rooms in sorted(by_date.items()):
        opening_time = site.to_timestamp(day, opening)
        shift_ends = site.get_shift_ends_between(None, opening_time, site.get_day_end(opening_time))
        if not shift_ends:
            continue
        busy_ranges = [busy_range for room in rooms for busy_range in room.list_busy_ranges(include_turnovers=True)]
        opened_count = sum(room.cases[0].room_in_time < shift_ends[0] for room in rooms)
        for start, end in build_staffing_intervals(shift_ends):
            timestamps = np.arange(start + _STEP_SECONDS / 2, end, _STEP_SECONDS)
            busy_counts = np.zeros(len(timestamps))
            for busy_range in busy_ranges:
                busy_counts += (busy_range.start <= timestamps) & (timestamps < busy_range.end)
            if len(timestamps):
                interval = StaffingInterval(
                    day.weekday(), site.to_local_datetime(start).time(), site.to_local_datetime(end).time()
                )
                demands.append(_Demand(day, interval, busy_counts, opened_count))
    return demands


def _build_staffing_levels(
    demands_by_interval: dict[StaffingInterval, list[_Demand]], room_counts: dict[StaffingInterval, int]
) -> list[StaffingLevel]:
    levels: list[StaffingLevel] = []
    for interval, interval_demands in sorted(demands_by_interval.items()):
        weekday = WEEKDAYS[interval.weekday]
        if not levels or levels[-1].weekday != weekday:
            levels.append(
                StaffingLevel(
                    weekday,
                    None,
                    interval.start,
                    median_high(demand.opened_count for demand in interval_demands),
                    len(interval_demands),
                )
            )
        levels.append(
            StaffingLevel(weekday, interval.start, interval.end, room_counts[interval], len(interval_demands))
        )
    return levels


def _estimate_savings(
    holdout_demands: Sequence[_Demand],
    room_counts: dict[StaffingInterval, int],
    overtime_cost: float,
    days_per_week: float,
) -> StaffingSavings:
    """Estimate weekly savings from daily ones scaled by `days_per_week`, as days give a larger sample than weeks."""
    savings_vs_no_rooms: dict[date, float] = defaultdict(float)
    savings_vs_all_rooms: dict[date, float] = defaultdict(float)
    last_end_by_day = {demand.day: demand.interval.end for demand in holdout_demands}
    for demand in holdout_demands:
        recommended_cost = demand.compute_cost(room_counts[demand.interval], overtime_cost)
        baseline_count = 0 if demand.interval.end == last_end_by_day[demand.day] else demand.opened_count
        savings_vs_no_rooms[demand.day] += days_per_week * (demand.compute_cost(0, overtime_cost) - recommended_cost)
        savings_vs_all_rooms[demand.day] += days_per_week * (
            demand.compute_cost(baseline_count, overtime_cost) - recommended_cost
        )
    return StaffingSavings(
        first_day=holdout_demands[0].day,
        weeks=len({get_week_start(day) for day in last_end_by_day}),
        against_none_late=estimate_mean(list(savings_vs_no_rooms.values())),
        against_all_late=estimate_mean(list(savings_vs_all_rooms.values())),
    )
