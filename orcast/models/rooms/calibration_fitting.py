"""Fits end-time calibrators to simulations of historical schedules, by MAP estimation with zero-mean priors.

The priors partially pool rooms towards their site, and sites towards each other. With little data, the calibrated
forecast stays close to the simulation.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from orcast.common.arrays import FloatArray
from orcast.common.time import HOUR, MINUTE
from orcast.models.rooms.calibration import (
    BASIS_COUNT,
    BIN_COUNT,
    BIN_EDGES,
    COEFFICIENTS_PER_COMPONENT,
    COMPONENT_COUNT,
    FORECAST_LEAD_SECONDS,
    INTERCEPT_INDEX,
    SCALE_INDEX,
    SHARPNESS_INDEX,
    CalibrationTerm,
    EndTimeCalibrator,
    Float32Array,
    build_terms,
    compute_joint_probabilities,
    compute_log_bin_probabilities,
    evaluate_basis,
)
from orcast.models.rooms.room_days import HistoricalRoomDay, compute_day_end
from orcast.models.rooms.simulation import RoomSimulator, RoomTick
from orcast.models.rooms.site_parameters import SiteParameters

# Components share a term's curve. Each one's deviation has this fraction of the curve's prior sigma.
_COMPONENT_CURVE_RATIO = 0.3
# The prior sigmas of the scale and sharpness coefficients, relative to that of the intercept.
_SCALE_PRIOR_RATIO = 0.5
_SHARPNESS_PRIOR_RATIO = 0.15
# Hourly examples of one day share an outcome, so this many count as one independent observation.
_HOURS_PER_OBSERVATION = 5
_MAX_ITERATIONS = 40
_MIN_LIKELIHOOD = 1e-12

_MIN_ROOM_DAYS = 5
# Above the first limit, days are sampled less often than hourly. Above the second, only the latest are used.
_MAX_HOURLY_SAMPLED_DAYS = 1000
_MAX_ROOM_DAYS = 6000
# The fractional parts of its multiples form a low-discrepancy sequence.
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2


class _TermPrior(NamedTuple):
    """The prior standard deviations of a term's step coefficients and of its intercept."""

    step_sigma: float
    intercept_sigma: float


_PRIORS = {
    "always": _TermPrior(1.0, 2.0),
    "site": _TermPrior(0.35, 0.5),
    "room": _TermPrior(0.45, 0.35),
    "weekday": _TermPrior(0.15, 0.15),
    "weekend": _TermPrior(0.4, 0.4),
    "hour": _TermPrior(0.25, 0.7),
    "late opening": _TermPrior(0.25, 0.3),
    "listed end": _TermPrior(0.0, 0.7),
    "cases waiting": _TermPrior(0.0, 0.7),
    "overfull": _TermPrior(0.25, 1.5),
    "none waiting": _TermPrior(0.25, 0.7),
    "not opened": _TermPrior(0.25, 0.7),
    "between cases": _TermPrior(0.0, 0.7),
    "time idle": _TermPrior(0.0, 0.7),
}


class CalibrationExample(NamedTuple):
    """A historical schedule at one time, with its outcome. It represents `weight_hours` hourly samples of its day."""

    terms: list[CalibrationTerm]
    log_bin_probabilities: Float32Array
    minutes_since_day_start: int
    remaining_seconds: float
    weight_hours: float


def fit_calibrator(examples: Sequence[CalibrationExample]) -> EndTimeCalibrator:
    from scipy.optimize import minimize  # slow to import, and needed only for training

    objective = CalibrationObjective(examples)
    initial = np.zeros(objective.shape).ravel()
    result = minimize(
        objective.compute_loss, initial, jac=True, method="L-BFGS-B", options={"maxiter": _MAX_ITERATIONS}
    )
    coefficients = objective.compute_coefficients(result.x).round(4).tolist()
    return EndTimeCalibrator(coefficients=dict(zip(objective.term_names, coefficients, strict=True)))


class CalibrationObjective:
    """The negative log posterior, over parameters that are standard normal under the prior.

    Each term has one row of parameters per component, followed by a row for the shared curve.
    """

    def __init__(self, examples: Sequence[CalibrationExample]) -> None:
        kinds = {term.name: term.kind for example in examples for term in example.terms}
        self.term_names = sorted(kinds)
        self.shape = (len(self.term_names), COMPONENT_COUNT + 1, COEFFICIENTS_PER_COMPONENT)
        self._scales = np.array([_build_prior_scales(_PRIORS[kinds[name]]) for name in self.term_names])
        self._terms = _build_term_matrix(examples, self.term_names)
        self._log_bin_probabilities = np.array([example.log_bin_probabilities for example in examples])
        self._basis = np.array([evaluate_basis(example.minutes_since_day_start) for example in examples])
        remaining_seconds = [example.remaining_seconds for example in examples]
        self._true_bins = np.minimum(BIN_EDGES.searchsorted(remaining_seconds, side="right") - 1, BIN_COUNT - 1)
        self._weights = np.array([example.weight_hours for example in examples]) / _HOURS_PER_OBSERVATION

    def compute_coefficients(self, parameters: FloatArray) -> FloatArray:
        """Convert `parameters` to one row of coefficients per term."""
        scaled = parameters.reshape(self.shape) * self._scales
        per_component, shared = np.split(scaled, [COMPONENT_COUNT], axis=1)
        return np.asarray((per_component + shared).reshape(len(self.term_names), -1))

    def compute_loss(self, parameters: FloatArray) -> tuple[float, FloatArray]:
        """Return the negative log posterior at `parameters`, and its gradient."""
        example_count = len(self._weights)
        by_example = (
            (self._terms @ self.compute_coefficients(parameters))
            .astype(np.float32)
            .reshape(example_count, COMPONENT_COUNT, -1)
        )
        forecast = compute_joint_probabilities(by_example, self._log_bin_probabilities, self._basis)
        true_bin_index = (np.arange(example_count), slice(None), self._true_bins)
        likelihoods = forecast[true_bin_index].sum(axis=1) + _MIN_LIKELIHOOD
        loss = parameters @ parameters / 2 - self._weights @ np.log(likelihoods)

        # The gradient of each logit is its probability minus its posterior probability given the true bin.
        forecast[true_bin_index] -= forecast[true_bin_index] / likelihoods[:, np.newaxis]
        return float(loss), parameters + self._backpropagate_gradient(forecast)

    def _backpropagate_gradient(self, logit_gradient: Float32Array) -> FloatArray:
        by_example = np.empty((len(logit_gradient), COMPONENT_COUNT, COEFFICIENTS_PER_COMPONENT))
        by_example[..., :BASIS_COUNT] = logit_gradient @ self._basis.transpose(0, 2, 1)
        by_example[..., INTERCEPT_INDEX] = logit_gradient.sum(axis=2)
        by_example[..., SHARPNESS_INDEX] = np.einsum("ecb,ecb->ec", logit_gradient, self._log_bin_probabilities)
        weighted = by_example.reshape(len(logit_gradient), -1) * self._weights[:, np.newaxis]
        per_component = (self._terms.T @ weighted).reshape(len(self.term_names), COMPONENT_COUNT, -1)
        shared = per_component.sum(axis=1, keepdims=True)
        return np.asarray((np.concatenate((per_component, shared), axis=1) * self._scales).ravel())


def _build_prior_scales(prior: _TermPrior) -> FloatArray:
    scales = np.zeros((COMPONENT_COUNT + 1, COEFFICIENTS_PER_COMPONENT))
    scales[:COMPONENT_COUNT, :SCALE_INDEX] = prior.step_sigma * _COMPONENT_CURVE_RATIO
    scales[:COMPONENT_COUNT, INTERCEPT_INDEX] = prior.intercept_sigma
    scales[:COMPONENT_COUNT, SHARPNESS_INDEX] = prior.intercept_sigma * _SHARPNESS_PRIOR_RATIO
    scales[COMPONENT_COUNT, :SCALE_INDEX] = prior.step_sigma
    scales[:, SCALE_INDEX] = prior.intercept_sigma * _SCALE_PRIOR_RATIO
    return scales


def _build_term_matrix(examples: Sequence[CalibrationExample], names: Sequence[str]) -> csr_array:
    column_by_name = {name: column for column, name in enumerate(names)}
    cells = [
        (term.values[0], row, column_by_name[term.name])
        for row, example in enumerate(examples)
        for term in example.terms
    ]
    values, rows, columns = zip(*cells, strict=True)
    return csr_array((values, (rows, columns)), shape=(len(examples), len(names)))


def fit_calibrators(
    days: Sequence[HistoricalRoomDay], parameters_by_site: Mapping[str, SiteParameters]
) -> tuple[EndTimeCalibrator | None, EndTimeCalibrator | None]:
    """Return the calibrators for days with and without advance bookings. Each is None if it has too few days.

    Records with no scheduled starts do not show whether the live feed will have advance bookings, since an export's
    cases may all appear booked ahead, or none. Such days therefore train both calibrators.
    """
    days = sorted(days, key=lambda room_day: room_day.day.day_start)[-_MAX_ROOM_DAYS:]
    simulators = {site: RoomSimulator(site_parameters) for site, site_parameters in parameters_by_site.items()}
    counterfactual_days = [room_day.invert_advance_booking() for room_day in days if not room_day.site_has_schedule]
    booked_days = [room_day for room_day in (*days, *counterfactual_days) if room_day.is_booked_in_advance]
    unbooked_days = [room_day for room_day in (*days, *counterfactual_days) if not room_day.is_booked_in_advance]
    return _fit_if_enough_days(booked_days, simulators), _fit_if_enough_days(unbooked_days, simulators)


def _fit_if_enough_days(
    days: Sequence[HistoricalRoomDay], simulators: Mapping[str, RoomSimulator]
) -> EndTimeCalibrator | None:
    examples = list(_build_examples(days, simulators)) if len(days) >= _MIN_ROOM_DAYS else []
    return fit_calibrator(examples) if examples else None


def _build_examples(
    days: Sequence[HistoricalRoomDay], simulators: Mapping[str, RoomSimulator]
) -> Iterator[CalibrationExample]:
    interval_hours = max(len(days) / _MAX_HOURLY_SAMPLED_DAYS, 1.0)
    for index, room_day in enumerate(days):
        day = room_day.day
        # Stagger the sampling times between days.
        first_timestamp = (
            day.day_start - FORECAST_LEAD_SECONDS + (index * _GOLDEN_RATIO_CONJUGATE % 1) * interval_hours * HOUR
        )
        for timestamp, schedule in room_day.iter_schedules(first_timestamp, interval_seconds=interval_hours * HOUR):
            simulation = simulators[day.site].simulate_ticks(schedule, [RoomTick(timestamp, schedule.running)])
            yield CalibrationExample(
                terms=build_terms(schedule, simulation, day, [timestamp]),
                log_bin_probabilities=compute_log_bin_probabilities(simulation, [timestamp])[0],
                minutes_since_day_start=round((timestamp - day.day_start) / MINUTE),
                remaining_seconds=compute_day_end(room_day.completed_cases, timestamp) - timestamp,
                weight_hours=interval_hours,
            )
