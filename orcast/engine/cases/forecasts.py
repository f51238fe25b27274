"""Conversion of a forecaster's distributions to `Forecast` messages, with a fallback for failures."""

import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter
from scipy.special import ndtri

from orcast.common.arrays import BoolArray, FloatArray
from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.config.sites import Site, resolve_site_name
from orcast.models.forecaster import ForecastCache, Forecaster, ForecastRequest, RemainingTimeDistribution
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS, Forecast, Overrun
from orcast.schemas.records import CaseRecord

_MIN_REMAINING_MINUTES = 0.01
_MAX_BATCH_ROWS = 25_000
_MIN_HORIZON_SECONDS = 1e-3
_MIN_VARIANCE = 1e-10
_FLAG_THRESHOLD = 0.5
_FORECASTS_ADAPTER = TypeAdapter(list[Forecast])

# Log moments are integrated over the published quantiles plus two in each tail, interpolated linearly in z.
_EXTENDED_LEVELS = np.array([0.001, 0.012, *QUANTILE_LEVELS, 0.988, 0.999])
_PUBLISHED_LEVELS_SLICE = slice(2, -2)  # selects QUANTILE_LEVELS
_Z_GRID = np.linspace(-3.09, 3.09, 201)
_DENSITY = np.exp(-(_Z_GRID**2) / 2) / np.exp(-(_Z_GRID**2) / 2).sum()
_INTERPOLATION = np.array([np.interp(_Z_GRID, ndtri(_EXTENDED_LEVELS), unit) for unit in np.eye(len(_EXTENDED_LEVELS))])
_MEAN_WEIGHTS = _INTERPOLATION @ _DENSITY
_SQUARE_WEIGHTS = (_INTERPOLATION * _DENSITY) @ _INTERPOLATION.T / (_DENSITY @ _Z_GRID**2)


class ForecastResult(NamedTuple):
    """The result of one forecast request.

    Attributes:
        forecasts: One forecast per requested time.
        cache: The forecaster's state after the last of them.
        failure: Why the fallback was used, if it was. It contains no record content.
    """

    forecasts: list[Forecast]
    cache: ForecastCache | None
    failure: str | None = None


class DurationEstimate(NamedTuple):
    """The quantiles of a waiting case's total duration, in minutes."""

    quantiles: list[float]
    is_out_of_distribution: bool
    failure: str | None


NO_ESTIMATE = DurationEstimate(quantiles=[], is_out_of_distribution=False, failure=None)


class _NonFiniteForecastError(ArithmeticError):
    """The forecaster returned NaN or infinity."""


def forecast_requests(
    forecaster: Forecaster,
    requests: Sequence[ForecastRequest],
    caches: Sequence[ForecastCache | None],
    sites: Mapping[str, Site],
) -> Iterator[ForecastResult]:
    """Yield a result for each of `requests`, resuming from `caches`. Only a request that fails uses the fallback."""
    batch_start = 0
    row_count = 0
    for batch_end, request in enumerate(requests, 1):
        row_count += len(request.timestamps)
        if row_count >= _MAX_BATCH_ROWS or batch_end == len(requests):
            yield from _forecast_with_fallback(
                forecaster, requests[batch_start:batch_end], caches[batch_start:batch_end], sites
            )
            batch_start = batch_end
            row_count = 0


def _forecast_with_fallback(
    forecaster: Forecaster,
    requests: Sequence[ForecastRequest],
    caches: Sequence[ForecastCache | None],
    sites: Mapping[str, Site],
) -> list[ForecastResult]:
    try:
        distribution, new_caches = forecaster.forecast_incrementally(requests, caches)
        out_of_distribution_mask = forecaster.detect_out_of_distribution(
            [request.booking for request in requests], new_caches
        )
        by_request = _build_forecasts(
            forecaster, distribution, requests, sites, out_of_distribution_mask, is_fallback=False
        )
        return [ForecastResult(forecasts, cache) for forecasts, cache in zip(by_request, new_caches, strict=True)]
    except Exception as error:
        if forecaster.fallback is None:
            raise
        failure = _describe_failure(error)
    if len(requests) == 1:
        distribution = forecaster.fallback.forecast(requests)
        out_of_distribution_mask = forecaster.fallback.detect_out_of_distribution([requests[0].booking])
        [forecasts] = _build_forecasts(
            forecaster, distribution, requests, sites, out_of_distribution_mask, is_fallback=True
        )
        return [ForecastResult(forecasts, cache=None, failure=failure)]
    # Bisect the batch to isolate the failing request. The caches may be the cause, so they are discarded.
    midpoint = len(requests) // 2
    results = []
    for half in (requests[:midpoint], requests[midpoint:]):
        results += _forecast_with_fallback(forecaster, half, [None] * len(half), sites)
    return results


def estimate_durations(forecaster: Forecaster, bookings: Sequence[CaseRecord]) -> list[DurationEstimate]:
    """Return a duration estimate for each of `bookings`. Only a booking that fails uses the fallback."""
    if not bookings:
        return []
    try:
        return _build_estimates(forecaster, bookings, failure=None)
    except Exception as error:
        if forecaster.fallback is None:
            raise
        if len(bookings) == 1:
            return _build_estimates(forecaster.fallback, bookings, failure=_describe_failure(error))
    midpoint = len(bookings) // 2
    return estimate_durations(forecaster, bookings[:midpoint]) + estimate_durations(forecaster, bookings[midpoint:])


def _build_estimates(
    forecaster: Forecaster, bookings: Sequence[CaseRecord], failure: str | None
) -> list[DurationEstimate]:
    quantiles = forecaster.predict_durations(bookings)
    if not np.isfinite(quantiles).all():
        raise _NonFiniteForecastError
    rows = zip(quantiles.round(3).tolist(), forecaster.detect_out_of_distribution(bookings).tolist(), strict=True)
    return [DurationEstimate(minutes, is_out_of_distribution, failure) for minutes, is_out_of_distribution in rows]


def _describe_failure(error: Exception) -> str:
    """Return the type and source location of `error`. Its message is omitted because it could quote a record."""
    if isinstance(error, _NonFiniteForecastError):
        return "the forecast contains NaN or infinity"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}, {frame.filename}:{frame.lineno}"


def _build_forecasts(
    forecaster: Forecaster,
    distribution: RemainingTimeDistribution,
    requests: Sequence[ForecastRequest],
    sites: Mapping[str, Site],
    out_of_distribution_mask: BoolArray,
    *,
    is_fallback: bool,
) -> list[list[Forecast]]:
    timestamps = np.concatenate([request.timestamps for request in requests])
    elapsed = np.concatenate([request.elapsed_minutes for request in requests])
    quantiles = np.maximum(distribution.quantiles(_EXTENDED_LEVELS), _MIN_REMAINING_MINUTES)
    shift_ends = _build_shift_end_matrix(requests, sites)
    probabilities = _compute_overrun_probabilities(distribution, shift_ends - timestamps[:, None])
    if not (np.isfinite(quantiles).all() and np.isfinite(probabilities).all()):
        raise _NonFiniteForecastError
    mus, sigmas = _compute_log_moments(elapsed[:, None] + quantiles)

    published_quantiles = quantiles[:, _PUBLISHED_LEVELS_SLICE].round(3)
    rows = zip(
        map(to_utc_datetime, timestamps.tolist()),
        elapsed.round(3).tolist(),
        published_quantiles.tolist(),
        mus.round(5).tolist(),
        sigmas.round(5).tolist(),
        (timestamps + published_quantiles[:, MEDIAN_INDEX] * MINUTE).round().astype(int).tolist(),
        _build_overruns(timestamps, shift_ends, probabilities),
        strict=True,
    )
    by_request = []
    for request, is_out_of_distribution in zip(requests, out_of_distribution_mask.tolist(), strict=True):
        common_fields = {
            "case_id": request.chart.case_id,
            "site": request.booking.site,
            "room": request.booking.room or None,
            "state": "running",
            "span": forecaster.span.name,
            "model": forecaster.id,
            "fallback": is_fallback,
            "unfamiliar": is_out_of_distribution,
        }
        forecast_fields = [
            {
                **common_fields,
                "as_of": as_of,
                "elapsed_minutes": elapsed_minutes,
                "remaining_quantiles": remaining_quantiles,
                "lognormal": {"mu": mu, "sigma": sigma},
                "expected_end": to_utc_datetime(expected_end),
                "overruns": overruns,
            }
            for as_of, elapsed_minutes, remaining_quantiles, mu, sigma, expected_end, overruns in islice(
                rows, len(request.timestamps)
            )
        ]
        by_request.append(_FORECASTS_ADAPTER.validate_python(forecast_fields))
    return by_request


def _compute_log_moments(total_minutes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and standard deviation of log `total_minutes` per row, from quantiles at `_EXTENDED_LEVELS`."""
    log_minutes = np.log(total_minutes)
    mean = log_minutes @ _MEAN_WEIGHTS
    centred = log_minutes - mean[:, None]
    variance = (centred @ _SQUARE_WEIGHTS * centred).sum(axis=1)
    return mean, np.sqrt(np.maximum(variance, _MIN_VARIANCE))


def _compute_overrun_probabilities(distribution: RemainingTimeDistribution, horizon_seconds: FloatArray) -> FloatArray:
    if horizon_seconds.size == 0:
        return np.empty_like(horizon_seconds)
    return distribution.survival(np.clip(horizon_seconds, _MIN_HORIZON_SECONDS, DAY) / MINUTE).round(4)


def _build_overruns(timestamps: FloatArray, shift_ends: FloatArray, probabilities: FloatArray) -> list[list[Overrun]]:
    """Return each row's overruns, for its `shift_ends` in the day after its timestamp."""
    is_included = (timestamps[:, None] < shift_ends) & (shift_ends <= timestamps[:, None] + DAY)
    overruns = list(map(_build_overrun, shift_ends[is_included].tolist(), probabilities[is_included].tolist()))
    return [overruns[start:end] for start, end in pairwise([0, *is_included.sum(axis=1).cumsum().tolist()])]


@lru_cache(maxsize=1024)
def _build_overrun(shift_end: float, probability: float) -> Overrun:
    """Return a cached `Overrun`. Most are identical, since a distant shift end has probability 0."""
    return Overrun(shift_end=to_utc_datetime(shift_end), probability=probability, flag=probability > _FLAG_THRESHOLD)


def _build_shift_end_matrix(requests: Sequence[ForecastRequest], sites: Mapping[str, Site]) -> FloatArray:
    """Return one row per forecast time, with its request's shift ends up to a day ahead, padded with infinity."""
    by_request = [
        _get_request_shift_ends(request, sites.get(resolve_site_name(request.booking.site, sites)))
        for request in requests
    ]
    max_count = max(map(len, by_request))
    padded = np.array([ends + [math.inf] * (max_count - len(ends)) for ends in by_request])
    return np.repeat(padded, [len(request.timestamps) for request in requests], axis=0)


def _get_request_shift_ends(request: ForecastRequest, site: Site | None) -> list[float]:
    if site is None:
        return []
    return list(
        site.get_shift_ends_between(
            request.booking.room or None, float(request.timestamps[0]), float(request.timestamps[-1]) + DAY
        )
    )
