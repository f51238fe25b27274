"""Relief priorities at each shift end, and the distribution of the number of running rooms."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
from pydantic import Field
from scipy.special import ndtr, ndtri

from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message
from orcast.schemas.rooms import Room

# The minimum overrun probability for a room to appear on a relief list.
_MIN_OVERRUN_PROBABILITY = 0.25
# The minimum probability of finishing near the handover for `about_to_finish`.
_MIN_FINISH_PROBABILITY = 0.7
_TARGET_COVERAGE = 0.8
_PERCENTILES = (0.1, 0.5, 0.9)
# The correlation of two rooms' forecast errors on one day, and equally weighted values of their common factor.
_ROOM_ERROR_CORRELATION = 0.1
_DAY_FACTOR_GRID = ndtri((np.arange(25) + 0.5) / 25)
_MAX_EXACT_ROOM_COUNT = 60


class ReliefRoom(Message):
    room: str
    probability: float
    overtime_minutes: float
    expected_end: Instant
    about_to_finish: bool = Field(description="It should end within `handover_minutes` of the handover")
    relieved: bool


class Relief(Message):
    """The rooms that may be running at a shift end, by descending overtime, with relieved rooms last."""

    shift_end: Instant
    rooms: list[ReliefRoom]


class RoomsRunning(Message):
    """The expected number of running rooms at a time, and the interval whose coverage is nearest to 80%."""

    at: Instant
    expected: float
    low: int
    high: int
    chance: float = Field(description="That the count will be from `low` to `high`")


def build_relief_lists(rooms: Iterable[Room], site: Site, now: float) -> list[Relief]:
    """Return a ranked list of `rooms` for each shift end left today, and for each from which a room is in overtime."""
    rooms_by_shift_end: dict[float, list[ReliefRoom]] = defaultdict(list)
    day_end = site.get_day_end(now)
    for room in rooms:
        if room.expected_end is None:
            continue
        end_forecast = RoomEndForecast.from_room_message(room)
        is_in_overtime = False
        for overrun in room.overruns:
            shift_end = overrun.shift_end.timestamp()
            if is_in_overtime and shift_end <= now:
                continue
            is_in_overtime = shift_end <= now and not overrun.relieved
            if overrun.probability >= _MIN_OVERRUN_PROBABILITY or overrun.relieved:
                entry = ReliefRoom(
                    room=room.room,
                    probability=overrun.probability,
                    overtime_minutes=overrun.overtime_minutes,
                    expected_end=room.expected_end,
                    about_to_finish=_is_ending_near(end_forecast, max(shift_end, now), site.handover_minutes * MINUTE),
                    relieved=overrun.relieved,
                )
                rooms_by_shift_end[shift_end].append(entry)
            elif now < shift_end < day_end:
                rooms_by_shift_end.setdefault(shift_end, [])
    return [
        Relief(
            shift_end=to_utc_datetime(shift_end),
            rooms=sorted(rooms_by_shift_end[shift_end], key=_build_priority_sort_key),
        )
        for shift_end in sorted(rooms_by_shift_end)
    ]


def _is_ending_near(end_forecast: RoomEndForecast, handover_time: float, margin_seconds: float) -> bool:
    finish_probability = 1 - end_forecast.compute_overrun_probability(handover_time + margin_seconds)
    return (
        end_forecast.median_end_time > handover_time - margin_seconds and finish_probability >= _MIN_FINISH_PROBABILITY
    )


def _build_priority_sort_key(room: ReliefRoom) -> tuple[bool, float, str]:
    return room.relieved, -room.overtime_minutes, room.room


def forecast_running_room_counts(rooms: Iterable[Room], timestamps: Sequence[float]) -> list[RoomsRunning]:
    """Return the expected number of running `rooms`, with an interval, at each of `timestamps`."""
    running_probabilities = compute_running_probabilities(rooms, timestamps)
    pmf = compute_count_distribution(running_probabilities)
    return [
        _summarize_count(*arguments)
        for arguments in zip(timestamps, running_probabilities.sum(axis=0).tolist(), pmf, strict=True)
    ]


def compute_running_probabilities(rooms: Iterable[Room], timestamps: Sequence[float]) -> FloatArray:
    """Return the probability of running, with a row per room that has work and a column per timestamp."""
    rows = []
    for room in rooms:
        if room.remaining_quantiles:
            end_forecast = RoomEndForecast.from_room_message(room)
            start_time = room.cases[0].expected_start.timestamp() if room.state == "waiting" else 0.0
            rows.append(
                [
                    end_forecast.compute_overrun_probability(timestamp) if timestamp >= start_time else 0.0
                    for timestamp in timestamps
                ]
            )
    return np.reshape(rows, (len(rows), len(timestamps)))


def compute_count_distribution(running_probabilities: FloatArray) -> FloatArray:
    """Return the PMF of the number of running rooms.

    Rooms are correlated through a one-factor Gaussian copula, and are independent given the day's factor.

    Args:
        running_probabilities: An array of shape (rooms, timestamps).

    Returns:
        An array of shape (timestamps, rooms + 1).
    """
    thresholds = ndtri(running_probabilities)[:, np.newaxis]
    day_effects = np.sqrt(_ROOM_ERROR_CORRELATION) * _DAY_FACTOR_GRID[:, np.newaxis]
    # The shape is (rooms, factor values, timestamps).
    conditional_probabilities = ndtr((thresholds + day_effects) / np.sqrt(1 - _ROOM_ERROR_CORRELATION))
    pmf = (
        _compute_exact_pmf(conditional_probabilities)
        if len(running_probabilities) <= _MAX_EXACT_ROOM_COUNT
        else _approximate_normal_pmf(conditional_probabilities)
    )
    return np.asarray(pmf.mean(axis=0))


def _compute_exact_pmf(probabilities: FloatArray) -> FloatArray:
    """Return the Poisson binomial PMF of the sum over the first axis of `probabilities`, as a new last axis."""
    pmf = np.zeros((*probabilities.shape[1:], len(probabilities) + 1))
    pmf[..., 0] = 1.0
    for running_probabilities in probabilities[..., np.newaxis]:
        shifted_pmf = np.roll(pmf, 1, axis=-1)
        pmf = pmf * (1 - running_probabilities) + shifted_pmf * running_probabilities
    return pmf


def _approximate_normal_pmf(probabilities: FloatArray) -> FloatArray:
    """Return the normal approximation of `_compute_exact_pmf`, in linear instead of quadratic time."""
    mean = probabilities.sum(axis=0)[..., np.newaxis]
    standard_deviation = np.sqrt((probabilities * (1 - probabilities)).sum(axis=0))[..., np.newaxis]
    cdf = ndtr((np.arange(len(probabilities)) + 0.5 - mean) / (standard_deviation + 1e-9))
    return np.asarray(np.diff(cdf, prepend=0.0, append=1.0))


def _summarize_count(timestamp: float, expected_count: float, probabilities: FloatArray) -> RoomsRunning:
    """Summarize a PMF. A discrete percentile interval overcovers, so each bound is tightened by one if that is nearer
    80%.
    """
    lowest, median, highest = probabilities.cumsum().searchsorted(_PERCENTILES).tolist()
    ranges = product((lowest, min(lowest + 1, median)), (highest, max(highest - 1, median)))
    coverage = {(low, high): float(probabilities[low : high + 1].sum()) for low, high in ranges}
    low, high = min(coverage, key=lambda bounds: abs(coverage[bounds] - _TARGET_COVERAGE))
    return RoomsRunning(
        at=to_utc_datetime(timestamp),
        expected=round(expected_count, 1),
        low=low,
        high=high,
        chance=round(coverage[low, high], 2),
    )
