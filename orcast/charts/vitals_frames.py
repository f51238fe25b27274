"""Compact storage of a case's vitals: the newest frame documented in each clock minute."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_SIGNAL_SETS_PER_CASE
from orcast.common.time import MINUTE


def ceil_to_minute(timestamp: float) -> float:
    """Round `timestamp` up to a whole minute, which is the first tick that can observe it."""
    return math.ceil(timestamp / MINUTE) * MINUTE


class _FrameSeries:
    """The frames of one set of signals: a row of (occurred time, value, ...) for each minute that has a frame."""

    __slots__ = ("key", "minutes", "rows", "width")

    def __init__(self, names: tuple[str, ...]) -> None:
        self.key = blake2b(repr(names).encode(), digest_size=6).hexdigest()
        self.width = len(names) + 1
        self.minutes = array("d")
        self.rows = array("d")


class VitalsFrames:
    """Vitals downsampled to one frame a minute, the network's resolution, so memory is independent of sample rate."""

    __slots__ = ("_series_by_signals",)

    def __init__(self) -> None:
        self._series_by_signals: dict[tuple[str, ...], _FrameSeries] = {}

    def add_frame(self, documented_time: float, occurred_time: float, values: dict[str, float]) -> str | None:
        """Store the frame if it is the newest of its minute. Return its storage key, or None if it is discarded."""
        names = tuple(sorted(values))
        series = self._series_by_signals.get(names)
        if series is None:
            if len(self._series_by_signals) >= MAX_SIGNAL_SETS_PER_CASE:
                raise OrcastError(f"the case exceeds the limit of {MAX_SIGNAL_SETS_PER_CASE:,} distinct signal sets")
            series = self._series_by_signals[names] = _FrameSeries(names)
        minute = ceil_to_minute(documented_time)
        minutes = series.minutes
        row = [occurred_time, *map(values.__getitem__, names)]
        if not minutes or minutes[-1] < minute:
            minutes.append(minute)
            series.rows.fromlist(row)
        else:
            index = bisect_left(minutes, minute)
            start_index = end_index = index * series.width
            if minutes[index] == minute:
                end_index += series.width
                if row <= series.rows[start_index:end_index].tolist():
                    return None
            else:
                minutes.insert(index, minute)
            series.rows[start_index:end_index] = array("d", row)
        return f"{series.key}@{int(minute)}"

    def iter_frames(self, after: float, until: float) -> Iterator[tuple[tuple[str, ...], FloatArray, FloatArray]]:
        """Yield (signal names, minute timestamps, rows) for each set of signals with frames in (`after`, `until`]."""
        for names, series in self._series_by_signals.items():
            start_index = bisect_right(series.minutes, after)
            end_index = bisect_right(series.minutes, until)
            if start_index < end_index:
                rows = np.frombuffer(series.rows[start_index * series.width : end_index * series.width])
                yield names, np.frombuffer(series.minutes[start_index:end_index]), rows.reshape(-1, series.width)

    def copy_between(self, after: float, until: float) -> "VitalsFrames":
        """Return a copy of the frames whose minute is in (`after`, `until`]."""
        copied_frames = VitalsFrames()
        for names, series in self._series_by_signals.items():
            start_index = bisect_right(series.minutes, after)
            end_index = bisect_right(series.minutes, until)
            if start_index < end_index:
                copied_series = copied_frames._series_by_signals[names] = _FrameSeries(names)
                copied_series.minutes = series.minutes[start_index:end_index]
                copied_series.rows = series.rows[start_index * series.width : end_index * series.width]
        return copied_frames

    def get_first_minutes(self) -> dict[tuple[str, ...], float]:
        return {names: series.minutes[0] for names, series in self._series_by_signals.items()}

    def get_last_minute(self, until: float) -> float:
        """Return the last minute up to `until` that has a frame, or minus infinity."""
        last_minute = -math.inf
        for series in self._series_by_signals.values():
            if count := bisect_right(series.minutes, until):
                last_minute = max(last_minute, series.minutes[count - 1])
        return last_minute
