"""Chained models of the phases: the total predicts induction and surgery, and surgery predicts emergence."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import ndtr, softmax

from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.models.preop.cross_fitting import NONLINEAR_AUGMENTED_WEIGHT, FoldAssignment, combine_fold_predictions
from orcast.models.preop.estimates import PreopEstimates
from orcast.models.preop.network import MultiBranchNetwork, NetworkInputs
from orcast.models.preop.regression import fit_median_regression
from orcast.models.storage.serialization import StoredArray, StoredComponent
from orcast.schemas.records import Span

# The upper edges of the published classes, in minutes. A final class is unbounded.
SURGERY_CLASS_EDGES = (60, 120, 180, 240)
EMERGENCE_CLASS_EDGES = (15, 40, 50, 60)
MIN_PHASE_CASES = 20
MAX_CLASS_WEIGHT = 5
CORRECTION_WEIGHT_GRID = (0.0, 0.25, 0.5, 0.75, 1.0)
CALIBRATION_AUGMENTED_WEIGHT = 0.1
LOGISTIC_SCALE = 0.72  # of a logistic distribution whose mean absolute error is 1

# The columns of the network's outputs.
CORRECTION_COLUMN = 0
LOGIT_COLUMNS = slice(1, None)


SHORT_PHASE_EXPONENT = 0.35  # induction and emergence scale with this power of the total
PHASE_SIGMA_FACTOR = 1.3  # a phase's log sigma relative to the total's
TOTAL = "whole"


class PhaseModel(StoredComponent):
    """Predicts one phase's median duration and the probability of each duration class.

    `upstream` is the preceding estimate in log minutes: of the total, or of surgery for the emergence model.
    """

    edges: tuple[int, ...]
    network: MultiBranchNetwork
    centre: float
    # A linear fit of log minutes on `upstream`, which the network corrects.
    line_coefficients: Annotated[StoredArray, Field(alias="line")]
    correction_weight: Annotated[float, Field(alias="trust")]  # selected out of fold
    mean_error: Annotated[float, Field(alias="spread")]  # absolute, in log minutes
    calibration: StoredArray  # coefficients of the class features

    @classmethod
    def fit(
        cls,
        inputs: NetworkInputs,
        upstream: FloatArray,
        minutes: FloatArray,
        edges: tuple[int, ...],
        folds: FoldAssignment,
        quick: bool,
        rng: np.random.Generator,
    ) -> "tuple[PhaseModel, FloatArray] | None":
        """Return the model and its out-of-fold log minutes, or None if too few `minutes` are known (not NaN)."""
        from orcast.models.preop.network_training import TrainingConfig, build_phase_loss, fit_network

        is_known = ~np.isnan(minutes)
        if is_known[: folds.case_count].sum() < MIN_PHASE_CASES or len(set(folds.row_folds[is_known])) < 2:
            return None
        target = np.log(minutes.clip(1))
        classes = np.searchsorted(edges, np.nan_to_num(minutes))
        centre = float(upstream.mean())
        line_coefficients = _fit_median_line(upstream[is_known] - centre, target[is_known])
        linear_estimate = np.polyval(line_coefficients, upstream - centre)
        residuals = np.nan_to_num(target - linear_estimate)

        fold_weights = np.where(is_known[:, None], folds.build_fold_weights(NONLINEAR_AUGMENTED_WEIGHT), 0.0)
        class_count = len(edges) + 1
        loss = build_phase_loss(residuals, classes, _compute_class_weights(fold_weights, classes, class_count))
        step_count = int(np.clip(folds.case_count / 20, 150, 1_500))
        config = (
            TrainingConfig(30, width=16, batch_size=64, learning_rate=2e-2)
            if quick
            else TrainingConfig(step_count, width=64, learning_rate=8e-3, noise=0.05)
        )
        phase_inputs = _build_phase_inputs(inputs, upstream - centre)
        network = fit_network(phase_inputs, fold_weights, 1 + class_count, loss, config, rng)

        out_of_fold = np.concatenate(
            [
                combine_fold_predictions(network.predict(phase_inputs[rows]), row_folds)
                for rows, row_folds in folds.split_chunks()
            ]
        )
        correction = out_of_fold[:, CORRECTION_COLUMN]
        correction_weight = min(
            CORRECTION_WEIGHT_GRID, key=lambda weight: np.abs(residuals - weight * correction)[is_known].mean()
        )
        log_median = linear_estimate + correction_weight * correction
        mean_error = float(np.abs(target - log_median)[is_known].mean() + 0.01)
        class_features = _build_class_features(out_of_fold[is_known], log_median[is_known], edges, mean_error)
        calibration = _fit_class_calibration(
            class_features, classes[is_known], folds.build_row_weights(CALIBRATION_AUGMENTED_WEIGHT)[is_known]
        )
        phase_model = cls(
            edges=edges,
            network=network,
            centre=centre,
            line_coefficients=line_coefficients,
            correction_weight=correction_weight,
            mean_error=mean_error,
            calibration=calibration,
        )
        return phase_model, log_median

    def predict(self, inputs: NetworkInputs, upstream: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log median minutes, and the probability of each class."""
        outputs = self.network.predict(_build_phase_inputs(inputs, upstream - self.centre)).mean(axis=1)
        log_median = (
            np.polyval(self.line_coefficients, upstream - self.centre)
            + self.correction_weight * outputs[:, CORRECTION_COLUMN]
        )
        return log_median, softmax(
            _build_class_features(outputs, log_median, self.edges, self.mean_error) @ self.calibration, axis=1
        )


def _build_phase_inputs(inputs: NetworkInputs, upstream: FloatArray) -> NetworkInputs:
    """Append `upstream` to the numeric inputs, and drop the text inputs."""
    no_text = inputs.text[:, :0]
    return NetworkInputs(inputs.labels, np.column_stack([inputs.numbers, 2 * upstream]), no_text)


def _compute_class_weights(fold_weights: FloatArray, classes: IndexArray, class_count: int) -> FloatArray:
    """Return inverse-frequency loss weights with shape (members, classes), from each member's training rows."""
    class_sizes = fold_weights.T @ np.eye(class_count)[classes] + 1
    rarity: FloatArray = class_sizes.max(axis=1, keepdims=True) / class_sizes
    return rarity.round().clip(max=MAX_CLASS_WEIGHT)


def _fit_median_line(x: FloatArray, y: FloatArray) -> FloatArray:
    """Return the lightly penalized slope and the intercept of a median regression of `y` on `x`."""
    ones = np.ones(len(x))
    features = np.column_stack([x, ones])
    return fit_median_regression(
        features, y, ones, penalties=np.array([1.0, 0.0]), initial_errors=ones, min_error=0.02, round_count=20
    )


def _build_class_features(
    outputs: FloatArray, log_median: FloatArray, edges: tuple[int, ...], mean_error: float
) -> FloatArray:
    """Return (rows, classes, features): the log probability implied by the median, the logit, and a one-hot class."""
    edge_scores = (log_median[:, None] - np.log(edges)) / (LOGISTIC_SCALE * mean_error)
    cdf_values = 1 / (1 + np.exp(edge_scores.clip(-30, 30)))
    probabilities = np.diff(cdf_values, axis=1, prepend=0, append=1)
    class_indicators = np.broadcast_to(np.eye(len(edges) + 1), (*probabilities.shape, len(edges) + 1))
    return np.dstack([np.log(probabilities + 1e-3), outputs[:, LOGIT_COLUMNS], class_indicators])


def _fit_class_calibration(class_features: FloatArray, classes: IndexArray, weights: FloatArray) -> FloatArray:
    """Fit a multinomial regression at the true class frequencies, which reverses the class weighting."""
    from scipy.optimize import minimize

    initial = np.zeros(class_features.shape[2])
    initial[0] = 1  # use only the probability implied by the median
    rows = np.arange(len(classes))

    def compute_loss(coefficients: FloatArray) -> tuple[float, FloatArray]:
        probabilities = softmax(class_features @ coefficients, axis=1)
        deviation = coefficients - initial
        value = deviation @ deviation - weights @ np.log(probabilities[rows, classes] + 1e-300)
        probabilities[rows, classes] -= 1
        return value, 2 * deviation + np.einsum("r,rc,rck->k", weights, probabilities, class_features)

    return np.asarray(minimize(compute_loss, initial, jac=True, method="L-BFGS-B").x)


class PhaseDefinition(NamedTuple):
    """The part of a case between two milestones."""

    name: str
    edges: tuple[int, ...]  # the upper class edges, in minutes
    upstream: str  # the name of the estimate that its model takes as input
    default_fraction: float  # of the total, for a site that lacks its milestones


PHASES = (
    PhaseDefinition("induction", edges=(), upstream=TOTAL, default_fraction=0.25),
    PhaseDefinition("surgery", edges=SURGERY_CLASS_EDGES, upstream=TOTAL, default_fraction=0.67),
    PhaseDefinition("emergence", edges=EMERGENCE_CLASS_EDGES, upstream="surgery", default_fraction=0.08),
)


def compute_phase_minutes(cases: Sequence[PastCase], span: Span) -> FloatArray:
    """Return a column of minutes per phase, with NaN where its milestones are missing or out of order."""
    names = (span.start, "procedure_start", "procedure_finish", span.stop)
    minutes = np.diff([[case.milestones.get(name, np.nan) for name in names] for case in cases]) / MINUTE
    return np.where(minutes >= 0, minutes, np.nan)


class PhaseChain(StoredComponent):
    """A model for each phase that had enough cases. Any other phase is a fixed fraction of the total."""

    phase_models: Annotated[dict[str, PhaseModel], Field(alias="stages")]

    @classmethod
    def fit(
        cls,
        inputs: NetworkInputs,
        total: FloatArray,
        minutes: FloatArray,
        folds: FoldAssignment,
        quick: bool,
        rng: np.random.Generator,
    ) -> tuple["PhaseChain", FloatArray]:
        """Return the chain, and the out-of-fold log minutes of the total and of each phase."""
        models = {}
        estimates = {TOTAL: total}
        for phase, observed_minutes in zip(PHASES, minutes.T, strict=True):
            estimate = total + np.log(phase.default_fraction)
            if fitted := PhaseModel.fit(
                inputs, estimates[phase.upstream], observed_minutes, phase.edges, folds, quick, rng
            ):
                models[phase.name], estimate = fitted
            estimates[phase.name] = np.minimum(estimate, total)
        return cls(phase_models=models), np.column_stack(list(estimates.values()))

    def predict(self, inputs: NetworkInputs, total: FloatArray) -> tuple[FloatArray, dict[str, FloatArray]]:
        """Return the log minutes of the total and of each phase, and the class probabilities of each fitted phase."""
        class_probabilities = {}
        estimates = {TOTAL: total}
        for phase in PHASES:
            estimate = total + np.log(phase.default_fraction)
            if model := self.phase_models.get(phase.name):
                estimate, class_probabilities[phase.name] = model.predict(inputs, estimates[phase.upstream])
            estimates[phase.name] = np.minimum(estimate, total)
        return np.column_stack(list(estimates.values())), class_probabilities


def rescale_phases(log_minutes: FloatArray, new_total: FloatArray) -> FloatArray:
    """Rescale the phases in `log_minutes` to match `new_total`. Surgery absorbs most of the change."""
    total, induction, surgery, emergence = log_minutes.T
    change = new_total - total
    new_induction = induction + SHORT_PHASE_EXPONENT * change
    new_emergence = emergence + SHORT_PHASE_EXPONENT * change
    short_phase_change = np.exp(new_induction) - np.exp(induction) + np.exp(new_emergence) - np.exp(emergence)
    surgery_minutes = np.exp(surgery) + np.exp(new_total) - np.exp(total) - short_phase_change
    # The floor keeps surgery positive when the total shrinks by a large factor.
    new_surgery = np.log(np.maximum(surgery_minutes, np.exp(surgery + 1.5 * np.minimum(change, 0))))
    return np.minimum(np.column_stack([new_total, new_induction, new_surgery, new_emergence]), new_total[:, None])


def shrink_class_probabilities(
    class_probabilities: dict[str, FloatArray], estimates: PreopEstimates
) -> dict[str, FloatArray]:
    """Shrink the probabilities, by `estimates.shrinkage_weight`, towards a log-normal about each phase's median."""
    shrinkage_weight = estimates.shrinkage_weight[:, None]
    sigma = PHASE_SIGMA_FACTOR * estimates.log_sigma[:, None]
    shrunk = {}
    for column, phase in enumerate(PHASES, start=1):
        if phase.name in class_probabilities:
            cdf_values = ndtr((np.log(phase.edges) - estimates.log_minutes[:, [column]]) / sigma)
            fallback = np.diff(cdf_values, axis=1, prepend=0, append=1)
            shrunk[phase.name] = (1 - shrinkage_weight) * class_probabilities[phase.name] + shrinkage_weight * fallback
    return shrunk
