"""Tabular features of a running case for gradient boosting. Each row uses only what was documented by its time.

The booking enters only through the preoperative estimate, because trees given its raw fields memorise training cases.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from orcast.charts.chart import ChartEntry, normalize_name
from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.models.forecaster import ForecastRequest
from orcast.models.preop.estimates import PreopEstimates

# The last columns are constant within a case, so trees can use them to identify a training case.
STATIC_COLUMNS = slice(-7, None)
_MIN_CASES_PER_NAME = 10
_MAX_EVENT_NAMES = 60
_MAX_SIGNALS = 16
_FEATURES_PER_SIGNAL = 8
# The first column is a heuristic estimate of the remaining minutes.
INITIAL_ESTIMATE_COLUMN = 0
# The sharpness of the softplus that keeps the countdown positive.
_SOFTPLUS_BETA = 4
# The number of readings in each rolling median: short-term, medium-term, and the whole case.
_MEDIAN_WINDOW_SIZES = (4, 30, 100_000)
# Each median is approximated from the readings at these relative positions in its window.
_WINDOW_SAMPLE_POSITIONS = np.linspace(0, 1, 15)
# A signal is active while its magnitude exceeds this fraction of its running mean.
_ACTIVE_THRESHOLD_FRACTION = 0.3


@dataclass(frozen=True)
class FeatureBuilder:
    """Builds feature matrices for the event and signal names that are most frequent in the training cases."""

    event_names: list[str]
    signal_names: list[str]

    @classmethod
    def from_cases(cls, cases: Sequence[PastCase]) -> "FeatureBuilder":
        event_names = (
            map(_format_event_name, case.chart.get_valid_entries(-math.inf, case.stop - 1)) for case in cases
        )
        signal_names = (
            [name for kind, name in case.chart.get_first_times_by_name() if kind == "vitals"] for case in cases
        )
        return cls(_select_most_common(event_names, _MAX_EVENT_NAMES), _select_most_common(signal_names, _MAX_SIGNALS))

    def build_matrix(self, requests: Sequence[ForecastRequest], estimates: PreopEstimates) -> FloatArray:
        """Return one row for each forecast time in `requests`. `estimates` has one row for each request."""
        priors = np.column_stack([np.exp(estimates.log_minutes), estimates.log_sigma])
        return np.concatenate(
            [self._build_request_rows(request, prior) for request, prior in zip(requests, priors, strict=True)]
        )

    def _build_request_rows(self, request: ForecastRequest, prior: FloatArray) -> FloatArray:
        total_minutes, _induction, surgery_minutes, emergence_minutes, _log_sigma = prior
        booked_minutes = request.booking.scheduled_minutes or np.nan
        elapsed = request.elapsed_minutes
        entries = request.chart.get_valid_entries(-math.inf, request.timestamps[-1])
        minutes_since = _compute_minutes_since_events(entries, request.timestamps)
        minutes_since_incision = minutes_since["procedure_start"]
        minutes_since_finish = minutes_since["procedure_finish"]

        countdown = np.where(
            np.isnan(minutes_since_incision),
            total_minutes - elapsed,
            surgery_minutes - minutes_since_incision + emergence_minutes,
        )
        softplus_countdown = (
            np.logaddexp(countdown / total_minutes * _SOFTPLUS_BETA, 0) * total_minutes / _SOFTPLUS_BETA
        )
        initial_estimate = np.where(
            np.isnan(minutes_since_finish), softplus_countdown + emergence_minutes, emergence_minutes
        )
        progress_features = [
            initial_estimate,
            countdown,
            elapsed,
            elapsed / total_minutes,
            total_minutes - elapsed,
            booked_minutes - elapsed,
            minutes_since_incision / surgery_minutes,
        ]
        event_features = [minutes_since[name] for name in self.event_names]
        induction_minutes = elapsed - minutes_since_incision
        static_features = np.column_stack([np.tile([*prior, booked_minutes], (len(elapsed), 1)), induction_minutes])
        blocks = [
            np.column_stack(progress_features + event_features),
            *self._build_signal_blocks(request, entries),
            static_features,
        ]
        return np.concatenate(blocks, axis=1, dtype=np.float32)

    def _build_signal_blocks(self, request: ForecastRequest, entries: list[ChartEntry]) -> list[FloatArray]:
        """Return a block of columns for each signal. Readings are collected as 2 x n arrays of times and values."""
        series = defaultdict(list)
        for names, minutes, rows in request.chart.vitals_frames.iter_frames(-math.inf, request.timestamps[-1]):
            for column, name in enumerate(names, 1):
                series[normalize_name(name)].append(np.array([minutes, rows[:, column]]))
        for entry in entries:
            for name, value in (entry.values or {}).items():
                series[normalize_name(name)].append(np.array([[entry.documented_time], [value]]))
        missing_block = np.full((len(request.timestamps), _FEATURES_PER_SIGNAL), np.nan)
        return [
            _compute_signal_features(np.hstack(series[name]), request.timestamps) if name in series else missing_block
            for name in self.signal_names
        ]


def _compute_minutes_since_events(entries: list[ChartEntry], timestamps: FloatArray) -> defaultdict[str, FloatArray]:
    """Return, by event name, the minutes since its latest entry documented by each timestamp, or NaN if none."""
    minutes_since = defaultdict[str, FloatArray](lambda: np.full(len(timestamps), np.nan))
    for entry in entries:
        documented_rows = slice(timestamps.searchsorted(entry.documented_time), None)
        minutes = minutes_since[_format_event_name(entry)]
        minutes[documented_rows] = np.fmin(
            minutes[documented_rows], (timestamps[documented_rows] - entry.occurred_time) / MINUTE
        )
    return minutes_since


def _compute_signal_features(readings: FloatArray, timestamps: FloatArray) -> FloatArray:
    """Return a signal's last value, its deviations from the case's medians, and the minutes since it was active."""
    times, values = readings
    times, values = readings[:, np.lexsort((values, times))]
    documented_counts = times.searchsorted(timestamps, side="right")
    last_indices = np.maximum(documented_counts - 1, 0)
    last_value = values[last_indices]
    short_median, medium_median, case_median = _compute_window_medians(values, last_indices).T
    scale = np.abs(medium_median) + 0.1 * np.abs(case_median) + 1e-6
    columns = [
        last_value,
        short_median,
        last_value - short_median,
        (last_value - medium_median) / scale,
        (short_median - medium_median) / scale,
        (short_median - case_median) / (np.abs(case_median) + 1e-6),
        (timestamps - times[last_indices]) / MINUTE,
        (times[last_indices] - _find_last_active_times(times, values)[last_indices]) / MINUTE,
    ]
    return np.where(documented_counts > 0, columns, np.nan).T


def _compute_window_medians(values: FloatArray, last_indices: IndexArray) -> FloatArray:
    """Return a row for each of `last_indices`, with the median of each window that ends at that index."""
    window_sizes = np.minimum(last_indices[:, None], _MEDIAN_WINDOW_SIZES)
    steps_back = (window_sizes[..., None] * _WINDOW_SAMPLE_POSITIONS).round().astype(int)
    sampled = values[last_indices[:, None, None] - steps_back]
    return np.asarray(np.sort(sampled)[..., len(_WINDOW_SAMPLE_POSITIONS) // 2])


def _find_last_active_times(times: FloatArray, values: FloatArray) -> FloatArray:
    """Return, for each reading, the latest time at which the signal was active."""
    magnitudes = np.abs(values)
    is_active = magnitudes > _ACTIVE_THRESHOLD_FRACTION * magnitudes.cumsum() / np.arange(1, len(magnitudes) + 1)
    return np.fmax.accumulate(np.where(is_active, times, np.nan))


def _format_event_name(entry: ChartEntry) -> str:
    return f"{entry.name} {entry.action}".strip()


def _select_most_common(names_by_case: Iterable[Iterable[str]], max_count: int) -> list[str]:
    counts = Counter(name for names in names_by_case for name in sorted(set(names)) if name)
    return [name for name, count in counts.most_common(max_count) if count >= _MIN_CASES_PER_NAME]
