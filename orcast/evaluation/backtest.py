"""The backtest dataset of forecast times and outcomes, and a forecaster's predictions on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.errors import OrcastError
from orcast.common.progress import track_progress
from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import Site
from orcast.evaluation import scores
from orcast.models.forecaster import Forecaster, ForecastRequest, build_scoring_requests, build_tick_times
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX
from orcast.schemas.records import Span

TICK_INTERVAL_MINUTES = 5
PROGRESS_FRACTIONS = np.arange(1, 20) / 20
HORIZON_HOURS = (1, 2, 3, 4)
_HORIZON_MINUTES = np.multiply(HORIZON_HOURS, HOUR / MINUTE)
_ROWS_PER_BATCH = 8_000


@dataclass(frozen=True)
class Predictions:
    """One forecaster's predictions and scores, with one row for each row of a `BacktestDataset`.

    Attributes:
        quantiles: The 19 quantiles of remaining minutes.
        survival: The probability that the case is still running after each of `HORIZON_HOURS`.
        crps: The CRPS over the 19 quantiles, in minutes.
        integrated_crps: The CRPS integrated over all levels, in minutes.
    """

    quantiles: FloatArray
    survival: FloatArray
    crps: FloatArray
    integrated_crps: FloatArray

    @property
    def median(self) -> FloatArray:
        return self.quantiles[:, MEDIAN_INDEX]

    @property
    def has_only_tick_quantiles(self) -> bool:
        """Whether these come from `BacktestDataset.score_tick_quantiles`."""
        return bool(np.isnan(self.integrated_crps[0]))

    def get_survival_probability(self, hours: int) -> FloatArray:
        """Return each row's probability that its case is still running `hours` later."""
        return self.survival[:, HORIZON_HOURS.index(hours)]

    @classmethod
    def concatenate(cls, batches: Sequence["Predictions"]) -> "Predictions":
        return cls(
            quantiles=np.concatenate([batch.quantiles for batch in batches]),
            survival=np.concatenate([batch.survival for batch in batches]),
            crps=np.concatenate([batch.crps for batch in batches]),
            integrated_crps=np.concatenate([batch.integrated_crps for batch in batches]),
        )

    def is_covered(self, remaining_minutes: FloatArray) -> NDArray[np.bool_]:
        """Return whether each of `remaining_minutes` is inside its row's 80% interval."""
        return (self.quantiles[:, P10_INDEX] <= remaining_minutes) & (remaining_minutes <= self.quantiles[:, P90_INDEX])


@dataclass(frozen=True)
class BacktestDataset:
    """One row for each forecast time of each case, from when its start was documented until its stop.

    Rows that are in neither `tick_rows` nor `progress_rows` are at whole hours before a shift end.

    Attributes:
        cases: The cases.
        requests: The forecast requests, whose times are the rows in order.
        case_indices: Each row's index into `cases`.
        timestamps: Each row's forecast time, in epoch seconds.
        remaining_minutes: Each row's outcome.
        tick_rows: The indices of the rows at multiples of `TICK_INTERVAL_MINUTES`.
        progress_rows: The indices of the rows at the whole minute nearest each 5% of a case's actual duration, as in
            the live-duration paper.
        progress_indices: The index into `PROGRESS_FRACTIONS` of each of `progress_rows`.
    """

    cases: Sequence[PastCase]
    requests: list[ForecastRequest]
    case_indices: IndexArray
    timestamps: FloatArray
    remaining_minutes: FloatArray
    tick_rows: IndexArray
    progress_rows: IndexArray
    progress_indices: IndexArray

    @classmethod
    def from_cases(
        cls, cases: Sequence[PastCase], span: Span, sites: Mapping[str, Site], *, include_progress_rows: bool = True
    ) -> "BacktestDataset":
        """Build the dataset.

        Args:
            cases: Finished cases.
            span: The milestones that start and stop a case.
            sites: Site settings, by name. Decision times are added for cases at these sites.
            include_progress_rows: Whether to add the rows at `PROGRESS_FRACTIONS`.
        """
        requests: list[ForecastRequest] = []
        timestamps_by_case = []
        progress_rows = []
        progress_indices = []
        first_row = 0
        for case in cases:
            progress_times = _compute_progress_times(case) if include_progress_rows else np.empty(0)
            case_requests = build_scoring_requests(case, span, _compute_forecast_times(case, progress_times, sites))
            timestamps = np.concatenate([np.empty(0), *(request.timestamps for request in case_requests)])
            scored_progress_indices = np.flatnonzero(np.isin(progress_times, timestamps))
            requests += case_requests
            timestamps_by_case.append(timestamps)
            progress_rows.append(first_row + timestamps.searchsorted(progress_times[scored_progress_indices]))
            progress_indices.append(scored_progress_indices)
            first_row += len(timestamps)
        row_timestamps = np.concatenate(timestamps_by_case)
        case_of_row = np.repeat(np.arange(len(cases)), [len(timestamps) for timestamps in timestamps_by_case])
        stops = np.array([case.stop for case in cases])
        return cls(
            cases=cases,
            requests=requests,
            case_indices=case_of_row,
            timestamps=row_timestamps,
            remaining_minutes=(stops[case_of_row] - row_timestamps) / MINUTE,
            tick_rows=np.flatnonzero(row_timestamps % (TICK_INTERVAL_MINUTES * MINUTE) == 0),
            progress_rows=np.concatenate(progress_rows),
            progress_indices=np.concatenate(progress_indices),
        )

    def score_forecaster(self, forecaster: Forecaster) -> Predictions:
        """Run `forecaster` on every row, and score its predictions.

        Raises:
            OrcastError: A prediction is NaN or infinite.
        """
        batches = []
        first_row = 0
        for requests in track_progress(list(self._iter_batches()), "Scoring"):
            distribution = forecaster.forecast(requests)
            dense_quantiles = distribution.quantiles(scores.DENSE_LEVELS)
            survival = distribution.survival(np.tile(_HORIZON_MINUTES, (len(dense_quantiles), 1)))
            if not (np.isfinite(dense_quantiles).all() and np.isfinite(survival).all()):
                raise OrcastError(f"forecaster {forecaster.id!r} returned NaN or infinity; expected finite values")
            quantiles = dense_quantiles[
                :, scores.STANDARD_LEVEL_SLICE
            ].copy()  # a view would keep all of `dense_quantiles` in memory
            remaining_minutes = self.remaining_minutes[first_row : first_row + len(dense_quantiles)]
            batches.append(
                Predictions(
                    quantiles,
                    survival,
                    scores.compute_crps(quantiles, remaining_minutes),
                    scores.compute_integrated_crps(dense_quantiles, remaining_minutes),
                )
            )
            first_row += len(dense_quantiles)
        return Predictions.concatenate(batches)

    def score_tick_quantiles(self, tick_quantiles: FloatArray) -> Predictions:
        """Score quantiles given only at `tick_rows`. Other rows, `survival` and `integrated_crps` are NaN."""
        row_count = len(self.timestamps)
        quantiles = np.full((row_count, len(scores.LEVELS)), np.nan)
        quantiles[self.tick_rows] = tick_quantiles
        return Predictions(
            quantiles,
            np.full((row_count, len(HORIZON_HOURS)), np.nan),
            scores.compute_crps(quantiles, self.remaining_minutes),
            np.full(row_count, np.nan),
        )

    def predict_quantiles(self, forecaster: Forecaster) -> FloatArray:
        """Return only the 19 quantiles of every row, which is faster than `score_forecaster`."""
        batches = [forecaster.forecast(requests).quantiles(scores.LEVELS) for requests in self._iter_batches()]
        return np.concatenate([np.empty((0, len(scores.LEVELS))), *batches])

    def estimate_coverage(self, predictions: Predictions, rows: IndexArray) -> scores.ConfidenceInterval:
        """Estimate the fraction of `rows` whose outcome is inside the 80% interval of `predictions`."""
        return scores.bootstrap_mean(
            predictions.is_covered(self.remaining_minutes)[rows].astype(float), self.case_indices[rows]
        )

    def is_running_after(self, hours: int) -> NDArray[np.bool_]:
        """Return whether each row's case was actually still running `hours` later."""
        return self.remaining_minutes > hours * HOUR / MINUTE

    def find_rows_with_vitals(self) -> IndexArray:
        """Return the tick rows of the cases that have vitals."""
        has_vitals = np.array([case.chart.get_last_vitals_time(case.stop) is not None for case in self.cases])
        return self.tick_rows.compress(has_vitals[self.case_indices[self.tick_rows]])

    def _iter_batches(self) -> Iterator[list[ForecastRequest]]:
        batch = []
        row_count = 0
        for request in self.requests:
            batch.append(request)
            row_count += len(request.timestamps)
            if row_count >= _ROWS_PER_BATCH or request is self.requests[-1]:
                yield batch
                batch = []
                row_count = 0


def list_decision_shift_ends(case: PastCase, sites: Mapping[str, Site]) -> list[float]:
    """Return the shift ends whose decision times may fall while `case` is running."""
    site = sites.get(case.booking.site)
    if site is None:
        return []
    latest_shift_end = case.stop + max(HORIZON_HOURS) * HOUR
    return site.get_shift_ends_between(case.booking.room or None, case.start, latest_shift_end)


def _compute_progress_times(case: PastCase) -> FloatArray:
    exact_times = case.start + PROGRESS_FRACTIONS * (case.stop - case.start)
    return np.asarray(np.round(exact_times / MINUTE) * MINUTE)


def _compute_forecast_times(case: PastCase, progress_times: FloatArray, sites: Mapping[str, Site]) -> FloatArray:
    tick_times = build_tick_times(case.start, case.stop, TICK_INTERVAL_MINUTES)
    decision_times = [end - hours * HOUR for end in list_decision_shift_ends(case, sites) for hours in HORIZON_HOURS]
    timestamps: FloatArray = np.unique(np.concatenate([tick_times, progress_times, decision_times]))
    return timestamps[timestamps >= case.start]
