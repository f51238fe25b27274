"""Estimates with 95% confidence intervals. They are closed-form, as a review has too many groups to bootstrap.

Every estimator returns None for an empty sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from orcast.evaluation import scores

_TAIL_PROBABILITY = 0.025


class SampleEstimate(NamedTuple):
    """A `ConfidenceInterval` with its sample size, as review.json stores it.

    Attributes:
        value: The point estimate.
        low: The lower bound, or None if the sample is too small for an interval.
        high: The upper bound, or None likewise.
        sample: The number of cases or room-days.
    """

    value: float
    low: float | None
    high: float | None
    sample: int

    @classmethod
    def from_interval(cls, interval: scores.ConfidenceInterval, sample_size: int) -> "SampleEstimate":
        return cls(*interval, sample_size)


def estimate_proportion(outcomes: Sequence[float]) -> SampleEstimate | None:
    """Estimate the proportion of ones in `outcomes`, which are zeros and ones."""
    interval = scores.estimate_proportion(round(sum(outcomes)), len(outcomes))
    return SampleEstimate.from_interval(interval, len(outcomes)) if interval else None


def estimate_nonnegative_mean(values: Sequence[float], weights: Sequence[float] | None = None) -> SampleEstimate | None:
    """Estimate the mean of non-negative `values`, such as overtime. The lower bound is clipped at 0."""
    estimate = estimate_mean(values, weights)
    return estimate._replace(low=max(estimate.low, 0)) if estimate and estimate.low else estimate


def estimate_mean_fraction(fractions: Sequence[float], weights: Sequence[float]) -> SampleEstimate | None:
    """Estimate the weighted mean of `fractions`, such as utilisation. The bounds are clipped to [0, 1]."""
    estimate = estimate_nonnegative_mean(fractions, weights)
    return estimate._replace(high=min(estimate.high, 1)) if estimate and estimate.high else estimate


def estimate_mean(values: Sequence[float], weights: Sequence[float] | None = None) -> SampleEstimate | None:
    """Estimate sum(weights * values) / sum(weights), with a t interval from a ratio estimator's standard error."""
    count = len(values)
    if not count:
        return None
    weight_array = np.ones(count) if weights is None else np.array(weights)
    value = float(np.average(values, weights=weight_array))
    if count == 1:
        return SampleEstimate(value, None, None, count)
    residuals = weight_array * (np.array(values) - value) / weight_array.mean()
    margin = float(stats.t.isf(_TAIL_PROBABILITY, count - 1) * residuals.std(ddof=1) / np.sqrt(count))
    return SampleEstimate.from_interval(scores.ConfidenceInterval(value, value - margin, value + margin), count)


def is_significant(estimate: SampleEstimate) -> bool:
    """Return whether `estimate` has an interval that excludes zero."""
    return estimate.low is not None and estimate.high is not None and not estimate.low <= 0 <= estimate.high


def estimate_median(values: Sequence[float]) -> SampleEstimate | None:
    """Estimate the median, with a distribution-free interval from order statistics. That requires six values."""
    if not values:
        return None
    median = float(np.median(values))
    low, high = stats.quantile_test(values, p=0.5).confidence_interval()
    if np.isnan(low) or np.isnan(high):
        return SampleEstimate(median, None, None, len(values))
    return SampleEstimate.from_interval(scores.ConfidenceInterval(median, float(low), float(high)), len(values))
