"""The interface between the engine and any forecaster, and the construction of forecast requests."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from orcast.charts.chart import Chart
from orcast.charts.history import PastCase
from orcast.charts.state_intervals import build_state_intervals
from orcast.common.arrays import BoolArray, FloatArray
from orcast.common.time import MINUTE
from orcast.schemas.records import CaseRecord, Span

# A forecaster's incremental state for one case. It is opaque to everything but that forecaster.
ForecastCache = object


@dataclass(frozen=True, slots=True)
class ForecastRequest:
    """The times at which to forecast one running case, all within one state interval.

    Attributes:
        chart: The case's records. It may include later ones: a forecast must use only those documented by its time.
        booking: The booking that is valid in the interval.
        start: The case's start, in seconds since the epoch.
        timestamps: The forecast times in ascending order, in seconds since the epoch.
    """

    chart: Chart
    booking: CaseRecord
    start: float
    timestamps: FloatArray

    @property
    def elapsed_minutes(self) -> FloatArray:
        return np.maximum(self.timestamps - self.start, 0.0) / MINUTE


class RemainingTimeDistribution(Protocol):
    """Predictive distributions of remaining minutes, one per row."""

    def quantiles(self, levels: FloatArray) -> FloatArray:
        """Return the remaining minutes at each probability in `levels`, with shape (rows, levels)."""

    def survival(self, minutes: FloatArray) -> FloatArray:
        """Return P(remaining > `minutes`). The argument and the result have shape (rows, points)."""


class Forecaster(Protocol):
    """Predicts the remaining duration of running cases and the total duration of booked cases."""

    @property
    def id(self) -> str: ...

    @property
    def span(self) -> Span: ...

    @property
    def fallback(self) -> "Forecaster | None":
        """The forecaster to use for a case on which this one fails, if any."""

    def is_input_ignored(self, kind: str, name: str) -> bool:
        """Return whether to report that records of this `kind` and `name` have no effect on forecasts."""

    def find_unusable_inputs(self, request: ForecastRequest) -> dict[str, BoolArray]:
        """Find known inputs that cannot be used as documented, for example because of their unit.

        Returns:
            For each such input's name, a mask over `request.timestamps`.
        """

    def forecast(self, requests: Sequence[ForecastRequest]) -> RemainingTimeDistribution:
        """Forecast the remaining duration.

        Returns:
            One distribution row for each timestamp of each of `requests`, in order.
        """

    def forecast_incrementally(
        self, requests: Sequence[ForecastRequest], caches: Sequence[ForecastCache | None]
    ) -> tuple[RemainingTimeDistribution, Sequence[ForecastCache | None]]:
        """Compute the same result as `forecast`, resuming from cached state.

        Args:
            requests: One request per case.
            caches: For each request, the cache returned for the case's previous request. It must be None for a new case
                or one with corrected records.

        Returns:
            The distributions, and the updated cache of each request.
        """

    def predict_durations(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        """Predict the total duration before surgery.

        Returns:
            Minutes at `QUANTILE_LEVELS`, with one row for each of `bookings`.
        """

    def detect_out_of_distribution(
        self, bookings: Sequence[CaseRecord], caches: Sequence[ForecastCache | None] | None = None
    ) -> BoolArray:
        """Return whether each booking is outside the training distribution.

        Args:
            bookings: The bookings to check.
            caches: Optional caches from `forecast_incrementally`, which already hold the result.
        """


class BaselineForecaster(ABC):
    """Default `Forecaster` methods for a forecaster that has no cache and no fallback."""

    @abstractmethod
    def forecast(self, requests: Sequence[ForecastRequest]) -> RemainingTimeDistribution: ...

    @property
    def fallback(self) -> Forecaster | None:
        return None

    def is_input_ignored(self, kind: str, name: str) -> bool:
        return False

    def find_unusable_inputs(self, request: ForecastRequest) -> dict[str, BoolArray]:
        return {}

    def detect_out_of_distribution(
        self, bookings: Sequence[CaseRecord], caches: Sequence[ForecastCache | None] | None = None
    ) -> BoolArray:
        return np.zeros(len(bookings), bool)

    def forecast_incrementally(
        self, requests: Sequence[ForecastRequest], caches: Sequence[ForecastCache | None]
    ) -> tuple[RemainingTimeDistribution, Sequence[ForecastCache | None]]:
        return self.forecast(requests), [None] * len(requests)


def build_tick_times(first_time: float, last_time: float, every_minutes: int = 1) -> FloatArray:
    """Return the multiples of `every_minutes` on the UTC clock in [`first_time`, `last_time`], as epoch seconds."""
    step_seconds = every_minutes * MINUTE
    return (
        np.arange(math.ceil(first_time / step_seconds), math.floor(last_time / step_seconds) + 1, dtype=np.float64)
        * step_seconds
    )


def build_scoring_requests(case: PastCase, span: Span, timestamps: FloatArray) -> list[ForecastRequest]:
    """Build requests for the sorted `timestamps` at which `case` has a documented start and has not truly ended."""
    timestamps = timestamps[timestamps < case.stop]
    requests = []
    for interval in build_state_intervals(case.chart, span):
        interval_timestamps = timestamps[(interval.since <= timestamps) & (timestamps < interval.until)]
        if interval.state == "running" and interval.start is not None and len(interval_timestamps):
            requests.append(ForecastRequest(case.chart, interval.booking, interval.start, interval_timestamps))
    return requests
