"""Scoring rules and confidence intervals on arrays. Each forecast is one row; a CRPS has the outcome's unit."""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer
from scipy import stats
from scipy.special import ndtr, ndtri

from orcast.common.arrays import FloatArray, IndexArray
from orcast.schemas.forecasts import QUANTILE_LEVELS

LEVELS = np.array(QUANTILE_LEVELS)
_TAIL_LEVELS = np.array([0.0001, 0.002, 0.01])
# Levels in steps of 2.5% plus the far tails, for `compute_integrated_crps`. The slice selects `LEVELS` from them.
DENSE_LEVELS = np.concatenate([_TAIL_LEVELS, np.arange(1, 40) / 40, 1 - _TAIL_LEVELS[::-1]])
STANDARD_LEVEL_SLICE = slice(len(_TAIL_LEVELS) + 1, -len(_TAIL_LEVELS), 2)

# The integration grid of normal scores, its weights, and the matrix that interpolates `DENSE_LEVELS` onto it.
_Z_GRID = np.linspace(ndtri(_TAIL_LEVELS[0]), -ndtri(_TAIL_LEVELS[0]), 160)
_Z_WEIGHTS = np.exp(-(_Z_GRID**2) / 2) / np.exp(-(_Z_GRID**2) / 2).sum()
_Z_INTERPOLATION_MATRIX = np.array(
    [np.interp(_Z_GRID, ndtri(DENSE_LEVELS), unit) for unit in np.eye(len(DENSE_LEVELS))]
)
_RESAMPLE_COUNT = 1000
_RESAMPLE_BATCH_SIZE = 50
_EPSILON = 1e-9


class ConfidenceInterval(NamedTuple):
    """A point estimate (`value`) with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def round(self, digits: int) -> "ConfidenceInterval":
        """Round the estimate and both bounds to `digits` decimals."""
        return ConfidenceInterval(*(round(number, digits) for number in self))


# The type for a pydantic field: it is serialized as an object, where a plain named tuple would become an array.
SerializedInterval = Annotated[ConfidenceInterval, PlainSerializer(ConfidenceInterval._asdict)]


class ReportModel(BaseModel):
    """A group of scores in report.json. A field's alias, if it has one, is its key there."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class ReliabilityCurve(NamedTuple):
    """The forecast count, mean predicted probability and observed frequency of each non-empty 10% bin."""

    forecast_counts: IndexArray
    predicted_probability: FloatArray
    observed_frequency: FloatArray


def compute_pinball_loss(quantiles: FloatArray, outcome: FloatArray, levels: FloatArray) -> FloatArray:
    """Return (1{y < q} - level)(q - y) for each quantile q of each row, where y is the row's `outcome`."""
    error = quantiles - outcome[:, None]
    return np.asarray(((error > 0) - levels) * error)


def compute_crps(quantiles: FloatArray, outcome: FloatArray) -> FloatArray:
    """Return twice the mean pinball loss over the 19 `quantiles`. For a point forecast it is the absolute error.

    >>> compute_crps(np.full((1, 19), 30.0), np.array([42.0])).round(6).tolist()
    [12.0]
    """
    return np.asarray(2 * compute_pinball_loss(quantiles, outcome, LEVELS).mean(axis=1))


def compute_integrated_crps(quantiles: FloatArray, outcome: FloatArray) -> FloatArray:
    """Return the integral of (F(x) - 1{y <= x})^2, which is twice the pinball loss integrated over all levels.

    `quantiles` are at `DENSE_LEVELS`. Their logarithms are interpolated linearly in the normal score, which is exact
    for a log-normal.
    """
    log_quantiles = np.log(np.maximum(quantiles, _EPSILON))
    grid_quantiles = np.exp(log_quantiles @ _Z_INTERPOLATION_MATRIX)
    return np.asarray(2 * compute_pinball_loss(grid_quantiles, outcome, ndtr(_Z_GRID)) @ _Z_WEIGHTS)


def compute_brier_score(probability: FloatArray, has_occurred: NDArray[np.bool_]) -> float:
    """Return the mean of (`probability` - `has_occurred`)^2."""
    return float(np.mean((probability - has_occurred) ** 2))


def compute_reliability_curve(probability: FloatArray, has_occurred: NDArray[np.bool_]) -> ReliabilityCurve:
    """Average `probability` and `has_occurred` within ten equal-width bins of `probability`."""
    bin_index = np.minimum((probability * 10).astype(int), 9)
    _, group, forecast_counts = np.unique(bin_index, return_inverse=True, return_counts=True)
    predicted_probability = np.bincount(group, weights=probability) / forecast_counts
    observed_frequency = np.bincount(group, weights=has_occurred) / forecast_counts
    return ReliabilityCurve(forecast_counts, predicted_probability, observed_frequency)


def compute_calibration_error(probability: FloatArray, has_occurred: NDArray[np.bool_]) -> float:
    """Return the expected calibration error: the count-weighted mean absolute gap over the ten bins."""
    curve = compute_reliability_curve(probability, has_occurred)
    return float(
        np.average(np.abs(curve.predicted_probability - curve.observed_frequency), weights=curve.forecast_counts)
    )


def bootstrap_ratio(numerators: FloatArray, denominators: FloatArray, cluster_ids: IndexArray) -> ConfidenceInterval:
    """Estimate sum(numerators) / sum(denominators), with a cluster bootstrap percentile interval.

    Args:
        numerators: One value for each row.
        denominators: One value for each row.
        cluster_ids: Each row's cluster, such as its case. Clusters are resampled whole, because their errors are
            correlated.
    """
    value = float(_compute_ratio_of_sums(numerators, denominators))
    clusters, cluster_index = np.unique(cluster_ids, return_inverse=True)
    if len(clusters) == 1:
        return ConfidenceInterval(value, value, value)
    cluster_sums = (np.bincount(cluster_index, weights=numerators), np.bincount(cluster_index, weights=denominators))
    low, high = stats.bootstrap(
        cluster_sums,
        _compute_ratio_of_sums,
        paired=True,
        method="percentile",
        n_resamples=_RESAMPLE_COUNT,
        batch=_RESAMPLE_BATCH_SIZE,
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return ConfidenceInterval(value, float(low), float(high))


def _compute_ratio_of_sums(numerators: FloatArray, denominators: FloatArray, axis: int = -1) -> FloatArray:
    return np.asarray(numerators.sum(axis) / np.maximum(denominators.sum(axis), _EPSILON))


def bootstrap_mean(values: FloatArray, cluster_ids: IndexArray) -> ConfidenceInterval:
    """Estimate the mean of `values`, with an interval that resamples the clusters in `cluster_ids`."""
    return bootstrap_ratio(values, np.ones(len(values)), cluster_ids)


def estimate_proportion(success_count: int, trial_count: int) -> ConfidenceInterval | None:
    """Estimate a proportion with Wilson's interval, or return None if `trial_count` is zero.

    Wilson's interval remains valid for small counts and for proportions near 0 or 1.
    """
    if not trial_count:
        return None
    low, high = stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return ConfidenceInterval(success_count / trial_count, float(low), float(high))
