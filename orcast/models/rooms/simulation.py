"""Monte Carlo simulation of a room's schedule: the running case, then a turnover and a duration per waiting case."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from orcast.common.arrays import BoolArray, FloatArray, IndexArray
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.sites import AdviceSettings
from orcast.models.rooms.sampling import (
    MEDIAN_SAMPLE_INDEX,
    SAMPLE_COUNT,
    SAMPLE_LEVELS,
    SLOT_COUNT,
    build_permutations,
    expand_quantile_rows,
    expand_quantiles,
)
from orcast.models.rooms.site_parameters import LEAD_HOURS, SAME_DAY_SECONDS, SCHEDULE_HOURS, SiteParameters

# The running case uses the first slot, and add-ons use the last ones.
_ADD_ON_SLOTS = 2
_WAITING_SLOTS = SLOT_COUNT - 1 - _ADD_ON_SLOTS
# Twenty extra samples for an overdue case, as multiples of its wait so far: exponential with mean 0.5.
_TAIL_WAIT_FACTORS = -np.log1p(-SAMPLE_LEVELS[25::50]) / 2
_MIN_WAIT_SECONDS = 10 * MINUTE
# If an empty room has waited this long for a moved case, its patient was not called early after all.
_CALL_TIMEOUT_SECONDS = HOUR
_DEFAULT_NOTICE_SECONDS = AdviceSettings().notice_minutes * MINUTE

# A waiting case's quantiles are constant between ticks, and a running case's are expanded several times per tick.
_expand_quantiles_cached = lru_cache(maxsize=4096)(expand_quantiles)


class ScheduledCase(Protocol):
    """A case on a schedule.

    Attributes:
        quantiles: The remaining minutes at `as_of` for a running case, or the total minutes for a waiting case.
        as_of: The time of the forecast, in seconds since the epoch.
        scheduled_start: The scheduled start, or None for an unscheduled case.
        due_time: The scheduled start, or else the booking time.
        moved_at: When the booking changed room, if it did.
        has_original_start: Whether a moved case kept its scheduled start.
    """

    @property
    def quantiles(self) -> tuple[float, ...]: ...
    @property
    def as_of(self) -> float: ...
    @property
    def scheduled_start(self) -> float | None: ...
    @property
    def due_time(self) -> float: ...
    @property
    def moved_at(self) -> float | None: ...
    @property
    def has_original_start(self) -> bool: ...


class ScheduleView(Protocol):
    """The read-only view of a room's schedule, implemented by the engine and by `HistoricalSchedule`.

    Attributes:
        room: The room's name.
        running: The running case, if any.
        waiting: The waiting cases, in order.
        first_start: The actual start of the day's first case, if it has started.
        start_time: The actual or expected start of the day's first case.
        free_since: When the last case ended, if the room is between cases.
        is_closed: Whether the room accepts no more cases.
        surgeon_ready_times: By index in `waiting`, samples of when the surgeon arrives from another room.
    """

    @property
    def room(self) -> str: ...
    @property
    def running(self) -> ScheduledCase | None: ...
    @property
    def waiting(self) -> Sequence[ScheduledCase]: ...
    @property
    def first_start(self) -> float | None: ...
    @property
    def start_time(self) -> float: ...
    @property
    def free_since(self) -> float | None: ...
    @property
    def is_closed(self) -> bool: ...
    @property
    def surgeon_ready_times(self) -> Mapping[int, FloatArray]: ...


class RoomTick(NamedTuple):
    """A time in seconds since the epoch, and the status of the room's running case at that time."""

    timestamp: float
    running: ScheduledCase | None


class CaseTiming(NamedTuple):
    """A waiting case's start and end in each sample if it takes place, and the samples in which it is removed."""

    start_times: FloatArray
    end_times: FloatArray
    is_removed: BoolArray

    def select_tick(self, row: int) -> "CaseTiming":
        """Return one tick's samples, from a timing that has a row for each tick."""
        return CaseTiming(self.start_times[row], self.end_times[row], self.is_removed[row])


class SimulationResult(NamedTuple):
    """Sorted samples of the end time of the day, of the booked cases and of the running case, with case timings.

    Every array has a row for each tick.
    """

    end_times: FloatArray
    booked_end_times: FloatArray
    running_end_times: FloatArray
    timings: Sequence[CaseTiming]


def get_slot(index: int) -> int:
    """Return the row of the sample tables for the waiting case at `index`."""
    return 1 + index % _WAITING_SLOTS


class RoomSimulator:
    """Simulates schedules under one site's parameters. Its sample tables are in seconds, with a row per slot."""

    def __init__(self, site_parameters: SiteParameters, notice_seconds: float = _DEFAULT_NOTICE_SECONDS) -> None:
        self._notice_seconds = notice_seconds
        self._site_parameters = site_parameters
        self._permutations = permutations = build_permutations(site_parameters.correlation)
        self._turnovers = expand_quantiles(site_parameters.turnover)[permutations.turnovers]
        self._first_delays = expand_quantiles(site_parameters.first_delay)[permutations.delays]
        self._later_delays = expand_quantiles(site_parameters.later_delay)[permutations.delays]
        self._unscheduled_waits = expand_quantiles(site_parameters.unscheduled_wait)[permutations.delays]
        self._add_on_seconds = expand_quantiles(site_parameters.add_on_minutes)[permutations.durations[-_ADD_ON_SLOTS:]]
        self._refill_seconds = expand_quantiles(site_parameters.refill_minutes)[permutations.durations[-_ADD_ON_SLOTS:]]
        self._uniform_samples = SAMPLE_LEVELS[permutations.uniforms]
        self._has_add_ons = any(site_parameters.add_on_rates) or any(site_parameters.refill_probabilities)
        self._has_refills = any(site_parameters.refill_probabilities)
        self._has_moves = any(site_parameters.move_probabilities)
        # Probabilities indexed by minutes since the schedule's start.
        self._no_add_on_probabilities = np.exp(-_interpolate_by_minute(np.cumsum((0.0, *site_parameters.add_on_rates))))
        self._no_refill_probabilities = 1 - _interpolate_by_minute(site_parameters.refill_probabilities, first_hour=0.5)
        self._move_probabilities = _interpolate_by_minute(site_parameters.move_probabilities, first_hour=0.5)
        self._remaining_move_fractions = _interpolate_by_minute(site_parameters.remaining_move_fractions)

    def simulate_timings(self, schedule: ScheduleView, timestamp: float) -> list[CaseTiming]:
        """Return the times of each waiting case, simulated from `timestamp` in seconds since the epoch."""
        ticks, timestamps = [RoomTick(timestamp, schedule.running)], np.array([[timestamp]])
        running_end_times = _sample_running_end_times(ticks, timestamps)
        timings, _ = self._simulate_waiting_cases(schedule, ticks, timestamps, running_end_times)
        return [timing.select_tick(0) for timing in timings]

    def simulate_ticks(self, schedule: ScheduleView, ticks: Sequence[RoomTick]) -> SimulationResult:
        """Simulate the rest of a room's day from each of `ticks`, which costs much less per tick than one at a time.

        Args:
            schedule: The room's cases, which must be the same at every tick.
            ticks: The times to simulate from. Each has a running case if and only if `schedule` has.

        Returns:
            For each tick, a row of `SAMPLE_COUNT` samples of each time, in seconds since the epoch.
        """
        timestamps = np.array([[tick.timestamp] for tick in ticks])
        running_end_times = _sample_running_end_times(ticks, timestamps)
        timings, free_times = self._simulate_waiting_cases(schedule, ticks, timestamps, running_end_times)
        if not schedule.running:
            free_times = np.maximum(free_times, timestamps)
        booked_end_times = np.sort(free_times) if schedule.waiting else running_end_times
        if schedule.is_closed or not self._has_add_ons:
            return SimulationResult(booked_end_times, booked_end_times, running_end_times, timings)
        end_times = self._simulate_add_ons(free_times, timestamps, schedule.start_time)
        end_times.sort()
        return SimulationResult(end_times, booked_end_times, running_end_times, timings)

    def _simulate_waiting_cases(
        self, schedule: ScheduleView, ticks: Sequence[RoomTick], timestamps: FloatArray, running_end_times: FloatArray
    ) -> tuple[list[CaseTiming], FloatArray]:
        """Return each waiting case's timing, and when the room is free after them. `timestamps` is a column."""
        free_times = self._permute_free_times(running_end_times, schedule, timestamps)
        timings = []
        for index, case in enumerate(schedule.waiting):
            slot = get_slot(index)
            start_times = free_times + self.sample_turnovers(schedule.room, slot)
            np.maximum(start_times, self._sample_ready_times(schedule, index, ticks), out=start_times)
            removal_probabilities = np.array(
                [[self._get_cancellation_probability(case, tick.timestamp)] for tick in ticks]
            )
            if index == 0 and not schedule.running:
                sorted_start_times = np.sort(start_times)
                for row, tick in enumerate(ticks):
                    start_times[row], removal_probabilities[row] = self._condition_on_not_started(
                        sorted_start_times[row], removal_probabilities.item(row), tick.timestamp, slot
                    )
            np.maximum(start_times, timestamps, out=start_times)
            if index in schedule.surgeon_ready_times:
                np.maximum(start_times, schedule.surgeon_ready_times[index], out=start_times)
            end_times = start_times + self.sample_durations(case.quantiles, slot)
            if self._has_moves:
                move_probabilities = self._compute_move_probabilities(end_times, timestamps, schedule.start_time)
                removal_probabilities = removal_probabilities + (1 - removal_probabilities) * move_probabilities
            is_removed = self._uniform_samples[slot] < removal_probabilities
            timings.append(CaseTiming(start_times, end_times, is_removed))
            free_times = np.where(is_removed, free_times, end_times)
        return timings, free_times

    def find_call_time(self, schedule: ScheduleView, index: int, timestamp: float) -> float | None:
        """Return when the waiting case at `index` is ready if its patient is called at once, and None otherwise.

        That applies to a case that was moved into a schedule in progress and kept its scheduled start, since that start
        referred to the previous room.
        """
        case = schedule.waiting[index]
        if not (case.has_original_start and case.moved_at and case.moved_at >= (schedule.first_start or math.inf)):
            return None
        call_time = case.moved_at + self._notice_seconds
        if index == 0 and not schedule.running:
            waited_seconds = timestamp - max(call_time, schedule.free_since or call_time)
            if waited_seconds > _CALL_TIMEOUT_SECONDS:
                return None
        return call_time

    def _sample_ready_times(self, schedule: ScheduleView, index: int, ticks: Sequence[RoomTick]) -> FloatArray:
        case = schedule.waiting[index]
        delays = self._select_delays(case, is_first_case=index == 0 and not schedule.first_start)
        ready_times: FloatArray = case.due_time + delays[get_slot(index)]
        if not case.moved_at:
            return ready_times
        call_times = np.array([[self.find_call_time(schedule, index, tick.timestamp) or 0.0] for tick in ticks])
        return np.where(call_times, call_times, ready_times)

    def sample_turnovers(self, room: str, slot: int) -> FloatArray:
        seconds: FloatArray = (
            self._turnovers[slot] + self._site_parameters.room_turnover_offsets.get(room, 0.0) * MINUTE
        )
        return seconds

    def sample_durations(self, quantiles: tuple[float, ...], slot: int) -> FloatArray:
        seconds: FloatArray = _expand_quantiles_cached(quantiles).take(self._permutations.durations[slot])
        return seconds

    def sample_first_delays(self, slot: int) -> FloatArray:
        seconds: FloatArray = self._first_delays[slot]
        return seconds

    def sample_later_delays(self, slot: int) -> FloatArray:
        seconds: FloatArray = self._later_delays[slot]
        return seconds

    def condition_start_times(self, start_times: FloatArray, timestamp: float, slot: int) -> FloatArray:
        """Return samples of `start_times`, conditional on the case not having started by `timestamp`."""
        future_start_times, _ = self._condition_on_not_started(np.sort(start_times), 0.0, timestamp, slot)
        return future_start_times

    def sample_first_free_times(self, schedule: ScheduleView, timestamp: float) -> FloatArray:
        """Return when the room is free for the first waiting case; a day before `timestamp` if it has had no case."""
        timestamps = np.array([[timestamp]])
        running_end_times = _sample_running_end_times([RoomTick(timestamp, schedule.running)], timestamps)
        free_times: FloatArray = self._permute_free_times(running_end_times, schedule, timestamps)[0]
        return free_times

    def _permute_free_times(
        self, running_end_times: FloatArray, schedule: ScheduleView, timestamps: FloatArray
    ) -> FloatArray:
        if schedule.running is None:
            return np.full(running_end_times.shape, schedule.free_since or timestamps - DAY)
        return np.asarray(running_end_times.take(self._permutations.durations[0], axis=1))

    def _select_delays(self, case: ScheduledCase, *, is_first_case: bool) -> FloatArray:
        """Return the table of delays from the due time of `case` until it is ready."""
        if case.scheduled_start is None:
            return self._unscheduled_waits
        return self._first_delays if is_first_case else self._later_delays

    def _get_cancellation_probability(self, case: ScheduledCase, timestamp: float) -> float:
        """Return the probability that `case` is cancelled or postponed to another day."""
        hours_ahead = (case.due_time - timestamp) / HOUR
        lead_index = min(bisect_left(LEAD_HOURS, hours_ahead), len(LEAD_HOURS) - 1)
        probability = self._site_parameters.cancellation_rates[lead_index]
        if case.scheduled_start is None and timestamp - case.due_time < SAME_DAY_SECONDS:
            return max(probability, 1 - self._site_parameters.same_day_fraction)
        return probability

    def _condition_on_not_started(
        self, start_times: FloatArray, cancellation_probability: float, timestamp: float, slot: int
    ) -> tuple[FloatArray, float]:
        """Condition the sorted `start_times` and `cancellation_probability` on no start by `timestamp`."""
        future_start_times = start_times[start_times.searchsorted(timestamp, side="right") :]
        # Add a tail for waits beyond the fitted distributions, proportional to the wait so far.
        waited_seconds = max(timestamp - float(start_times[MEDIAN_SAMPLE_INDEX]), _MIN_WAIT_SECONDS)
        tail_start_times = timestamp + waited_seconds * _TAIL_WAIT_FACTORS
        candidates = np.concatenate((future_start_times, tail_start_times))
        candidates.sort(kind="stable")  # merges the two sorted runs
        sample_indices = self._permutations.turnovers[slot] * len(candidates) // SAMPLE_COUNT
        start_probability = (1 - cancellation_probability) * min(len(candidates) / SAMPLE_COUNT, 1.0)
        return candidates[sample_indices], cancellation_probability / (cancellation_probability + start_probability)

    def _compute_move_probabilities(
        self, end_times: FloatArray, timestamps: FloatArray, schedule_start: float
    ) -> FloatArray:
        """Return the probability of a move to another room, given `end_times` and that none occurred by each tick."""
        total_probability = self._move_probabilities.take(
            _compute_minute_indices(end_times, schedule_start), mode="clip"
        )
        future_probability = total_probability * self._remaining_move_fractions.take(
            _compute_minute_indices(timestamps, schedule_start), mode="clip"
        )
        return future_probability / (1 - total_probability + future_probability)

    def _simulate_add_ons(self, end_times: FloatArray, timestamps: FloatArray, schedule_start: float) -> FloatArray:
        """Extend `end_times` with add-ons and refills that are not yet booked."""
        end_times = end_times.copy()
        no_add_on_before = self._no_add_on_probabilities.take(
            _compute_minute_indices(timestamps, schedule_start), mode="clip"
        )
        # Only a sample that gained a case can gain another, so each round keeps the flat indices of those that did.
        flat_indices: IndexArray | None = None
        sample_indices: IndexArray | slice = slice(None)
        extended_end_times = end_times
        for index in range(_ADD_ON_SLOTS):
            minutes = _compute_minute_indices(extended_end_times, schedule_start)
            no_add_on_by_end = self._no_add_on_probabilities.take(minutes, mode="clip")
            no_add_on_probability = no_add_on_by_end / no_add_on_before
            uniform_samples = self._uniform_samples[-1 - index][sample_indices]
            has_case = has_add_on = uniform_samples > no_add_on_probability
            if self._has_refills:
                no_refill_probability = self._no_refill_probabilities.take(minutes, mode="clip")
                has_case = uniform_samples > no_add_on_probability * no_refill_probability
            [selected] = has_case.ravel().nonzero()
            flat_indices = selected if flat_indices is None else flat_indices.take(selected)
            sample_indices = flat_indices % SAMPLE_COUNT
            extended_end_times = extended_end_times.take(selected) + np.where(
                has_add_on.take(selected),
                self._add_on_seconds[index].take(sample_indices),
                self._refill_seconds[index].take(sample_indices),
            )
            end_times.put(flat_indices, extended_end_times)
            no_add_on_before = no_add_on_by_end.take(selected)
        return end_times


def _sample_running_end_times(ticks: Sequence[RoomTick], timestamps: FloatArray) -> FloatArray:
    """Return each tick's sorted samples of the running case's end. All equal its time if no case is running."""
    cases = [tick.running for tick in ticks if tick.running]
    if not cases:
        return timestamps.repeat(SAMPLE_COUNT, axis=1)
    if len(cases) == 1:
        return np.maximum(cases[0].as_of + _expand_quantiles_cached(cases[0].quantiles), timestamps)
    end_times = expand_quantile_rows(case.quantiles for case in cases)
    end_times += np.array([[case.as_of] for case in cases])
    return np.maximum(end_times, timestamps, out=end_times)


def _interpolate_by_minute(hourly: Sequence[float] | FloatArray, first_hour: float = 0.0) -> FloatArray:
    """Tabulate `hourly` values by minute. A lookup is several times faster than interpolating on each call."""
    hours = np.arange(SCHEDULE_HOURS * 60 + 1) / 60
    return np.interp(hours, first_hour + np.arange(len(hourly)), hourly)


def _compute_minute_indices(timestamps: FloatArray, origin: float) -> IndexArray:
    return ((timestamps - origin) / MINUTE).astype(np.intp)
