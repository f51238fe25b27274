"""Estimates a site's rates of same-day schedule changes: cancellations, add-ons and moves between rooms."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Literal, NamedTuple

import numpy as np

from orcast.charts.chart import Chart
from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.models.rooms.site_parameters import (
    DEFAULT_CANCELLATION_RATE,
    LEAD_HOURS,
    MIN_SAMPLE_COUNT,
    REFILL_MINUTES,
    SCHEDULE_HOURS,
    FittedParameters,
    SiteParameters,
    compute_quantiles,
)

RoomDayCases = Sequence[Sequence[PastCase]]
Disposition = Literal["done", "cancelled", "moved"]


class RoomAssignment(NamedTuple):
    """An interval in which a case was on one room's schedule for one day.

    `removed_at` is the case's start if it took place in that room.
    """

    room: str
    due_time: float
    scheduled_start: float | None
    added_at: float
    removed_at: float
    disposition: Disposition

    @property
    def reference_time(self) -> float:
        """A time on the day of this schedule: the due time, or the removal time for an unscheduled case."""
        return self.removed_at if self.scheduled_start is None and self.removed_at < math.inf else self.due_time


def iter_assignments(chart: Chart, site: str, start: float) -> Iterator[RoomAssignment]:
    """Yield the case's assignments at `site`, in order. `start` is infinity for a case that never started."""
    assignment = None
    for entry in chart.get_state_entries():
        booking = entry.booking
        if booking is None or entry.documented_time > start:
            continue
        is_listed = booking.site == site and not booking.cancelled and not entry.is_retracted
        room = booking.room if is_listed else None
        scheduled_start = booking.scheduled_start.timestamp() if booking.scheduled_start else None
        due_time = entry.documented_time if scheduled_start is None else scheduled_start
        if assignment:
            is_rescheduled = scheduled_start is not None and abs(due_time - assignment.due_time) > DAY / 2
            if not room or is_rescheduled:
                yield assignment._replace(removed_at=entry.documented_time, disposition="cancelled")
                assignment = None
            elif room != assignment.room:
                yield assignment._replace(removed_at=entry.documented_time, disposition="moved")
                assignment = None
        if room and not assignment:
            disposition: Disposition = "done" if start < math.inf else "cancelled"
            assignment = RoomAssignment(
                room,
                due_time,
                scheduled_start,
                added_at=entry.documented_time,
                removed_at=start,
                disposition=disposition,
            )
    if assignment:
        yield assignment


def estimate_cancellation_rates(
    site: str, cases: Sequence[PastCase], unstarted_charts: Sequence[Chart]
) -> tuple[float, ...]:
    """Return, for each of `LEAD_HOURS`, the fraction of booked cases that were cancelled, postponed or no-shows."""
    assignments = [assignment for case in cases for assignment in iter_assignments(case.chart, site, case.start)]
    # Exclude bookings due outside the data's time range, whose outcome is unknown.
    for chart in unstarted_charts:
        assignments += [
            assignment
            for assignment in iter_assignments(chart, site, math.inf)
            if cases[0].start < assignment.due_time < cases[-1].start
        ]
    rates = []
    for lead_hours in LEAD_HOURS:
        dispositions = [
            assignment.disposition
            for assignment in assignments
            if assignment.added_at <= assignment.due_time - lead_hours * HOUR < assignment.removed_at
        ]
        # Shrink towards the default rate.
        rates.append(
            (dispositions.count("cancelled") + DEFAULT_CANCELLATION_RATE * MIN_SAMPLE_COUNT)
            / (len(dispositions) + MIN_SAMPLE_COUNT)
        )
    return _round_to_tuple(np.array(rates))


def estimate_add_on_parameters(room_days: RoomDayCases) -> FittedParameters:
    """Estimate the hourly rates and the durations of add-ons and refills."""
    add_on_counts = np.zeros(SCHEDULE_HOURS)
    hours_worked = np.zeros(SCHEDULE_HOURS)
    refill_counts = np.zeros(SCHEDULE_HOURS)
    exhaustion_counts = np.zeros(SCHEDULE_HOURS)
    add_on_minutes = []
    refill_minutes = []
    for cases in room_days:
        schedule_start = cases[0].start
        schedule_end = cases[0].stop
        for previous_case, case in sorted(pairwise(cases), key=lambda pair: get_assignment_time(pair[1])):
            added_at = get_assignment_time(case)
            if added_at > schedule_end + REFILL_MINUTES * MINUTE:
                break
            minutes = max(case.stop - previous_case.stop, 0.0) / MINUTE
            if added_at > schedule_end:
                refill_counts[_get_hour_index(schedule_end, schedule_start)] += 1
                exhaustion_counts[_get_hour_index(schedule_end, schedule_start)] += 1
                refill_minutes.append(minutes)
            elif added_at > schedule_start:
                add_on_counts[_get_hour_index(added_at, schedule_start)] += 1
                add_on_minutes.append(minutes)
            schedule_end = max(schedule_end, case.stop)
        hours_worked += np.clip((schedule_end - schedule_start) / HOUR - np.arange(SCHEDULE_HOURS), 0, 1)
        exhaustion_counts[_get_hour_index(schedule_end, schedule_start)] += 1
    if add_on_counts.sum() + refill_counts.sum() < MIN_SAMPLE_COUNT:
        return {}
    parameters = FittedParameters(
        add_on_rates=_smooth_hourly_rates(add_on_counts, hours_worked),
        refill_probabilities=_smooth_hourly_rates(refill_counts, exhaustion_counts),
    )
    if len(add_on_minutes) >= MIN_SAMPLE_COUNT:
        parameters["add_on_minutes"] = compute_quantiles(add_on_minutes)
    if len(refill_minutes) >= MIN_SAMPLE_COUNT:
        parameters["refill_minutes"] = compute_quantiles(refill_minutes)
    return parameters


def estimate_move_parameters(room_days: RoomDayCases) -> FittedParameters:
    """Estimate the move probability by the hour in which a case would have ended, and the timing of moves."""
    unmoved_counts = np.zeros(SCHEDULE_HOURS)
    for first_case, *later_cases in room_days:
        for case in later_cases:
            unmoved_counts[_get_hour_index(case.stop, first_case.start)] += 1
    moved_counts = np.zeros(SCHEDULE_HOURS)
    decision_counts = np.zeros(SCHEDULE_HOURS)
    for case, assignment, origin_cases in _iter_moves(room_days):
        schedule_start = origin_cases[0].start
        moved_counts[_get_hour_index(_estimate_unmoved_end_time(case, assignment, origin_cases), schedule_start)] += 1
        decision_counts[_get_hour_index(assignment.removed_at, schedule_start)] += 1
    if moved_counts.sum() < MIN_SAMPLE_COUNT:
        return {}
    later_decision_counts = decision_counts[::-1].cumsum()[::-1]
    return FittedParameters(
        move_probabilities=_smooth_hourly_rates(moved_counts, moved_counts + unmoved_counts),
        remaining_move_fractions=_round_to_tuple(later_decision_counts / decision_counts.sum()),
    )


def _iter_moves(room_days: RoomDayCases) -> Iterator[tuple[PastCase, RoomAssignment, Sequence[PastCase]]]:
    """Yield (case, assignment, the origin room's cases) for each case moved from a schedule in progress."""
    by_room_and_day: dict[tuple[str | None, float], list[Sequence[PastCase]]] = defaultdict(list)
    for cases in room_days:
        for day in {cases[0].start // DAY, cases[-1].stop // DAY}:
            by_room_and_day[cases[0].booking.room, day].append(cases)
    for case in chain.from_iterable(room_days):
        for assignment in iter_assignments(case.chart, case.booking.site, case.start):
            if assignment.disposition != "moved":
                continue
            for origin_cases in by_room_and_day.get((assignment.room, assignment.removed_at // DAY), []):
                if origin_cases[0].start < assignment.removed_at < origin_cases[-1].stop + HOUR:
                    yield case, assignment, origin_cases


def _estimate_unmoved_end_time(case: PastCase, assignment: RoomAssignment, origin_cases: Sequence[PastCase]) -> float:
    """Estimate when `case` would have ended in its origin room, after all cases then on that schedule."""
    first_case, *later_cases = origin_cases
    preceding_cases = [
        first_case,
        *(other for other in later_cases if get_assignment_time(other) < assignment.removed_at),
    ]
    free_time = max(other.stop for other in preceding_cases)
    return free_time + (SiteParameters().get_median_turnover(assignment.room) + case.minutes) * MINUTE


def get_assignment_time(case: PastCase) -> float:
    """Return when `case` was assigned to the room in which it took place."""
    return max(
        (assignment.added_at for assignment in iter_assignments(case.chart, case.booking.site, case.start)),
        default=case.start,
    )


def _get_hour_index(timestamp: float, schedule_start: float) -> int:
    return min(max(int((timestamp - schedule_start) // HOUR), 0), SCHEDULE_HOURS - 1)


def _smooth_hourly_rates(events: FloatArray, exposure: FloatArray) -> tuple[float, ...]:
    """Return `events` / `exposure` per hour, shrunk towards the adjacent hours and towards zero."""
    window = np.ones(3)
    window_events = np.convolve(events, window, "same")
    window_exposure = np.convolve(exposure, window, "same")
    window_rates = window_events / (window_exposure + MIN_SAMPLE_COUNT / 4)
    return _round_to_tuple((events + window_rates * MIN_SAMPLE_COUNT) / (exposure + MIN_SAMPLE_COUNT))


def _round_to_tuple(rates: FloatArray) -> tuple[float, ...]:
    return tuple(rates.round(4).tolist())
