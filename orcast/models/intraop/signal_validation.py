"""Plausibility checks of vital-sign readings.

An impossible value is dropped. A value outside the reference range is accepted only after its signal has been in range
in the same case: a CO2 of 4 then indicates bypass, and otherwise a monitor that reports in kPa. Zero is valid in any
unit. Each reading is validated against earlier readings only, so a forecast does not depend on when it is computed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from orcast.charts.chart import Chart, normalize_name
from orcast.common.arrays import BoolArray, FloatArray
from orcast.common.time import MINUTE
from orcast.schemas.signals import MISSING_VALUE_SENTINELS, VALID_RANGES

_RANGE_MARGIN_FACTOR = 2  # units that get confused differ by more than this factor
_MIN_IN_RANGE_READINGS = 3
# A transducer that is not yet zeroed is also out of range, so a signal is reported only after this long.
_MIN_OUT_OF_RANGE_SECONDS = 10 * MINUTE
_RECENT_WINDOW_SECONDS = 10 * MINUTE


class ReferenceRange(NamedTuple):
    """The range of values which indicates that a signal has the same unit as in training."""

    low: float
    high: float

    @classmethod
    def from_readings(cls, signal: str, readings_by_case: Sequence[FloatArray]) -> "ReferenceRange":
        """Estimate the range of `signal` from each training case's possible readings."""
        medians = [np.median(values[values != 0]) for values in readings_by_case if values.any()]
        low, high = np.quantile(medians or [0], [0.05, 0.95]).tolist()
        min_possible, max_possible = VALID_RANGES.get(signal, (-math.inf, math.inf))
        return cls(
            low=max(min(low / _RANGE_MARGIN_FACTOR, low * _RANGE_MARGIN_FACTOR), min_possible),
            high=min(max(high / _RANGE_MARGIN_FACTOR, high * _RANGE_MARGIN_FACTOR), max_possible),
        )

    def contains_values(self, values: FloatArray) -> BoolArray:
        return (values >= self.low) & (values <= self.high)


class SignalSeries(NamedTuple):
    """The readings of one signal in one case, unordered."""

    documented_times: FloatArray
    values: FloatArray

    def find_validation_time(self, reference_range: ReferenceRange) -> float:
        """Return when `_MIN_IN_RANGE_READINGS` readings in `reference_range` had been documented, or infinity."""
        timestamps = np.sort(self.documented_times[reference_range.contains_values(self.values)])
        return float(timestamps[_MIN_IN_RANGE_READINGS - 1]) if len(timestamps) >= _MIN_IN_RANGE_READINGS else math.inf


def mask_possible_values(signal: str, values: FloatArray) -> BoolArray:
    """Return which `values` are possible for `signal`: the vectorized form of the scalar check in the signal schema."""
    if signal not in VALID_RANGES:
        return ~np.isin(values, list(MISSING_VALUE_SENTINELS))
    return ReferenceRange(*VALID_RANGES[signal]).contains_values(values)


def extract_signal_series(chart: Chart, signal: str, until: float, as_of: float) -> SignalSeries:
    documented_times = [np.empty(0)]
    values = [np.empty(0)]
    for names, minutes, frames in chart.vitals_frames.iter_frames(-math.inf, until):
        for column, name in enumerate(names, start=1):  # column 0 is the occurred time
            if normalize_name(name) == signal:
                documented_times.append(minutes)
                values.append(frames[:, column])
    entry_readings = [
        (timestamp, value)
        for name, timestamp, value in _iter_entry_readings(chart, -math.inf, until, as_of)
        if name == signal
    ]
    if entry_readings:
        timestamps, entry_values = np.transpose(entry_readings)
        documented_times.append(timestamps)
        values.append(entry_values)
    return SignalSeries(np.concatenate(documented_times), np.concatenate(values))


def find_implausible_signals(
    chart: Chart, timestamps: FloatArray, reference_ranges: Mapping[str, ReferenceRange]
) -> dict[str, BoolArray]:
    """Return, for each signal with recent readings that were never validated, a mask over `timestamps`."""
    last_time = float(timestamps[-1])
    implausible_masks = {}
    for signal in _find_out_of_range_signals(
        chart, float(timestamps[0]) - _RECENT_WINDOW_SECONDS, last_time, reference_ranges
    ):
        series = extract_signal_series(chart, signal, last_time, last_time)
        validation_time = series.find_validation_time(reference_ranges[signal])
        if validation_time <= timestamps[0]:
            continue
        out_of_range_times = np.sort(
            series.documented_times[~reference_ranges[signal].contains_values(series.values) & (series.values != 0)]
        )
        has_recent_reading = np.searchsorted(out_of_range_times, timestamps, "right") > np.searchsorted(
            out_of_range_times, timestamps - _RECENT_WINDOW_SECONDS, "right"
        )
        implausible_masks[signal] = (
            has_recent_reading
            & (timestamps >= out_of_range_times[0] + _MIN_OUT_OF_RANGE_SECONDS)
            & (timestamps < validation_time)
        )
    return implausible_masks


def _find_out_of_range_signals(
    chart: Chart, after: float, until: float, reference_ranges: Mapping[str, ReferenceRange]
) -> set[str]:
    """Return the signals with a non-zero value out of range in (`after`, `until`].

    The result is nearly always empty, and for a few minutes of one case pure Python is faster than NumPy.
    """
    readings: list[tuple[str, list[float]]] = [
        (name, [value]) for name, _, value in _iter_entry_readings(chart, after, until, until)
    ]
    for names, _, frames in chart.vitals_frames.iter_frames(after, until):
        readings += zip(map(normalize_name, names), frames.T[1:].tolist(), strict=True)
    out_of_range_signals = set()
    for signal, values in readings:
        if signal in reference_ranges:
            low, high = reference_ranges[signal]
            if (min(values) < low or max(values) > high) and any(
                not low <= reading <= high for reading in values if reading
            ):
                out_of_range_signals.add(signal)
    return out_of_range_signals


def _iter_entry_readings(chart: Chart, after: float, until: float, as_of: float) -> Iterator[tuple[str, float, float]]:
    """Yield (signal, documented time, value) for readings that have an id and are therefore not in a frame."""
    for entry in chart.get_documented_entries(after, until):
        if entry.values and entry.is_valid_at(as_of):
            for name, value in entry.values.items():
                yield normalize_name(name), entry.documented_time, value
