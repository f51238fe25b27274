"""The predictive distribution of a room's end time, as sorted and equally weighted samples.

All times are seconds since the epoch.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE
from orcast.models.rooms.sampling import MEDIAN_SAMPLE_INDEX, SAMPLE_COUNT, expand_quantiles
from orcast.models.rooms.simulation import CaseTiming, SimulationResult
from orcast.schemas.forecasts import QUANTILE_LEVELS
from orcast.schemas.rooms import Room

# An end time within this interval means that there was no further case.
_MIN_CASE_SECONDS = 10 * MINUTE
# If the last case's probability of removal is below this, its displayed end is capped at the room's median end.
_MIN_REMOVAL_PROBABILITY = 0.2
_QUANTILE_INDICES = np.array([round(level * SAMPLE_COUNT) for level in QUANTILE_LEVELS])


class ForecastBatch:
    """One room's forecasts at several ticks, a row for each. A statistic is computed for all rows on its first use.

    Args:
        timestamps: The time of each tick.
        simulation: The simulated times.
        calibrated_end_times: The calibration of `simulation.end_times`, if there is one.
    """

    def __init__(
        self, timestamps: Sequence[float], simulation: SimulationResult, calibrated_end_times: FloatArray | None = None
    ) -> None:
        self.simulation = simulation
        self.is_calibrated = calibrated_end_times is not None
        self.end_times = simulation.end_times if calibrated_end_times is None else calibrated_end_times
        self._timestamps = timestamps
        self._overtimes_by_shift_end: dict[float, list[float]] = {}

    @cached_property
    def booked_end_times(self) -> FloatArray:
        """The end time if no case is added. Calibration shifts it, and leaves the simulated add-on time unchanged."""
        simulation = self.simulation
        if not (self.is_calibrated and simulation.timings):
            return simulation.booked_end_times
        add_on_seconds = simulation.end_times - simulation.booked_end_times
        end_times: FloatArray = np.maximum(self.end_times - add_on_seconds, simulation.running_end_times)
        end_times.sort()
        return end_times

    @cached_property
    def remaining_quantiles(self) -> list[list[list[float]]]:
        """The quantiles of the remaining minutes, with add-ons and as booked, each by row."""
        quantiles = np.array(
            [times.take(_QUANTILE_INDICES, axis=1) for times in (self.end_times, self.booked_end_times)]
        )
        minutes: list[list[list[float]]] = (
            ((quantiles - np.array(self._timestamps)[:, None]) / MINUTE).round(2).tolist()
        )
        return minutes

    @cached_property
    def median_case_times(self) -> list[list[list[float]]]:
        """The uncalibrated median start and end, by row and then by waiting case."""
        samples = np.array([(timing.start_times, timing.end_times) for timing in self.simulation.timings])
        samples.partition(MEDIAN_SAMPLE_INDEX)
        medians: list[list[list[float]]] = samples[..., MEDIAN_SAMPLE_INDEX].transpose(2, 0, 1).tolist()
        return medians

    def compute_expected_overtimes(self, shift_end: float) -> list[float]:
        """Return each row's E[max(end_time - `shift_end`, 0)], in minutes."""
        if shift_end not in self._overtimes_by_shift_end:
            total_seconds = np.maximum(self.end_times - shift_end, 0.0).sum(axis=1)
            self._overtimes_by_shift_end[shift_end] = (total_seconds / SAMPLE_COUNT / MINUTE).tolist()
        return self._overtimes_by_shift_end[shift_end]


class RoomEndForecast:
    """A room's forecast at one tick, which is the row with index `row` in `batch`.

    Attributes:
        end_time_samples: The end time, allowing for add-ons.
    """

    __slots__ = ("_batch", "_row", "end_time_samples")

    def __init__(self, batch: ForecastBatch, row: int) -> None:
        self._batch = batch
        self._row = row
        self.end_time_samples: FloatArray = batch.end_times[row]

    @classmethod
    def from_quantiles(
        cls, as_of: float, remaining_quantiles: Sequence[float], booked_quantiles: Sequence[float]
    ) -> "RoomEndForecast":
        """Reconstruct the samples from quantiles of the minutes after `as_of`. The result has no `timings`."""
        end_times = as_of + expand_quantiles(remaining_quantiles)[np.newaxis]
        booked_end_times = as_of + expand_quantiles(booked_quantiles)[np.newaxis]
        return cls(ForecastBatch([as_of], SimulationResult(end_times, booked_end_times, booked_end_times, [])), 0)

    @classmethod
    def from_room_message(cls, room: Room) -> "RoomEndForecast":
        return cls.from_quantiles(room.as_of.timestamp(), room.remaining_quantiles, room.listed_quantiles)

    @property
    def booked_end_time_samples(self) -> FloatArray:
        """The end time if no case is added."""
        samples: FloatArray = self._batch.booked_end_times[self._row]
        return samples

    @property
    def running_end_time_samples(self) -> FloatArray:
        """The end of the running case, or the forecast's time if no case is running."""
        samples: FloatArray = self._batch.simulation.running_end_times[self._row]
        return samples

    @property
    def timings(self) -> list[CaseTiming]:
        """The simulated times of each waiting case."""
        return [timing.select_tick(self._row) for timing in self._batch.simulation.timings]

    @property
    def median_end_time(self) -> float:
        return self.end_time_samples.item(MEDIAN_SAMPLE_INDEX)

    def compute_overrun_probability(self, timestamp: float) -> float:
        """Return P(end_time > `timestamp`)."""
        return (SAMPLE_COUNT - bisect_right(self.end_time_samples.data, timestamp)) / SAMPLE_COUNT

    def compute_further_case_probability(self, timestamp: float) -> float:
        """Return the probability that a room that is empty at `timestamp` has another case."""
        return self.compute_overrun_probability(timestamp + _MIN_CASE_SECONDS)

    def compute_expected_overtime(self, shift_end: float) -> float:
        """Return E[max(end_time - `shift_end`, 0)] in minutes."""
        return self._batch.compute_expected_overtimes(shift_end)[self._row]

    def get_remaining_quantiles(self) -> tuple[list[float], list[float]]:
        """Return the quantiles of the minutes remaining at the forecast's time, with add-ons and as booked."""
        remaining_rows, booked_rows = self._batch.remaining_quantiles
        return remaining_rows[self._row], booked_rows[self._row]

    def compute_case_times(self, free_time: float) -> list[list[float]]:
        """Return each waiting case's median start and end, conditional on its taking place.

        The calibration of the end time is spread linearly over the period from the first start.

        Args:
            free_time: When the room becomes free, a lower bound on the first calibrated start.
        """
        batch, row = self._batch, self._row
        if not batch.simulation.timings:
            return []
        times = batch.median_case_times[row]
        if not batch.is_calibrated:
            return times
        first_start, last_end = times[0][0], times[-1][-1]
        calibrated_end = (
            last_end
            + batch.booked_end_times.item(row, MEDIAN_SAMPLE_INDEX)
            - batch.simulation.booked_end_times.item(row, MEDIAN_SAMPLE_INDEX)
        )
        if np.count_nonzero(batch.simulation.timings[-1].is_removed[row]) / SAMPLE_COUNT < _MIN_REMOVAL_PROBABILITY:
            calibrated_end = min(calibrated_end, self.median_end_time)
        start = max(min(first_start, calibrated_end - _MIN_CASE_SECONDS), free_time)
        calibrated_times: list[list[float]] = np.interp(
            times, (first_start, last_end), (start, max(calibrated_end, start))
        ).tolist()
        return calibrated_times
