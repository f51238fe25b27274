"""Combines a room's own estimate of its remaining time with the model's forecast, and learns the estimate's weight.

The result is a mixture, so it is wide when the two disagree. The estimate's component is log-normal, and is conditioned
on the case still running, so its weight decays once the estimated end has passed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from orcast.charts.chart import Chart
from orcast.charts.history import PastCase
from orcast.charts.room_estimates import find_room_estimate
from orcast.charts.vitals_frames import ceil_to_minute
from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.models.forecaster import ForecastRequest, RemainingTimeDistribution
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import EstimateReliability
from orcast.schemas.forecasts import QUANTILE_LEVELS
from orcast.schemas.records import ROOM_ESTIMATE

# Added to minutes before taking logarithms, so that a short estimate has an error of a few minutes.
_OFFSET_MINUTES = 5.0
# One of these that occurs after an estimate is newer evidence, and supersedes it.
_SUPERSEDING_MILESTONES = ("procedure_finish", "extubation", "room_out")
_MIN_WEIGHT = 1e-3
# The levels at which each component is tabulated to invert the mixture.
_GRID_LEVELS = ndtr(np.linspace(-3.5, 3.5, 71))
_LEVELS = np.array(QUANTILE_LEVELS)
# The prior counts as this many cases with an estimate.
_PRIOR_CASE_COUNT = 10
_MAX_FITTED_CASE_COUNT = 2000
_WEIGHT_GRID = np.linspace(0.0, 0.95, 20)
# The ratio of a normal distribution's standard deviation to its median absolute deviation.
_MAD_SCALE = 1.4826

_ForecastFunction = Callable[[Sequence[ForecastRequest]], RemainingTimeDistribution]


class _EstimateComponents(NamedTuple):
    """Log-normals of the minutes from each estimate to the end. Each field has shape (estimates, 1)."""

    age_minutes: FloatArray
    log_median: FloatArray
    log_sigma: FloatArray
    initial_weight: FloatArray

    def compute_unconditional_survival(self, minutes: FloatArray | float) -> FloatArray:
        log_minutes = np.log(self.age_minutes + minutes + _OFFSET_MINUTES)
        return np.asarray(ndtr((self.log_median - log_minutes) / self.log_sigma))

    def compute_weights(self) -> FloatArray:
        weights = self.initial_weight * self.compute_unconditional_survival(0.0)
        return np.asarray(weights / (weights + 1 - self.initial_weight))

    def compute_survival(self, minutes: FloatArray) -> FloatArray:
        return self.compute_unconditional_survival(minutes) / self.compute_unconditional_survival(0.0)

    def compute_quantiles(self, levels: FloatArray) -> FloatArray:
        z_scores = -ndtri((1 - levels) * self.compute_unconditional_survival(0.0))
        return np.asarray(np.exp(self.log_median + self.log_sigma * z_scores) - self.age_minutes - _OFFSET_MINUTES)


@dataclass(frozen=True, slots=True)
class _PooledDistribution:
    """`base`, with each of `rows` mixed with the corresponding one of `components`."""

    base: RemainingTimeDistribution
    rows: IndexArray
    components: _EstimateComponents

    def survival(self, minutes: FloatArray) -> FloatArray:
        survival = np.array(self.base.survival(minutes))
        estimate_survival = self.components.compute_survival(minutes[self.rows])
        survival[self.rows] += self.components.compute_weights() * (estimate_survival - survival[self.rows])
        return survival

    def quantiles(self, levels: FloatArray) -> FloatArray:
        quantiles = np.array(self.base.quantiles(levels))
        quantiles[self.rows] = _compute_mixture_quantiles(
            self.base.quantiles(_GRID_LEVELS)[self.rows], self.components, levels
        )
        return quantiles


def _compute_mixture_quantiles(
    base_grid: FloatArray, components: _EstimateComponents, levels: FloatArray
) -> FloatArray:
    """Invert the mixture's CDF at `levels`. `base_grid` has the model's quantiles at `_GRID_LEVELS`."""
    minutes = np.sort(np.maximum(np.hstack((base_grid, components.compute_quantiles(_GRID_LEVELS))), 0.0))
    base_cdf = np.array([np.interp(row, grid, _GRID_LEVELS) for row, grid in zip(minutes, base_grid, strict=True)])
    cdf = base_cdf + components.compute_weights() * (1 - components.compute_survival(minutes) - base_cdf)
    return np.array([np.interp(levels, row_cdf, row) for row_cdf, row in zip(cdf, minutes, strict=True)])


def pool_room_estimates(
    distribution: RemainingTimeDistribution, requests: Sequence[ForecastRequest], room_model: RoomModel
) -> RemainingTimeDistribution:
    """Mix each row of `distribution` with the room's estimate at that time. Rows with no estimate are unchanged."""
    rows = []
    parameters = []
    first_row = 0
    for request in requests:
        if request.chart.get_first_documented_time("event", ROOM_ESTIMATE) < np.inf:
            reliability = room_model.get_site_parameters(request.booking.site).estimate_reliability
            for row, timestamp in enumerate(request.timestamps.tolist(), first_row):
                if estimate := _find_active_estimate(request.chart, timestamp):
                    rows.append(row)
                    parameters.append(_build_component(estimate, reliability))
        first_row += len(request.timestamps)
    if not rows:
        return distribution
    columns = np.array(parameters).T[:, :, np.newaxis]
    is_used = _EstimateComponents(*columns).compute_weights()[:, 0] > _MIN_WEIGHT
    if not is_used.any():
        return distribution
    return _PooledDistribution(distribution, np.array(rows)[is_used], _EstimateComponents(*columns[:, is_used]))


class _ActiveEstimate(NamedTuple):
    age_minutes: float
    estimated_minutes: float


def _find_active_estimate(chart: Chart, timestamp: float) -> _ActiveEstimate | None:
    estimate = find_room_estimate(chart, timestamp)
    if estimate is None or estimate.end_time is None:
        return None
    milestones = chart.get_milestones(timestamp)
    if any(
        milestones[name].occurred_time > estimate.estimated_at for name in milestones.keys() & _SUPERSEDING_MILESTONES
    ):
        return None
    estimated_at = min(estimate.estimated_at, timestamp)
    return _ActiveEstimate((timestamp - estimated_at) / MINUTE, (estimate.end_time - estimated_at) / MINUTE)


def _build_component(estimate: _ActiveEstimate, reliability: EstimateReliability) -> tuple[float, ...]:
    log_median = float(np.log(estimate.estimated_minutes + _OFFSET_MINUTES)) + reliability.log_bias
    return estimate.age_minutes, log_median, reliability.log_sigma, reliability.weight


class _Observation(NamedTuple):
    request: ForecastRequest
    estimate: _ActiveEstimate
    remaining_minutes: float


def fit_estimate_reliability(cases: Sequence[PastCase], forecast: _ForecastFunction) -> dict[str, EstimateReliability]:
    """Fit the reliability of estimates at each site that has any, shrunk towards the prior.

    Args:
        cases: Finished cases in order of start. Only each one's first estimate is used, so they are independent.
        forecast: Forecasts without the estimates.
    """
    by_site = defaultdict(list)
    for observation in _iter_observations(cases):
        by_site[observation.request.booking.site].append(observation)
    return {site: _fit_site(observations[-_MAX_FITTED_CASE_COUNT:], forecast) for site, observations in by_site.items()}


def _iter_observations(cases: Sequence[PastCase]) -> Iterator[_Observation]:
    for case in cases:
        documented_at = case.chart.get_first_documented_time("event", ROOM_ESTIMATE)
        if documented_at >= case.stop:
            continue
        timestamp = ceil_to_minute(max(documented_at, case.start))
        if timestamp < case.stop and (estimate := _find_active_estimate(case.chart, timestamp)):
            request = ForecastRequest(case.chart, case.booking, case.start, np.array([timestamp], dtype=float))
            yield _Observation(request, estimate, (case.stop - timestamp) / MINUTE)


def _fit_site(observations: Sequence[_Observation], forecast: _ForecastFunction) -> EstimateReliability:
    prior = EstimateReliability()

    def shrink_to_prior(value: float, prior_value: float) -> float:
        return round(
            prior_value + (value - prior_value) * len(observations) / (len(observations) + _PRIOR_CASE_COUNT), 3
        )

    estimates = [observation.estimate for observation in observations]
    age_minutes, estimated_minutes = np.array(estimates).T
    remaining_minutes = np.array([observation.remaining_minutes for observation in observations])
    log_errors = np.log((age_minutes + remaining_minutes + _OFFSET_MINUTES) / (estimated_minutes + _OFFSET_MINUTES))
    log_bias = float(np.median(log_errors))
    reliability = EstimateReliability(
        log_bias=shrink_to_prior(log_bias, prior.log_bias),
        log_sigma=shrink_to_prior(_MAD_SCALE * float(np.median(np.abs(log_errors - log_bias))), prior.log_sigma),
    )
    columns = np.array([_build_component(estimate, reliability) for estimate in estimates]).T[:, :, np.newaxis]
    components = _EstimateComponents(*columns)
    is_usable = components.compute_weights()[:, 0] > _MIN_WEIGHT
    if not is_usable.any():
        return reliability
    components = _EstimateComponents(*columns[:, is_usable])
    base_grid = forecast([observation.request for observation in observations]).quantiles(_GRID_LEVELS)

    def compute_pinball_loss(weight: float) -> float:
        weighted = components._replace(initial_weight=np.full_like(components.initial_weight, weight))
        quantiles = _compute_mixture_quantiles(base_grid[is_usable], weighted, _LEVELS)
        errors = remaining_minutes[is_usable, np.newaxis] - quantiles
        return float((errors * (_LEVELS - (errors < 0))).mean())

    best_weight = min(_WEIGHT_GRID.tolist(), key=compute_pinball_loss)
    return reliability.model_copy(update={"weight": shrink_to_prior(best_weight, prior.weight)})
