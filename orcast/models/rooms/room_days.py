"""Reconstructs historical room-days: the schedule as of any time, and the actual end time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.charts.history import History, PastCase
from orcast.charts.room_moves import find_room_move
from orcast.common.arrays import FloatArray
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.models.rooms.calibration import FORECAST_LEAD_SECONDS, WorkingDay
from orcast.models.rooms.day_start import DayStartEstimator
from orcast.models.rooms.sampling import SAMPLE_LEVELS, expand_quantiles
from orcast.models.rooms.schedule_changes import get_assignment_time, iter_assignments
from orcast.models.rooms.site_parameters import REFILL_MINUTES, Quantiles, compute_quantiles, is_booked_in_advance

# Training has no site settings, so these approximate the engine's. An idle room's schedule expires after the timeout,
# but a started schedule is retained until at least the retention time after the day's start.
_NO_SHOW_TIMEOUT_SECONDS = 2 * HOUR
_STARTED_SCHEDULE_RETENTION_SECONDS = 11 * HOUR
# A larger overlap means that one of the cases has the wrong room or time.
_MAX_OVERLAP_SECONDS = HOUR
# Tail samples of remaining time, as multiples of elapsed time: exponential with mean 0.25.
_TAIL_REMAINING_FACTORS = -np.log1p(-SAMPLE_LEVELS[50::100]) / 4


@dataclass(frozen=True, slots=True)
class _HistoricalCase:
    quantiles: Quantiles
    due_time: float
    scheduled_start: float | None
    as_of: float = 0.0
    moved_at: float | None = None
    has_original_start: bool = False


class _ScheduleEntry(NamedTuple):
    """A case that is on the schedule in [`added_at`, `removed_at`)."""

    case: _HistoricalCase
    added_at: float
    removed_at: float


class CompletedCase(NamedTuple):
    """The times of a completed case, including when it was added to its room's schedule."""

    added_at: float
    start: float
    stop: float


@dataclass(frozen=True, slots=True)
class HistoricalSchedule:
    """A room's schedule as of a past time. It implements `ScheduleView`."""

    room: str
    running: _HistoricalCase | None
    waiting: list[_HistoricalCase]
    first_start: float | None
    start_time: float
    free_since: float | None
    is_closed: bool = False
    surgeon_ready_times: Mapping[int, FloatArray] = field(default_factory=dict)


def compute_day_end(cases: Iterable[CompletedCase], timestamp: float) -> float:
    """Return the first time from `timestamp` at which no case remains and none is added within `REFILL_MINUTES`."""
    end = -math.inf
    for case in sorted(cases):
        if case.added_at > max(timestamp, end + REFILL_MINUTES * MINUTE):
            break
        end = max(end, case.stop)
    return max(end, timestamp)


@dataclass(frozen=True, slots=True)
class HistoricalRoomDay:
    """One room's day. `completed_cases` are in start order, and `estimates` are their preoperative quantiles."""

    day: WorkingDay
    room: str
    completed_cases: list[CompletedCase]
    estimates: list[Quantiles]
    schedule_entries: list[_ScheduleEntry]
    is_booked_in_advance: bool
    site_has_schedule: bool

    def invert_advance_booking(self) -> "HistoricalRoomDay":
        """Return this day without advance bookings if it had them, or else with all its cases booked in advance."""
        if self.is_booked_in_advance:
            completed_cases = [case._replace(added_at=case.start) for case in self.completed_cases]
            return replace(self, completed_cases=completed_cases, schedule_entries=[], is_booked_in_advance=False)
        first_start = self.completed_cases[0].start
        previous_day_time = first_start - DAY
        completed_cases = [case._replace(added_at=previous_day_time) for case in self.completed_cases]
        schedule_entries = [
            _ScheduleEntry(
                _HistoricalCase(estimate, due_time=first_start, scheduled_start=first_start),
                added_at=previous_day_time,
                removed_at=case.start,
            )
            for case, estimate in zip(self.completed_cases, self.estimates, strict=True)
        ]
        return replace(
            self, completed_cases=completed_cases, schedule_entries=schedule_entries, is_booked_in_advance=True
        )

    def iter_schedules(
        self, first_timestamp: float, interval_seconds: float
    ) -> Iterator[tuple[float, HistoricalSchedule]]:
        """Yield (timestamp, schedule) every `interval_seconds`, wherever the engine would forecast the room."""
        for timestamp in np.arange(first_timestamp, self.day.day_start + DAY, interval_seconds).tolist():
            if schedule := self._build_schedule(timestamp):
                yield timestamp, schedule

    def _build_schedule(self, timestamp: float) -> HistoricalSchedule | None:
        waiting = [entry.case for entry in self.schedule_entries if entry.added_at <= timestamp < entry.removed_at]
        waiting.sort(key=lambda case: (case.scheduled_start is None, case.due_time))
        started_cases = [case for case in self.completed_cases if case.start <= timestamp]
        if not started_cases:
            if not waiting or not -FORECAST_LEAD_SECONDS <= timestamp - waiting[0].due_time <= _NO_SHOW_TIMEOUT_SECONDS:
                return None
            return HistoricalSchedule(self.room, None, waiting, None, waiting[0].due_time, None)
        first_start = started_cases[0].start
        latest = started_cases[-1]
        if latest.stop > timestamp:
            remaining = _estimate_remaining_quantiles(self.estimates[len(started_cases) - 1], timestamp - latest.start)
            running = _HistoricalCase(remaining, due_time=latest.start, scheduled_start=None, as_of=timestamp)
            return HistoricalSchedule(self.room, running, waiting, first_start, first_start, None)
        if waiting:
            no_show_time = max(latest.stop, waiting[0].due_time) + _NO_SHOW_TIMEOUT_SECONDS
            expiry_time = max(no_show_time, self.day.day_start + _STARTED_SCHEDULE_RETENTION_SECONDS)
        else:
            expiry_time = latest.stop if self.is_booked_in_advance else latest.stop + REFILL_MINUTES * MINUTE
        if timestamp >= expiry_time:
            return None
        return HistoricalSchedule(self.room, None, waiting, first_start, first_start, latest.stop)


def _estimate_remaining_quantiles(estimate: Quantiles, elapsed_seconds: float) -> Quantiles:
    """Condition `estimate` on `elapsed_seconds`, as a substitute for the intraoperative forecast."""
    remaining = expand_quantiles(estimate) - elapsed_seconds
    samples = np.concatenate((remaining[remaining > 0], _TAIL_REMAINING_FACTORS * elapsed_seconds))
    return compute_quantiles(samples / MINUTE)


def build_room_days(
    site: str,
    cases: Sequence[PastCase],
    history: History,
    estimates: Mapping[str, Quantiles],
    day_starts: DayStartEstimator,
) -> list[HistoricalRoomDay]:
    """Return the room-days of `site`, except those with an uncertain end time. `estimates` is keyed by case id."""
    # The estimate for cases that never took place.
    default_estimate = compute_quantiles([case.minutes for case in cases])
    by_day: dict[tuple[str, float], list[PastCase]] = defaultdict(list)
    for case in cases:
        by_day[case.booking.room or "", day_starts.estimate_day_start(case.start)].append(case)

    schedule_entries: dict[tuple[str, float], list[_ScheduleEntry]] = defaultdict(list)
    charts = [(case.chart, case.start) for case in cases] + [(chart, math.inf) for chart in history.unstarted_charts]
    for chart, start in charts:
        for assignment in iter_assignments(chart, site, start):
            historical_case = _HistoricalCase(
                estimates.get(chart.case_id, default_estimate), assignment.due_time, assignment.scheduled_start
            )
            if move := find_room_move(chart, assignment.added_at):
                historical_case = replace(
                    historical_case, moved_at=move.moved_at, has_original_start=move.has_original_start
                )
            schedule_entries[assignment.room, day_starts.estimate_day_start(assignment.reference_time)].append(
                _ScheduleEntry(historical_case, assignment.added_at, assignment.removed_at)
            )

    incomplete_days = set(_iter_unfinished_days(site, history.unfinished_charts, history.span.start, day_starts))
    # The last day may be truncated, so it is excluded.
    last_day = day_starts.estimate_day_start(cases[-1].start)
    has_schedule = 2 * sum(case.booking.scheduled_start is not None for case in cases) > len(cases)
    days = []
    for (room, day_start), day_cases in by_day.items():
        if day_start == last_day or (room, day_start) in incomplete_days or _has_overlap(day_cases):
            continue
        room_day = HistoricalRoomDay(
            day=WorkingDay(site, day_start, day_starts.compute_weekday(day_start)),
            room=room,
            completed_cases=[CompletedCase(get_assignment_time(case), case.start, case.stop) for case in day_cases],
            estimates=[estimates.get(case.chart.case_id, default_estimate) for case in day_cases],
            schedule_entries=schedule_entries[room, day_start],
            is_booked_in_advance=any(_is_case_booked_in_advance(case) for case in day_cases),
            site_has_schedule=has_schedule,
        )
        days.append(room_day)
    return days


def _is_case_booked_in_advance(case: PastCase) -> bool:
    return is_booked_in_advance(
        get_assignment_time(case), case.start, is_scheduled=case.booking.scheduled_start is not None
    )


def _iter_unfinished_days(
    site: str, charts: Iterable[Chart], start_milestone: str, day_starts: DayStartEstimator
) -> Iterator[tuple[str, float]]:
    for chart in charts:
        booking = chart.get_booking(END_OF_TIME)
        if booking and booking.site == site and booking.room:
            yield (
                booking.room,
                day_starts.estimate_day_start(chart.get_milestones(END_OF_TIME)[start_milestone].occurred_time),
            )


def _has_overlap(cases: Sequence[PastCase]) -> bool:
    return any(
        previous_case.stop - next_case.start > _MAX_OVERLAP_SECONDS for previous_case, next_case in pairwise(cases)
    )
