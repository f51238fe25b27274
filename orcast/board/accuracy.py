"""The accuracy of the forecasts for recently finished cases, and drift detection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field

from orcast.common.arrays import FloatArray
from orcast.schemas.forecasts import Message

RECENT_CASE_COUNT = 100
_MIN_CASE_COUNT = 30
# The test is repeated after every case, so its false positive rate must be very low.
_Z_THRESHOLD = 3.0
_NOMINAL_COVERAGE = 0.8
_NOMINAL_LATE_FRACTION = 0.5
# Minimum effect sizes: a smaller change is not reported, even if it is significant.
_MIN_COVERAGE_GAP = 0.05
_MIN_LATE_FRACTION_GAP = 0.1
_MIN_RELATIVE_ERROR_INCREASE = 0.2


class CaseScore(NamedTuple):
    """Sums over the forecasts of one finished case.

    Attributes:
        forecast_count: The number of forecasts.
        error_minutes: The sum of the medians' absolute errors.
        covered_count: The number whose 80% interval contained the actual end.
        late_count: The number whose median was before the actual end.
    """

    forecast_count: int
    error_minutes: float
    covered_count: int
    late_count: int


class Accuracy(Message):
    cases: int
    error_minutes: float | None = Field(default=None, description="The mean absolute error of the expected end")
    coverage: float | None = Field(default=None, description="The share of ends inside the 80% interval")
    enough_cases: bool = Field(default=False, description="Whether drift could be seen")
    drift: list[str] = Field(default_factory=list, description="A sentence for each way in which forecasts mislead")
    cautious: bool = Field(default=False, description="The ranges are wider than they need be, which misleads nobody")


class _MeanWithMargin(NamedTuple):
    """A mean over forecasts, with a margin of `_Z_THRESHOLD` standard errors."""

    value: float
    margin: float


class _Metrics(NamedTuple):
    error: _MeanWithMargin
    coverage: _MeanWithMargin
    late_fraction: _MeanWithMargin


def compute_accuracy(scores: Sequence[CaseScore]) -> Accuracy:
    """Compare the last `RECENT_CASE_COUNT` of `scores` with nominal calibration and with the earlier scores."""
    if not scores:
        return Accuracy(cases=0)
    recent, earlier = scores[-RECENT_CASE_COUNT:], scores[:-RECENT_CASE_COUNT]
    metrics = _compute_metrics(recent)
    has_enough_cases = len(recent) >= _MIN_CASE_COUNT
    is_overcovering = metrics.coverage.value - _NOMINAL_COVERAGE > _compute_coverage_margin(metrics.coverage)
    return Accuracy(
        cases=len(recent),
        error_minutes=round(metrics.error.value, 1),
        coverage=round(metrics.coverage.value, 3),
        enough_cases=has_enough_cases,
        drift=_describe_drift(metrics, earlier) if has_enough_cases else [],
        cautious=has_enough_cases and is_overcovering,
    )


def _describe_drift(recent: _Metrics, earlier: Sequence[CaseScore]) -> list[str]:
    """Return a message for each change that is both large and statistically significant."""
    error, coverage, late_fraction = recent
    messages = []
    if _NOMINAL_COVERAGE - coverage.value > _compute_coverage_margin(coverage):
        messages.append(f"The ranges are too narrow: {coverage.value:.0%} of ends fell inside, where 80% should.")
    if abs(late_fraction.value - _NOMINAL_LATE_FRACTION) > max(_MIN_LATE_FRACTION_GAP, late_fraction.margin):
        direction = "later" if late_fraction.value > _NOMINAL_LATE_FRACTION else "earlier"
        messages.append(f"Cases are ending {direction} than forecast.")
    if len(earlier) >= _MIN_CASE_COUNT:
        earlier_error = _compute_metrics(earlier).error
        difference_margin = np.hypot(error.margin, earlier_error.margin)
        min_increase = max(_MIN_RELATIVE_ERROR_INCREASE * earlier_error.value, difference_margin)
        if error.value - earlier_error.value > min_increase:
            messages.append(f"The error has grown from {earlier_error.value:.0f} to {error.value:.0f} minutes.")
    return messages


def _compute_coverage_margin(coverage: _MeanWithMargin) -> float:
    return max(_MIN_COVERAGE_GAP, coverage.margin)


def _compute_metrics(scores: Sequence[CaseScore]) -> _Metrics:
    forecast_counts, error_minutes, covered_counts, late_counts = np.array(scores, dtype=float).T
    return _Metrics(
        _compute_clustered_mean(error_minutes, forecast_counts),
        _compute_clustered_mean(covered_counts, forecast_counts),
        _compute_clustered_mean(late_counts, forecast_counts),
    )


def _compute_clustered_mean(sums: FloatArray, forecast_counts: FloatArray) -> _MeanWithMargin:
    """Compute a mean from per-case sums and counts. Errors within a case are correlated, so they form a cluster."""
    mean = sums.sum() / forecast_counts.sum()
    standard_error = np.linalg.norm(sums - mean * forecast_counts) / forecast_counts.sum()
    return _MeanWithMargin(mean, _Z_THRESHOLD * standard_error)
