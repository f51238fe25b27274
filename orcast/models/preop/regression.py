"""Robust regression solvers: small dense models, and sparse ridge regression with empirical-Bayes penalties."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from orcast.common.arrays import FloatArray, IndexArray

SCORING_ROUNDS = 30
SCORING_STEP_SIZE = 0.7  # damped, since a full step can overshoot
SCALE_PENALTY = 4.0
MAX_RELATIVE_ERROR = 6  # the cap on an error divided by its expected size

# Variances are relative to the noise variance. A prior variance at either bound is fixed.
MAX_PRIOR_VARIANCE = 4.0
MIN_PRIOR_VARIANCE = 1e-9
PROBE_COUNT = 12  # samples from the prior
DEVIATIONS_PER_MEDIAN_ERROR = 1.48  # of a normal distribution


def fit_median_regression(
    features: FloatArray,
    targets: FloatArray,
    weights: FloatArray,
    *,
    penalties: FloatArray,
    initial_errors: FloatArray,
    min_error: float,
    round_count: int,
) -> FloatArray:
    """Minimize absolute error with a ridge penalty per feature, by iteratively reweighted least squares.

    Each round divides `weights` by the previous absolute errors, starting from `initial_errors`, floored at
    `min_error`.
    """
    errors = initial_errors
    for _ in range(round_count):
        weighted = features.T * (weights / np.maximum(np.abs(errors), min_error))
        coefficients = np.linalg.solve(weighted @ features + np.diag(penalties), weighted @ targets)
        errors = targets - features @ coefficients
    return np.asarray(coefficients)


def fit_scale_regression(features: FloatArray, absolute_errors: FloatArray, weights: FloatArray) -> FloatArray:
    """Regress the log of the mean absolute error by Fisher scoring. The first feature must be the constant."""
    penalty = SCALE_PENALTY * np.eye(features.shape[1])
    penalty[0, 0] = 0
    coefficients = np.zeros(features.shape[1])
    coefficients[0] = np.log(absolute_errors.mean())
    information = (features.T * weights) @ features + penalty
    for _ in range(SCORING_ROUNDS):
        relative_residuals = (absolute_errors / np.exp(features @ coefficients)).clip(max=MAX_RELATIVE_ERROR) - 1
        gradient = features.T @ (weights * relative_residuals) - penalty @ coefficients
        coefficients += SCORING_STEP_SIZE * np.linalg.solve(information, gradient)
    return np.asarray(coefficients)


def compute_huber_weights(residuals: FloatArray, rows: IndexArray | slice) -> FloatArray:
    """Return Huber weights scaled on `rows`, which limit the effect of aborted cases and wrong timestamps."""
    limit = DEVIATIONS_PER_MEDIAN_ERROR * np.median(np.abs(residuals[rows]), axis=0) + 1e-3
    return limit / np.maximum(np.abs(residuals), limit)  # type: ignore[no-any-return]


def fit_block_variances(
    x: csr_array,
    y: FloatArray,
    block_indices: IndexArray,
    prior: FloatArray,
    prior_strength: float,
    round_count: int,
    rng: np.random.Generator,
) -> FloatArray:
    """Estimate prior variances by MacKay's updates. Degrees of freedom are estimated by fitting prior samples."""
    draws = rng.standard_normal((x.shape[1], PROBE_COUNT))
    noise = rng.standard_normal((len(y), PROBE_COUNT))
    is_fixed = (prior >= MAX_PRIOR_VARIANCE) | (prior <= MIN_PRIOR_VARIANCE)
    variances = prior
    robust_weights = np.ones_like(y)
    # Column 0 fits the observed targets, and the other columns fit the probes.
    weights = np.zeros((x.shape[1], PROBE_COUNT + 1), np.float32)
    for _ in range(round_count):
        probe_weights = draws * np.sqrt(variances.clip(max=MAX_PRIOR_VARIANCE))[:, None]
        probe_targets = x @ probe_weights.astype(np.float32) + noise / np.sqrt(robust_weights)
        targets = (robust_weights * np.hstack([y, probe_targets])).astype(np.float32)
        weights = solve_ridge(x, robust_weights, x.T @ targets, variances, weights, step_count=40)
        fitted, probes = np.hsplit(weights, [1])
        residuals = y - x @ fitted
        degrees_of_freedom = np.bincount(block_indices, (probes**2).mean(axis=1) / variances)
        noise_variance = (robust_weights * residuals**2).sum() / max(len(y) - degrees_of_freedom.sum(), 1) + 1e-6
        squared_norms = np.bincount(block_indices, fitted.ravel() ** 2) / noise_variance
        updated_variances = (squared_norms[block_indices] + prior_strength * prior) / (
            degrees_of_freedom[block_indices] + prior_strength
        )
        variances = np.where(is_fixed, prior, updated_variances.clip(max=MAX_PRIOR_VARIANCE))
        robust_weights = compute_huber_weights(residuals, slice(None))
    return variances


def solve_ridge(
    x: csr_array,
    row_weights: NDArray[np.floating[Any]],
    right_hand_side: FloatArray,
    variances: FloatArray,
    initial_weights: FloatArray,
    step_count: int,
) -> FloatArray:
    """Solve one ridge regression per column of `right_hand_side`, by preconditioned conjugate gradients."""
    transposed = x.T
    penalty = (1 / variances[:, None]).astype(np.float32)
    diagonal = csr_array((x.data**2, x.indices, x.indptr), shape=x.shape).T @ row_weights + penalty

    def apply_normal_matrix(weights: FloatArray) -> FloatArray:
        return transposed @ (row_weights * (x @ weights)) + penalty * weights  # type: ignore[no-any-return]

    weights = initial_weights.copy()
    residual = right_hand_side - apply_normal_matrix(initial_weights)
    direction = residual / diagonal
    residual_norm = _compute_column_dots(residual, direction)
    for _ in range(step_count):
        product = apply_normal_matrix(direction)
        step_size = residual_norm / (_compute_column_dots(direction, product) + 1e-20)
        weights += step_size * direction
        residual -= step_size * product
        preconditioned = residual / diagonal
        previous_norm = residual_norm
        residual_norm = _compute_column_dots(residual, preconditioned)
        direction = preconditioned + residual_norm / (previous_norm + 1e-20) * direction
    return weights


def _compute_column_dots(first: FloatArray, second: FloatArray) -> FloatArray:
    dots: FloatArray = np.einsum("ij,ij->j", first, second)
    return dots
