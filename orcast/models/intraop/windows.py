"""Converts time windows of charts to arrays of observations, binned into one-minute steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orcast.charts.chart import Chart, ChartEntry, normalize_name
from orcast.charts.vitals_frames import ceil_to_minute
from orcast.common.arrays import BoolArray, FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.models.intraop.signal_validation import extract_signal_series, mask_possible_values
from orcast.models.intraop.vocabulary import Vocabulary, build_tokens
from orcast.schemas.records import Span

_UNKNOWN_INDEX = -1  # for a name that is not in the vocabulary

# A reading or token event: case index, documented time, name index, occurred time and value.
_Row = tuple[float, float, float, float, float]
_CASE, _DOCUMENTED, _NAME_INDEX, _OCCURRED, _VALUE = range(5)
_ROW_SIZE = 5


@dataclass(frozen=True, slots=True)
class ChartWindow:
    """A step at each whole minute in (`after`, `until`], and a provisional last step if `until` is between minutes.

    The chart is read as of `as_of`. If `is_initial`, all earlier records are assigned to the first step. `start` is the
    case's start. All times are seconds since the epoch.
    """

    chart: Chart
    start: float
    after: float
    until: float
    as_of: float
    is_initial: bool

    @property
    def step_count(self) -> int:
        return math.ceil((self.until - self.after) / MINUTE)


def compute_window_origin(chart: Chart, span: Span, as_of: float) -> float:
    """Return the whole minute that precedes the case's first step, for the start that is valid at `as_of`."""
    start = chart.get_milestones(as_of)[span.start]
    return ceil_to_minute(min(start.occurred_time, start.documented_time)) - MINUTE


@dataclass(frozen=True, slots=True)
class Observations:
    """Parallel arrays of signal readings, or of token events (occurrences of events and drugs)."""

    case_indices: IndexArray
    step_indices: IndexArray  # the step in which it was documented
    name_indices: IndexArray  # the vocabulary index of its signal or token
    occurred_minutes: FloatArray
    values: FloatArray  # for a token event, the scaled amount

    def select_rows(self, keep_mask: BoolArray) -> "Observations":
        return Observations(
            self.case_indices[keep_mask],
            self.step_indices[keep_mask],
            self.name_indices[keep_mask],
            self.occurred_minutes[keep_mask],
            self.values[keep_mask],
        )


@dataclass(slots=True)
class WindowBatch:
    """A batch of windows, padded to the longest. Times are minutes since each case's start."""

    step_counts: IndexArray
    step_minutes: FloatArray  # (cases, steps)
    readings: Observations
    token_events: Observations


def collect_windows(windows: Sequence[ChartWindow], vocabulary: Vocabulary) -> WindowBatch:
    """Collect the observations in `windows`, without invalid readings and names that `vocabulary` lacks."""
    frames: list[FloatArray] = []
    readings: list[_Row] = []
    token_events: list[_Row] = []
    for case_index, window in enumerate(windows):
        after = -math.inf if window.is_initial else window.after
        for names, minutes, rows in window.chart.vitals_frames.iter_frames(after, window.until):
            name_indices = [_get_signal_index(name, vocabulary) for name in names]
            frames.append(_flatten_frames(case_index, name_indices, minutes, rows))
        for entry in window.chart.get_valid_entries(after, window.until, window.as_of):
            if entry.values is None:
                token_events += _build_token_rows(case_index, entry, vocabulary)
                continue
            for name, value in entry.values.items():
                readings.append(
                    (case_index, entry.documented_time, _get_signal_index(name, vocabulary), entry.occurred_time, value)
                )

    start_times = np.array([window.start for window in windows])
    first_step_times = np.array([window.after + MINUTE for window in windows])
    end_times = np.array([window.until for window in windows])
    step_counts = np.array([window.step_count for window in windows])
    timestamps = np.minimum(first_step_times[:, None] + MINUTE * np.arange(step_counts.max()), end_times[:, None])
    all_readings = np.concatenate([*frames, np.reshape(readings, (-1, _ROW_SIZE))])
    return WindowBatch(
        step_counts,
        step_minutes=(timestamps - start_times[:, None]) / MINUTE,
        readings=_assign_steps(
            _filter_valid_readings(all_readings, windows, vocabulary), start_times, first_step_times
        ),
        token_events=_assign_steps(np.reshape(token_events, (-1, _ROW_SIZE)), start_times, first_step_times),
    )


def _get_signal_index(name: str, vocabulary: Vocabulary) -> int:
    return vocabulary.indices["signals"].get(normalize_name(name), _UNKNOWN_INDEX)


def _flatten_frames(case_index: int, name_indices: list[int], minutes: FloatArray, frames: FloatArray) -> FloatArray:
    """Return a row for each value in `frames`, whose first column is the occurred time."""
    rows = np.empty((len(minutes), len(name_indices), _ROW_SIZE))
    rows[..., _CASE] = case_index
    rows[..., _DOCUMENTED] = minutes[:, None]
    rows[..., _NAME_INDEX] = name_indices
    rows[..., _OCCURRED] = frames[:, :1]
    rows[..., _VALUE] = frames[:, 1:]
    return rows.reshape(-1, _ROW_SIZE)


def _build_token_rows(case_index: int, entry: ChartEntry, vocabulary: Vocabulary) -> list[_Row]:
    name_indices = vocabulary.indices["tokens"]
    return [
        (
            case_index,
            entry.documented_time,
            name_indices[token],
            entry.occurred_time,
            scale.scale_amount(vocabulary.convert_dose(token, entry)),
        )
        for token in build_tokens(entry)
        if (scale := vocabulary.tokens.get(token))
    ]


def _filter_valid_readings(readings: FloatArray, windows: Sequence[ChartWindow], vocabulary: Vocabulary) -> FloatArray:
    """Keep the `readings` of known signals that pass the rule in `signal_validation`."""
    name_indices = readings[:, _NAME_INDEX].astype(np.intp)
    keep_mask = name_indices != _UNKNOWN_INDEX
    if not vocabulary.reference_ranges:
        return readings.compress(keep_mask, axis=0)
    values = readings[:, _VALUE]
    low, high = vocabulary.reference_bounds
    out_of_range_rows = np.flatnonzero(keep_mask & ((values < low[name_indices]) | (values > high[name_indices])))
    signals = list(vocabulary.signals)
    for signal_index in np.unique(name_indices[out_of_range_rows]).tolist():
        signal = signals[signal_index]
        rows = out_of_range_rows[name_indices[out_of_range_rows] == signal_index]
        keep_mask[rows] = mask_possible_values(signal, values[rows])
        unvalidated_rows = rows[keep_mask[rows] & (values[rows] != 0)]
        cases, inverse = np.unique(readings[unvalidated_rows, _CASE].astype(np.intp), return_inverse=True)
        validation_times = np.array(
            [_find_validation_time(windows[case_index], signal, vocabulary) for case_index in cases.tolist()]
        )
        keep_mask[unvalidated_rows] = readings[unvalidated_rows, _DOCUMENTED] >= validation_times[inverse]
    return readings.compress(keep_mask, axis=0)


def _find_validation_time(window: ChartWindow, signal: str, vocabulary: Vocabulary) -> float:
    return extract_signal_series(window.chart, signal, window.until, window.as_of).find_validation_time(
        vocabulary.reference_ranges[signal]
    )


def _assign_steps(rows: FloatArray, start_times: FloatArray, first_step_times: FloatArray) -> Observations:
    case_indices = rows[:, _CASE].astype(np.intp)
    documented_times = rows[:, _DOCUMENTED]
    step_indices = np.maximum(np.ceil((documented_times - first_step_times[case_indices]) / MINUTE), 0)
    # Cap the occurred time at the documentation time, in case the sender's clock is ahead.
    occurred_times = np.minimum(rows[:, _OCCURRED], documented_times)
    return Observations(
        case_indices=case_indices,
        step_indices=step_indices.astype(np.intp),
        name_indices=rows[:, _NAME_INDEX].astype(np.intp),
        occurred_minutes=(occurred_times - start_times[case_indices]) / MINUTE,
        values=rows[:, _VALUE],
    )
