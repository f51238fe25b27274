"""Infers when a site's working days start from its first-case start times, since records may lack a time zone."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.time import DAY, HOUR, MINUTE

# The assumed local start hour of a site.
DEFAULT_DAY_START_HOUR = 8
# A working day includes this much time before its first-case start.
_DAY_BOUNDARY_LEAD_SECONDS = 3 * HOUR
_TIMES_OF_DAY = np.arange(0, DAY, 5 * MINUTE)
# The bandwidth of the kernel density estimate of first-case start times.
_KERNEL_BANDWIDTH_SECONDS = 30 * MINUTE
# First starts further than this from the mode are ignored when detecting clock changes.
_MAX_START_OFFSET_SECONDS = 1.5 * HOUR
# The number of neighbouring room-days used to detect daylight saving time.
_MEDIAN_FILTER_SIZE = 21
# UTC offsets are assumed to lie in the 24 hours from this one.
_MIN_UTC_OFFSET_SECONDS = -10.5 * HOUR
_EPOCH_WEEKDAY = 3  # Thursday


class DayStartEstimator:
    """Estimates each day's start as the modal first-case start time, adjusted for daylight saving time."""

    def __init__(self, first_starts: Sequence[float]) -> None:
        starts = np.sort(first_starts)
        from scipy.ndimage import median_filter  # slow to import, and needed only for training

        density = [
            np.exp(-((_wrap_to_half_day(starts - time_of_day) / _KERNEL_BANDWIDTH_SECONDS) ** 2)).sum()
            for time_of_day in _TIMES_OF_DAY
        ]
        mode = float(_TIMES_OF_DAY[np.argmax(density)])
        offsets = _wrap_to_half_day(starts - mode)
        is_near = np.abs(offsets) <= _MAX_START_OFFSET_SECONDS
        offsets = offsets[is_near]
        smoothed_offsets = median_filter(offsets, size=min(_MEDIAN_FILTER_SIZE, len(offsets)), mode="reflect")
        self._starts = starts[is_near]
        self._clock_changes = np.round(smoothed_offsets / HOUR) * HOUR
        self._time_of_day = mode + float(np.median(offsets - self._clock_changes))

    def estimate_day_start(self, timestamp: float) -> float:
        """Return the start of the working day that contains `timestamp`."""
        day = (timestamp - self._time_of_day + _DAY_BOUNDARY_LEAD_SECONDS) // DAY
        unadjusted_start = day * DAY + self._time_of_day
        change = self._clock_changes.take(
            self._starts.searchsorted(unadjusted_start - _DAY_BOUNDARY_LEAD_SECONDS), mode="clip"
        )
        return unadjusted_start + float(change)

    def select_reference_day_start(self) -> float:
        """Return the start of a day far from any clock change, which a time zone converts to the local start time."""
        runs = groupby(range(len(self._starts)), key=self._clock_changes.item)
        longest_run = max((list(indices) for _, indices in runs), key=len)
        return self.estimate_day_start(float(self._starts[longest_run[len(longest_run) // 2]]))

    def compute_weekday(self, day_start: float) -> int:
        """Return the weekday (Monday is 0) in the time zone that puts `day_start` at `DEFAULT_DAY_START_HOUR`."""
        raw_offset = DEFAULT_DAY_START_HOUR * HOUR - self._time_of_day
        utc_offset = (raw_offset - _MIN_UTC_OFFSET_SECONDS) % DAY + _MIN_UTC_OFFSET_SECONDS
        return int((day_start + utc_offset) // DAY + _EPOCH_WEEKDAY) % 7


def _wrap_to_half_day(seconds: FloatArray) -> FloatArray:
    """Wrap `seconds` modulo one day into [-12 hours, 12 hours)."""
    return (seconds + DAY / 2) % DAY - DAY / 2
