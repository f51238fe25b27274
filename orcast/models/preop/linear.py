"""A hierarchical linear model, in which each block of columns has a prior variance estimated from the data."""

import math
from collections.abc import Collection
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, hstack, vstack

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.preop.cross_fitting import CHUNK_ROWS
from orcast.models.preop.feature_matrix import ANCHOR_FEATURES, TYPICAL_MINUTES, FeatureEncoder, FeatureMatrix
from orcast.models.preop.regression import (
    MAX_PRIOR_VARIANCE,
    MIN_PRIOR_VARIANCE,
    compute_huber_weights,
    fit_block_variances,
    solve_ridge,
)
from orcast.models.storage.serialization import StoredArray, StoredComponent

BASIS_WIDTH = 1.2  # in normal scores
BASIS_CENTRES = np.array([-BASIS_WIDTH, 0.0, BASIS_WIDTH])
# Prior variances, relative to the noise variance.
MAIN_PRIOR_VARIANCE = 0.1
MINOR_PRIOR_VARIANCE = 0.005
MAIN_FIELDS = ("procedure", "diagnosis", "surgeon", "procedure_codes", "predicted_codes")
REWEIGHTING_ROUNDS = 3
MAX_EVIDENCE_ROWS = 8_000


class ColumnBlock(NamedTuple):
    """Columns that share a prior variance."""

    field: str
    view: str
    prior_variance: float

    @property
    def name(self) -> str:
        return f"{self.view} of {self.field}"


def apply_box_cox(minutes: FloatArray, power: float) -> FloatArray:
    """Apply the Box-Cox transform to `minutes`. Effects are multiplicative at `power` 0 and additive at 1."""
    relative = minutes / TYPICAL_MINUTES
    if power == 0:
        return np.log(relative)
    return (relative**power - 1) / power


def invert_box_cox_to_log(values: FloatArray, power: float) -> FloatArray:
    """Convert `values` from the scale of `apply_box_cox` to log minutes."""
    if power == 0:
        return math.log(TYPICAL_MINUTES) + values
    log_relative: FloatArray = np.log(np.maximum(values * power + 1, 0.1)) / power
    return math.log(TYPICAL_MINUTES) + log_relative


def build_design_matrix(matrix: FeatureMatrix, power: float) -> csr_array:
    """Return columns for terms, numbers, their triangular basis functions, anchors, missingness and a constant."""
    distances = np.abs(matrix.numbers[:, :, None] - BASIS_CENTRES)
    basis_values = np.maximum(1 - distances / BASIS_WIDTH, 0).reshape(len(matrix), -1)
    dense = [
        matrix.numbers,
        basis_values,
        apply_box_cox(matrix.anchors, power),
        1 - matrix.coverage,
        np.ones((len(matrix), 1)),
    ]
    return hstack([matrix.terms, *(csr_array(np.nan_to_num(part)) for part in dense)], format="csr")


def _build_float32_design_matrix(matrix: FeatureMatrix, power: float) -> csr_array:
    """Build the design matrix in single precision and in chunks, since it dominates training memory."""
    chunks = [
        build_design_matrix(matrix[start : start + CHUNK_ROWS], power).astype(np.float32)
        for start in range(0, len(matrix), CHUNK_ROWS)
    ]
    return vstack(chunks, format="csr")


def build_block_layout(feature_encoder: FeatureEncoder) -> tuple[list[ColumnBlock], IndexArray]:
    """Return the blocks, and the block index of each column of the design matrix."""
    numeric_fields = feature_encoder.fields[: len(feature_encoder.knots)]
    dense_blocks = [
        *(ColumnBlock(name, "slope", MINOR_PRIOR_VARIANCE / 3) for name in numeric_fields),
        *(ColumnBlock(name, "bends", MINOR_PRIOR_VARIANCE) for name in numeric_fields),
        *(ColumnBlock(name, "anchor", MAX_PRIOR_VARIANCE) for name in ANCHOR_FEATURES),
        *(ColumnBlock(name, "gap", 4 * MINOR_PRIOR_VARIANCE) for name in feature_encoder.fields),
        ColumnBlock("", "constant", 100.0),
    ]
    blocks = [
        ColumnBlock(name, view, MAIN_PRIOR_VARIANCE if name in MAIN_FIELDS else 4 * MINOR_PRIOR_VARIANCE)
        for name, view in feature_encoder.blocks
    ]
    widths = [len(BASIS_CENTRES) if block.view == "bends" else 1 for block in dense_blocks]
    dense_block_indices = len(blocks) + np.arange(len(dense_blocks)).repeat(widths)
    return blocks + dense_blocks, np.concatenate([feature_encoder.block_indices, dense_block_indices])


def _get_prior_variance(block: ColumnBlock, ignored_fields: Collection[str], base_variances: dict[str, float]) -> float:
    """Return the prior variance of `block`. `base_variances` overrides the default, down to a twentieth of it."""
    if block.field in ignored_fields:
        return MIN_PRIOR_VARIANCE
    return max(base_variances.get(block.name, block.prior_variance), block.prior_variance / 20)


class HierarchicalLinearModel(StoredComponent):
    """One robust ridge regression per fold, of minutes under a Box-Cox transform with `power`."""

    power: float
    weights: StoredArray  # (columns, folds)
    # Per column; the constant has the index after the last field.
    field_indices: Annotated[StoredArray, Field(alias="field_of")]
    variances: dict[str, float] = Field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        feature_encoder: FeatureEncoder,
        matrix: FeatureMatrix,
        minutes: FloatArray,
        fold_weights: FloatArray,
        *,
        power: float,
        ignored_fields: Collection[str],
        round_count: int,
        rng: np.random.Generator,
    ) -> "HierarchicalLinearModel":
        """Fit all folds. `fold_weights` has shape (rows, folds), and `ignored_fields` are shrunk to zero."""
        x = _build_float32_design_matrix(matrix, power)
        y = apply_box_cox(minutes, power)[:, None].astype(np.float32)
        blocks, block_indices = build_block_layout(feature_encoder)
        base_variances = {} if ignored_fields else feature_encoder.base_variances
        prior = np.array([_get_prior_variance(block, ignored_fields, base_variances) for block in blocks])
        prior_strength = 3 if base_variances else 1
        case_rows = np.flatnonzero(fold_weights.max(axis=1) == 1)
        sample = np.sort(rng.permutation(case_rows)[:MAX_EVIDENCE_ROWS])
        variances = fit_block_variances(
            x[sample], y[sample], block_indices, prior[block_indices], prior_strength, round_count, rng
        )

        weights = np.zeros((x.shape[1], fold_weights.shape[1]), np.float32)
        robust_weights = np.ones_like(fold_weights)
        for _ in range(REWEIGHTING_ROUNDS):
            row_weights = (fold_weights * robust_weights).astype(np.float32)
            weights = solve_ridge(x, row_weights, x.T @ (row_weights * y), variances, weights, step_count=60)
            robust_weights = compute_huber_weights(y - x @ weights, case_rows)

        block_fields = np.array(
            [feature_encoder.field_indices.get(block.field, len(feature_encoder.fields)) for block in blocks]
        )
        field_indices = block_fields[block_indices]
        variance_by_block = {
            blocks[block].name: variance for block, variance in zip(block_indices, variances.tolist(), strict=True)
        }
        return cls(power=power, weights=weights, field_indices=field_indices, variances=variance_by_block)

    def predict(self, matrix: FeatureMatrix) -> FloatArray:
        """Return log minutes, with shape (rows, folds)."""
        return invert_box_cox_to_log(build_design_matrix(matrix, self.power) @ self.weights, self.power)

    def compute_effects(self, matrix: FeatureMatrix) -> FloatArray:
        """Return each field's additive effect, averaged over folds and linearized to log minutes."""
        columns = np.arange(len(self.field_indices))
        by_field = csr_array((self.weights.mean(axis=1, dtype=float), (columns, self.field_indices)))
        terms: FloatArray = (build_design_matrix(matrix, self.power) @ by_field).toarray()
        slope: FloatArray = np.maximum(1 + self.power * terms.sum(axis=1, keepdims=True), 0.5)
        without_constant = terms[:, :-1]
        return without_constant / slope
