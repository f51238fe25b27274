"""Scores the hourly room end-time forecasts against baselines, and the forecast counts of running rooms."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import date
from statistics import fmean
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import HOUR, MINUTE
from orcast.evaluation.rooms.queries import RoomQuery
from orcast.evaluation.rooms.scorer import RoomForecastSample
from orcast.evaluation.scores import (
    ReportModel,
    SerializedInterval,
    bootstrap_mean,
    bootstrap_ratio,
    compute_crps,
)
from orcast.optimization.relief import (
    compute_count_distribution,
    compute_running_probabilities,
    forecast_running_room_counts,
)
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX, QUANTILE_LEVELS
from orcast.schemas.rooms import Room

_MISSING_FORECAST_QUANTILES = [0.0] * len(QUANTILE_LEVELS)
# The bootstrap resamples whole site-days. With fewer than this many, it resamples room-days instead.
_MIN_DAYS_FOR_DAY_BOOTSTRAP = 10
_HOURS_AHEAD = (1, 2, 3, 4, 5, 6)
# A count with less variance than this is nearly certain, and is uninformative about coverage.
_MIN_COUNT_VARIANCE = 0.2


class ForecasterScores(ReportModel):
    """One forecaster's scores.

    Attributes:
        crps: The mean CRPS, in minutes.
        error: The mean absolute error of the median, in minutes.
        bias: The mean of the median minus the outcome, in minutes.
        coverage: The fraction of outcomes inside the 80% interval.
    """

    crps: float
    error: float
    bias: float
    coverage: SerializedInterval


class DayErrors(ReportModel):
    """The mean CRPS of each forecaster on one site-day, in minutes."""

    site: str
    day: date
    forecasts: int
    model: float
    lightgbm: float | None


class ScheduleComparison(ReportModel):
    """Mean absolute errors in minutes for fully scheduled rooms. `ratio` is the model's over the schedule's."""

    forecasts: int
    model: float
    shifted_schedule: float
    ratio: SerializedInterval


class RoomCountScores(ReportModel):
    """Scores of the number of rooms running one to six hours ahead, excluding near-certain counts.

    Attributes:
        forecasts: The number of counts scored.
        coverage: The fraction inside the range that the board shows.
        stated: The mean predicted probability of that range.
        exact_coverage: The coverage of the 80% interval, with fractional credit for a count at either bound, since an
            interval of integers cannot have a probability of exactly 80%.
    """

    forecasts: int
    coverage: float
    stated: float
    exact_coverage: float


class HourlyScores(ReportModel):
    """The `rooms.hourly` section of report.json. A missing forecast is scored as zero remaining minutes."""

    forecasts: int
    room_days: int
    missing_forecast_count: Annotated[int, Field(alias="given_up")]
    model: ForecasterScores
    lightgbm: ForecasterScores | None
    model_over_lightgbm: SerializedInterval | None
    against_schedule: ScheduleComparison | None
    counts: RoomCountScores | None
    days: list[DayErrors]


class _CountOutcome(NamedTuple):
    is_covered: bool
    stated_probability: float
    fractional_coverage: float


def compute_hourly_scores(
    queries: Sequence[RoomQuery], samples: Iterable[RoomForecastSample], lightgbm_quantiles: FloatArray | None
) -> HourlyScores:
    """Score the model's room forecasts.

    Args:
        queries: The rooms and times to score, with their outcomes.
        samples: The model's forecasts, from a replay that sampled the times of `queries`.
        lightgbm_quantiles: The baseline's remaining minutes, with one row for each query, or None.
    """
    samples_by_key = {(item.room.site, item.room.room, item.room.as_of.timestamp()): item for item in samples}
    matched_samples = [samples_by_key.get((item.room_day.site, item.room_day.room, item.timestamp)) for item in queries]
    messages = [sample.room if sample else None for sample in matched_samples]
    quantiles = np.array([room.remaining_quantiles if room else _MISSING_FORECAST_QUANTILES for room in messages])
    actual_minutes = np.array([query.remaining_minutes for query in queries])

    day_indices = _encode_groups([(query.room_day.site, query.room_day.day) for query in queries])
    room_day_indices = _encode_groups([query.room_day for query in queries])
    groups = day_indices if day_indices.max() + 1 >= _MIN_DAYS_FOR_DAY_BOOTSTRAP else room_day_indices
    model_errors = compute_crps(quantiles, actual_minutes)
    baseline_errors = None if lightgbm_quantiles is None else compute_crps(lightgbm_quantiles, actual_minutes)
    return HourlyScores(
        forecasts=len(queries),
        room_days=room_day_indices.max() + 1,
        missing_forecast_count=messages.count(None),
        model=_score_forecaster(quantiles, actual_minutes, groups),
        lightgbm=None if lightgbm_quantiles is None else _score_forecaster(lightgbm_quantiles, actual_minutes, groups),
        model_over_lightgbm=None
        if baseline_errors is None
        else bootstrap_ratio(model_errors, baseline_errors, groups).round(3),
        against_schedule=_compare_with_schedule(matched_samples, quantiles, actual_minutes, groups),
        counts=_score_room_counts(queries, messages),
        days=list(_iter_day_errors(queries, day_indices, model_errors, baseline_errors)),
    )


def _encode_groups(keys: Sequence[Hashable]) -> IndexArray:
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys])


def _iter_day_errors(
    queries: Sequence[RoomQuery], day_indices: IndexArray, model_errors: FloatArray, baseline_errors: FloatArray | None
) -> Iterator[DayErrors]:
    for day_index in range(day_indices.max() + 1):
        rows = np.flatnonzero(day_indices == day_index)
        room_day = queries[rows[0]].room_day
        yield DayErrors(
            site=room_day.site,
            day=room_day.day,
            forecasts=len(rows),
            model=round(model_errors[rows].mean(), 2),
            lightgbm=None if baseline_errors is None else round(baseline_errors[rows].mean(), 2),
        )


def _compare_with_schedule(
    samples: Sequence[RoomForecastSample | None], quantiles: FloatArray, actual_minutes: FloatArray, groups: IndexArray
) -> ScheduleComparison | None:
    shifted_minutes = np.array([_get_shifted_remaining_minutes(sample) for sample in samples])
    rows = np.flatnonzero(~np.isnan(shifted_minutes))
    if len(rows) == 0:
        return None
    model_errors = np.abs(quantiles[:, MEDIAN_INDEX] - actual_minutes)[rows]
    baseline_errors = np.abs(shifted_minutes - actual_minutes)[rows]
    return ScheduleComparison(
        forecasts=len(rows),
        model=round(model_errors.mean(), 1),
        shifted_schedule=round(baseline_errors.mean(), 1),
        ratio=bootstrap_ratio(model_errors, baseline_errors, groups[rows]).round(3),
    )


def _get_shifted_remaining_minutes(sample: RoomForecastSample | None) -> float:
    if sample is None or sample.shifted_end is None:
        return np.nan
    return (sample.shifted_end - sample.room.as_of.timestamp()) / MINUTE


def _score_forecaster(quantiles: FloatArray, actual_minutes: FloatArray, groups: IndexArray) -> ForecasterScores:
    signed_errors = quantiles[:, MEDIAN_INDEX] - actual_minutes
    is_covered = (quantiles[:, P10_INDEX] <= actual_minutes) & (actual_minutes <= quantiles[:, P90_INDEX])
    return ForecasterScores(
        crps=round(compute_crps(quantiles, actual_minutes).mean(), 2),
        error=round(np.abs(signed_errors).mean(), 1),
        bias=round(signed_errors.mean(), 1),
        coverage=bootstrap_mean(is_covered.astype(float), groups).round(3),
    )


def _score_room_counts(queries: Sequence[RoomQuery], messages: Sequence[Room | None]) -> RoomCountScores | None:
    queries_by_time = defaultdict(list)
    for query, room in zip(queries, messages, strict=True):
        queries_by_time[query.room_day.site, query.timestamp].append((query, room))
    outcomes: list[_CountOutcome] = []
    for (_, now), site_queries in queries_by_time.items():
        ends = [now + query.remaining_minutes * MINUTE for query, _ in site_queries]
        outcomes += _iter_count_outcomes(now, [room for _, room in site_queries if room], ends)
    if not outcomes:
        return None
    return RoomCountScores(
        forecasts=len(outcomes),
        coverage=round(fmean(outcome.is_covered for outcome in outcomes), 3),
        stated=round(fmean(outcome.stated_probability for outcome in outcomes), 3),
        exact_coverage=round(fmean(outcome.fractional_coverage for outcome in outcomes), 3),
    )


def _iter_count_outcomes(
    now: float, rooms: Sequence[Room], actual_end_times: Sequence[float]
) -> Iterator[_CountOutcome]:
    timestamps = [now + hours * HOUR for hours in _HOURS_AHEAD]
    distributions = compute_count_distribution(compute_running_probabilities(rooms, timestamps))
    for timestamp, displayed_count, probabilities in zip(
        timestamps, forecast_running_room_counts(rooms, timestamps), distributions, strict=True
    ):
        possible_counts = np.arange(len(probabilities))
        if probabilities @ (possible_counts - probabilities @ possible_counts) ** 2 < _MIN_COUNT_VARIANCE:
            continue
        actual_count = sum(end > timestamp for end in actual_end_times)
        cdf_below = probabilities[:actual_count].sum()
        cdf_at = probabilities[: actual_count + 1].sum()
        overlap = min(cdf_at, QUANTILE_LEVELS[P90_INDEX]) - max(cdf_below, QUANTILE_LEVELS[P10_INDEX])
        fractional_coverage = overlap / (cdf_at - cdf_below) if overlap > 0 else 0.0
        yield _CountOutcome(
            displayed_count.low <= actual_count <= displayed_count.high, displayed_count.chance, fractional_coverage
        )
