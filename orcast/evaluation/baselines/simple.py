"""Baselines that need only the fitted Bayesian forecaster, which every model includes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.models.bayesian import BayesianForecaster, build_parameter_rows, compute_duration_quantiles
from orcast.models.distributions.log_t import LogT
from orcast.models.forecaster import BaselineForecaster, ForecastRequest, RemainingTimeDistribution
from orcast.schemas.forecasts import QUANTILE_LEVELS
from orcast.schemas.records import CaseRecord, Span

# Student's t with this many degrees of freedom approximates a normal distribution.
_NEAR_NORMAL_DEGREES_OF_FREEDOM = 1e4


@dataclass(frozen=True)
class PointMass:
    """A degenerate distribution, with one value for each row."""

    minutes: FloatArray

    def quantiles(self, levels: FloatArray) -> FloatArray:
        return np.repeat(self.minutes[:, None], len(levels), axis=1)

    def survival(self, minutes: FloatArray) -> FloatArray:
        return (self.minutes[:, None] > minutes).astype(float)


class BookingBaseline(BaselineForecaster):
    """Predicts booked minus elapsed minutes. Without a booked duration, it uses the procedure's median."""

    id = "booking"

    def __init__(self, bayesian: BayesianForecaster) -> None:
        self._bayesian = bayesian
        self.span: Span = bayesian.span

    def forecast(self, requests: Sequence[ForecastRequest]) -> PointMass:
        booked_minutes, elapsed = build_parameter_rows(requests, self._get_booked_minutes).T
        return PointMass(np.maximum(booked_minutes - elapsed, 0))

    def predict_durations(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        return PointMass(self._get_booked_minutes(bookings)).quantiles(np.array(QUANTILE_LEVELS))

    def _get_booked_minutes(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        _degrees, location, _scale = self._bayesian.predict_procedure_parameters(bookings).T
        medians = np.exp(location)
        return np.array(
            [booking.scheduled_minutes or median for booking, median in zip(bookings, medians, strict=True)]
        )


class NaiveBaseline(BookingBaseline):
    """The live-duration paper's rule: use the booking until reversal or the procedure's finish is documented.

    The paper needs no point forecast after that. This uses the median remaining time of past cases from that event.
    """

    id = "naive"

    def forecast(self, requests: Sequence[ForecastRequest]) -> PointMass:
        _degrees, location, _scale, minutes_since_event = self._bayesian.predict_end_signal_parameters(requests).T
        is_emerging = ~np.isnan(location)
        emergence_estimate = np.maximum(np.exp(location) - minutes_since_event, 0)
        booking_estimate = super().forecast(requests).minutes
        return PointMass(np.where(is_emerging, emergence_estimate, booking_estimate))


class LogNormalBaseline(BaselineForecaster):
    """A log-normal for each procedure, partially pooled towards its service's, conditioned on elapsed time."""

    id = "lognormal"

    def __init__(self, bayesian: BayesianForecaster) -> None:
        self._bayesian = bayesian
        self.span: Span = bayesian.span

    def forecast(self, requests: Sequence[ForecastRequest]) -> RemainingTimeDistribution:
        degrees, location, scale, elapsed = np.hsplit(build_parameter_rows(requests, self._compute_parameters), 4)
        return LogT(degrees, location, scale, elapsed)

    def predict_durations(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        return compute_duration_quantiles(self._compute_parameters(bookings))

    def _compute_parameters(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        degrees, location, scale = self._bayesian.predict_procedure_parameters(bookings).T
        sigma = scale * np.sqrt(degrees / (degrees - 2))
        return np.column_stack([np.full_like(degrees, _NEAR_NORMAL_DEGREES_OF_FREEDOM), location, sigma])
