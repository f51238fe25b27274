"""Recommends block hours for each service and weekday, by minimising idle time plus weighted overtime.

This is the newsvendor model of Strum and Dexter: the best allocation is a quantile of the service's workload. A change
is recommended only if a confidence bound on that quantile supports it, on the earlier weeks. The later weeks then give
an unbiased estimate of the saving.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from statistics import median
from typing import Any

import numpy as np
from scipy import stats

from orcast.analytics.blocks.usage import NOON, RoomHistory, compute_overlap_seconds, iter_occupied_ranges
from orcast.analytics.review import estimators
from orcast.analytics.review.cases import TimeRange
from orcast.analytics.review.staffing import get_week_start
from orcast.common.time import HOUR
from orcast.config.sites import WEEKDAYS
from orcast.presentation.text import format_room_label
from orcast.schemas.blocks import Block

MIN_WEEK_COUNT = 8

_TRAINING_FRACTION = 0.75
_MIN_TRAINING_DAYS = 5
# The probability that any recommendation at a site is due to sampling error, shared among its services and weekdays.
_FAMILY_ERROR_RATE = 0.05
_STEP_HOURS = 2.0
_WORKING_DAYS_PER_WEEK = 5

HoursByDate = dict[date, float]


@dataclass(frozen=True)
class _Change:
    """A change to one service's allocation on one weekday. `hours_by_date` is negative for a release."""

    action: str
    hours_by_date: HoursByDate
    room: str | None = None


@dataclass(frozen=True)
class _ServiceDay:
    """One service's allocation and workload on every occurrence of one weekday, in hours."""

    service: str
    weekday: int
    blocks: list[Block]
    allocation: HoursByDate
    workload: HoursByDate

    def apply_change(self, change: _Change) -> "_ServiceDay":
        allocation = {day: hours + change.hours_by_date.get(day, 0.0) for day, hours in self.allocation.items()}
        return replace(self, allocation=allocation)

    def compute_cost(self, day: date, overtime_cost: float) -> float:
        """Return the idle hours plus `overtime_cost` times the overtime hours on `day`."""
        excess_hours = self.workload[day] - self.allocation[day]
        return max(-excess_hours, overtime_cost * excess_hours)


def recommend_allocation(blocks: Sequence[Block], history: RoomHistory) -> dict[str, Any]:
    """Return the `block_allocation` of review.json.

    Returns:
        `changes`, each with its saving a week on the later weeks; their total `saving`; and `services`, with the
        current and the recommended mean hours of each service and weekday. With fewer than `MIN_WEEK_COUNT` weeks,
        there are no changes.
    """
    day_counts = Counter(get_week_start(day) for day in history.working_dates)
    weeks = sorted(day_counts)
    # A saving in a final part week would understate the saving a week.
    if weeks and day_counts[weeks[-1]] < min(median(day_counts.values()), _WORKING_DAYS_PER_WEEK):
        weeks.pop()
    test_weeks = weeks[math.ceil(_TRAINING_FRACTION * len(weeks)) :] if len(weeks) >= MIN_WEEK_COUNT else []
    overtime_cost = history.site.advice.overtime_cost
    service_days = _build_service_days(blocks, history)
    changes = []
    services = []
    total_savings = np.zeros(len(test_weeks))
    for service_day in service_days:
        current = service_day
        training_dates = [day for day in service_day.workload if test_weeks and day < test_weeks[0]]
        error_rate = _FAMILY_ERROR_RATE / len(service_days)
        for change in _select_changes(service_day, training_dates, history, error_rate):
            changed = current.apply_change(change)
            savings = dict.fromkeys(test_weeks, 0.0)
            for day in (day for day in service_day.workload if get_week_start(day) in savings):
                saving = current.compute_cost(day, overtime_cost) - changed.compute_cost(day, overtime_cost)
                savings[get_week_start(day)] += saving
            total_savings += list(savings.values())
            changes.append(
                {
                    "action": change.action,
                    "service": service_day.service,
                    "weekday": WEEKDAYS[service_day.weekday],
                    "room": change.room,
                    "hours": np.mean(list(change.hours_by_date.values())),
                    "saving": estimators.estimate_mean(list(savings.values())),
                }
            )
            current = changed
        services.append(
            {
                "service": service_day.service,
                "weekday": WEEKDAYS[service_day.weekday],
                "allocated_hours": np.mean(list(service_day.allocation.values())),
                "workload_hours": np.mean(list(service_day.workload.values())),
                "recommended_hours": np.mean(list(current.allocation.values())),
            }
        )
    return {
        "week_count": len(weeks),
        "first_test_day": test_weeks[0] if test_weeks else None,
        "test_week_count": len(test_weeks),
        "overtime_cost": overtime_cost,
        "hour_cost": history.site.capacity.hour_cost,
        "currency": history.site.capacity.currency,
        "changes": sorted(changes, key=lambda change: -abs(change["hours"])),
        "saving": estimators.estimate_mean(total_savings.tolist()) if changes else None,
        "services": services,
    }


def _build_service_days(blocks: Sequence[Block], history: RoomHistory) -> list[_ServiceDay]:
    """Group `blocks` by service and weekday. The workload is the service's cases and turnovers in any room."""
    workload: dict[tuple[str, date], float] = defaultdict(float)
    for room_day in history.room_days:
        day_end = room_day.last_room_out_time or 0.0
        for case, case_range in iter_occupied_ranges(room_day):
            if case.room_in_time < day_end and case_range.end > room_day.open_hours.start:
                workload[case.service, room_day.day] += (case_range.end - case_range.start) / HOUR

    blocks_by_key = defaultdict(list)
    for block in blocks:
        if block.service:
            blocks_by_key[block.service, block.weekday].append(block)
    service_days = []
    for (service, weekday), service_blocks in sorted(blocks_by_key.items()):
        allocation = {day: 0.0 for day in history.working_dates if day.weekday() == weekday}
        for block in service_blocks:
            for day, block_range in history.iter_occurrences(block):
                allocation[day] += (block_range.end - block_range.start) / HOUR
        if allocation:
            service_workload = {day: workload[service, day] for day in allocation}
            service_days.append(_ServiceDay(service, weekday, service_blocks, allocation, service_workload))
    return service_days


def _select_changes(
    service_day: _ServiceDay, training_dates: Sequence[date], history: RoomHistory, error_rate: float
) -> Iterator[_Change]:
    """Yield the supported releases, least used block first, or else one supported addition."""
    overtime_cost = history.site.advice.overtime_cost
    current = service_day

    def compute_supported_saving(change: _Change) -> float:
        """Return the training saving of `change`, or 0 if the data does not show that it is an improvement."""
        dates = [day for day in training_dates if day in change.hours_by_date]
        if len(dates) < _MIN_TRAINING_DAYS:
            return 0.0
        excess_hours = [current.workload[day] - current.allocation[day] for day in dates]
        low, high = _compute_quantile_bounds(excess_hours, overtime_cost / (1 + overtime_cost), error_rate)
        # The cost is convex, so a change helps if the best change is more than about half of it.
        half_change = float(np.mean([change.hours_by_date[day] for day in dates])) / 2
        if not (high <= half_change < 0 or low >= half_change > 0):
            return 0.0
        changed = current.apply_change(change)
        return sum(current.compute_cost(day, overtime_cost) - changed.compute_cost(day, overtime_cost) for day in dates)

    for block in sorted(service_day.blocks, key=lambda block: _compute_busy_fraction(block, history, training_dates)):
        release = max(_iter_releases(block, history), key=compute_supported_saving, default=None)
        if release and compute_supported_saving(release) > 0:
            yield release
            current = current.apply_change(release)
    if current is service_day and training_dates:
        max_excess_hours = max(current.workload[day] - current.allocation[day] for day in training_dates)
        additions = (
            _Change(
                f"Give {current.service} {hours:g} more hours on {WEEKDAYS[current.weekday].capitalize()}",
                dict.fromkeys(current.allocation, float(hours)),
            )
            for hours in np.arange(_STEP_HOURS, max_excess_hours + _STEP_HOURS, _STEP_HOURS)
        )
        addition = max(additions, key=compute_supported_saving, default=None)
        if addition and compute_supported_saving(addition) > 0:
            yield addition


def _iter_releases(block: Block, history: RoomHistory) -> Iterator[_Change]:
    """Yield the release of all of `block`, and that of its afternoon if it spans noon."""
    ranges = dict(history.iter_occurrences(block))
    afternoon_ranges = {
        day: TimeRange(noon, block_range.end)
        for day, block_range in ranges.items()
        if block_range.start + _STEP_HOURS * HOUR <= (noon := history.site.to_timestamp(day, NOON)) < block_range.end
    }
    if block.start and block.start >= NOON:
        period = "afternoon"
    else:
        period = "morning" if block.end and block.end <= NOON else "block"
    for period_name, released_ranges in ((period, ranges), ("afternoon", afternoon_ranges)):
        if released_ranges:
            yield _build_release(block, period_name, released_ranges)


def _build_release(block: Block, period_name: str, ranges: Mapping[date, TimeRange]) -> _Change:
    weekday = WEEKDAYS[block.weekday].capitalize()
    room_label = format_room_label(block.room)
    return _Change(
        f"Release {block.service}'s {weekday} {period_name} in {room_label}",
        {day: (block_range.start - block_range.end) / HOUR for day, block_range in ranges.items()},
        block.room,
    )


def _compute_busy_fraction(block: Block, history: RoomHistory, dates: Sequence[date]) -> float:
    """Return the fraction of `block` on `dates` in which its room was occupied, by any service."""
    busy_seconds = allocated_seconds = 0.0
    for day in dates:
        if block_range := history.get_block_range(block, day):
            occupied = (case_range for _, case_range in iter_occupied_ranges(history.get_room_day(block.room, day)))
            busy_seconds += compute_overlap_seconds(occupied, block_range)
            allocated_seconds += block_range.end - block_range.start
    return busy_seconds / (allocated_seconds or 1.0)


def _compute_quantile_bounds(values: Sequence[float], level: float, error_rate: float) -> tuple[float, float]:
    """Return confidence bounds on the quantile `level` of normally distributed `values`, each with `error_rate`."""
    count = len(values)
    factors = stats.nct.ppf([error_rate, 1 - error_rate], count - 1, stats.norm.ppf(level) * math.sqrt(count))
    low, high = np.mean(values) + factors * np.std(values, ddof=1) / math.sqrt(count)
    return float(low), float(high)
