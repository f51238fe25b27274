"""The model of total duration, which stacks several base learners into one predictive distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.models.preop.cross_fitting import NONLINEAR_AUGMENTED_WEIGHT, FoldAssignment, combine_fold_predictions
from orcast.models.preop.estimates import DurationDistribution
from orcast.models.preop.feature_matrix import FeatureEncoder, FeatureMatrix
from orcast.models.preop.features import BOOKED_FEATURE
from orcast.models.preop.linear import HierarchicalLinearModel
from orcast.models.preop.network import MultiBranchNetwork, NetworkInputs
from orcast.models.preop.regression import fit_median_regression, fit_scale_regression
from orcast.models.storage.serialization import StoredArray, StoredComponent
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS

# The columns of `BaseLearners.predict`: five estimates of log minutes, and the network's log spread.
LOG_LINEAR_COLUMN, SQRT_LINEAR_COLUMN, NETWORK_COLUMN, FOREST_COLUMN, PROCEDURE_ONLY_COLUMN, SPREAD_COLUMN = range(6)
TREES_PER_FOLD = 20
MAX_TREE_ROWS = 20_000
TREE_LABEL_COUNT = 100
TREE_TEXT_WIDTH = 24
LINEAR_AUGMENTED_WEIGHT = 0.03  # the total weight of augmented rows relative to cases, for linear models
# Box-Cox powers of the linear models.
LOG_POWER = 0.0
SQRT_POWER = 0.5
INTERMEDIATE_POWER = 0.25
MAX_SALIENCE_ROWS = 5_000
SALIENT_EFFECT = 0.03  # a numeric feature with at least this effect on log minutes is not attenuated

PRIOR_WEIGHTS = np.array([0.3, 0.3, 0.2, 0.2, 0.0])  # of the base learners, in column order
SHAPE_PRIOR_CASES = 40  # the pseudo-count of the normal prior on the error quantiles
AUGMENTED_ROW_WEIGHT = 0.5  # relative to a case
LOCATION_PENALTY = 100.0  # the ridge penalty on departures from `PRIOR_WEIGHTS`
MEDIAN_BOUND_MARGIN = 0.2  # how far a median may lie outside the training range, in log minutes
MIN_SCALE = 0.02
MAX_SCALE = 1.5
MAX_STANDARD_ERROR = 6

MAX_IMPORTANCE_ROWS = 5_000


class TreeEnsemble(StoredComponent):
    """Decision trees as flat node arrays, so that inference needs neither scikit-learn nor pickle.

    Both children of a leaf are the leaf itself.
    """

    roots: StoredArray
    depth: int
    feature: StoredArray
    threshold: StoredArray
    children: StoredArray  # each node's left child, then its right
    value: StoredArray

    @classmethod
    def from_estimators(cls, estimators: Sequence[Any]) -> "TreeEnsemble":
        trees = [estimator.tree_ for estimator in estimators]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = []
        for tree, root in zip(trees, roots, strict=True):
            child_indices = np.column_stack([tree.children_left, tree.children_right])
            children.append(root + np.where(child_indices < 0, np.arange(tree.node_count)[:, None], child_indices))
        return cls(
            roots=roots,
            depth=max(tree.max_depth for tree in trees),
            feature=np.concatenate([tree.feature.clip(0) for tree in trees]).astype(np.int32),
            threshold=np.concatenate([tree.threshold for tree in trees]),
            children=np.concatenate(children).astype(np.int32).ravel(),
            value=np.concatenate([tree.value.ravel() for tree in trees]).astype(np.float32),
        )

    def predict(self, features: FloatArray) -> FloatArray:
        """Return predictions with shape (rows, trees)."""
        flat_features = features.astype(np.float32).ravel()
        row_starts = features.shape[1] * np.arange(len(features))[:, None]
        nodes = np.broadcast_to(self.roots, (len(features), len(self.roots)))
        for _ in range(self.depth):
            goes_right = flat_features[row_starts + self.feature[nodes]] > self.threshold[nodes]
            nodes = self.children[2 * nodes + goes_right]
        return np.asarray(self.value[nodes], float)


class BaseLearners(StoredComponent):
    """Linear models, the multi-branch network and a forest, each of which predicts log minutes."""

    linear: list[HierarchicalLinearModel]
    # Replaces `linear` for rows with no booked minutes.
    unbooked_linear: Annotated[HierarchicalLinearModel | None, Field(alias="unbooked")]
    procedure_only: Annotated[HierarchicalLinearModel, Field(alias="by_name")]
    centre: float
    salience: StoredArray  # attenuates weak numeric features, which a network could use to memorize patients
    network: MultiBranchNetwork
    trees: TreeEnsemble | None = None

    @classmethod
    def fit(
        cls,
        feature_encoder: FeatureEncoder,
        matrix: FeatureMatrix,
        inputs: NetworkInputs,
        minutes: FloatArray,
        folds: FoldAssignment,
        quick: bool,
        rng: np.random.Generator,
    ) -> "BaseLearners":
        from orcast.models.preop.network_training import TrainingConfig, build_duration_loss, fit_network

        def fit_linear(power: float, ignored_fields: list[str]) -> HierarchicalLinearModel:
            fold_weights = folds.build_fold_weights(LINEAR_AUGMENTED_WEIGHT)
            round_count = 3 if quick else 7
            return HierarchicalLinearModel.fit(
                feature_encoder,
                matrix,
                minutes,
                fold_weights,
                power=power,
                ignored_fields=ignored_fields,
                round_count=round_count,
                rng=rng,
            )

        powers = [INTERMEDIATE_POWER] if quick else [LOG_POWER, SQRT_POWER]
        booked_models = [fit_linear(power, ignored_fields=[]) for power in powers]
        unbooked_linear = (
            fit_linear(INTERMEDIATE_POWER, ignored_fields=[BOOKED_FEATURE])
            if BOOKED_FEATURE in feature_encoder.field_indices
            else None
        )
        procedure_only = fit_linear(
            INTERMEDIATE_POWER, ignored_fields=[name for name in feature_encoder.fields if name != "procedure"]
        )

        numeric_columns = slice(len(feature_encoder.knots))
        effects = booked_models[0].compute_effects(matrix[: min(folds.case_count, MAX_SALIENCE_ROWS)])
        salience = np.ones(inputs.numbers.shape[1])
        salience[numeric_columns] = (effects[:, numeric_columns].std(axis=0) / SALIENT_EFFECT).clip(max=1)

        centre = float(np.log(minutes).mean())
        step_count = int(np.clip(folds.case_count / 12, 100, 3_000))
        config = (
            TrainingConfig(60, width=32, batch_size=64, learning_rate=1e-2) if quick else TrainingConfig(step_count)
        )
        loss = build_duration_loss(np.log(minutes) - centre)
        network = fit_network(
            _apply_salience(inputs, salience),
            folds.build_fold_weights(NONLINEAR_AUGMENTED_WEIGHT),
            output_count=2,
            loss=loss,
            config=config,
            rng=rng,
        )
        learners = cls(
            linear=booked_models,
            unbooked_linear=unbooked_linear,
            procedure_only=procedure_only,
            centre=centre,
            salience=salience,
            network=network,
        )
        if quick:
            return learners
        out_of_fold = learners.predict_out_of_fold(matrix, inputs, folds)
        residuals = np.log(minutes) - out_of_fold[:, FOREST_COLUMN]
        trees = _fit_forest(_build_tree_features(out_of_fold, _apply_salience(inputs, salience)), residuals, folds, rng)
        return learners.model_copy(update={"trees": trees})

    def predict_out_of_fold(self, matrix: FeatureMatrix, inputs: NetworkInputs, folds: FoldAssignment) -> FloatArray:
        """Predict each training row with the members that excluded its fold."""
        return np.concatenate(
            [self.predict(matrix[rows], inputs[rows], row_folds) for rows, row_folds in folds.split_chunks()]
        )

    def predict(self, matrix: FeatureMatrix, inputs: NetworkInputs, row_folds: IndexArray | None = None) -> FloatArray:
        """Return a row per booking, indexed by the `*_COLUMN` constants. `row_folds` selects out-of-fold members."""
        inputs = _apply_salience(inputs, self.salience)
        predictions = np.empty((len(matrix), SPREAD_COLUMN + 1))
        # A quick model has one linear learner, which is broadcast to both columns.
        linear_columns = slice(LOG_LINEAR_COLUMN, SQRT_LINEAR_COLUMN + 1)
        predictions[:, linear_columns] = np.column_stack(
            [combine_fold_predictions(member.predict(matrix), row_folds) for member in self.linear]
        )
        is_unbooked = matrix.is_unbooked
        if self.unbooked_linear and is_unbooked.any():
            predictions[is_unbooked, linear_columns] = combine_fold_predictions(
                self.unbooked_linear.predict(matrix), row_folds
            )[is_unbooked, None]
        centred, spread = combine_fold_predictions(self.network.predict(inputs), row_folds).T
        predictions[:, NETWORK_COLUMN] = centred + self.centre
        predictions[:, SPREAD_COLUMN] = spread
        predictions[:, PROCEDURE_ONLY_COLUMN] = combine_fold_predictions(self.procedure_only.predict(matrix), row_folds)
        # The forest predicts the residual of the linear learners' mean.
        predictions[:, FOREST_COLUMN] = predictions[:, linear_columns].mean(axis=1)
        if self.trees:
            by_tree = self.trees.predict(_build_tree_features(predictions, inputs))
            by_fold = by_tree.reshape(len(matrix), -1, TREES_PER_FOLD).mean(axis=2)
            predictions[:, FOREST_COLUMN] += combine_fold_predictions(by_fold, row_folds)
        return predictions

    def compute_effects(self, matrix: FeatureMatrix) -> FloatArray:
        """Return each field's effect in the linear model that applies to the row."""
        effects = self.linear[0].compute_effects(matrix)
        if self.unbooked_linear is None:
            return effects
        return np.where(matrix.is_unbooked[:, None], self.unbooked_linear.compute_effects(matrix), effects)


def _apply_salience(inputs: NetworkInputs, salience: FloatArray) -> NetworkInputs:
    return NetworkInputs(inputs.labels, inputs.numbers * salience, inputs.text)


def _build_tree_features(predictions: FloatArray, inputs: NetworkInputs) -> FloatArray:
    common_labels = inputs.labels[:, :TREE_LABEL_COUNT].toarray()
    return np.hstack(
        [predictions[:, [FOREST_COLUMN]], inputs.numbers, inputs.text[:, :TREE_TEXT_WIDTH], common_labels],
        dtype=np.float32,
    )


def _fit_forest(
    features: FloatArray, residuals: FloatArray, folds: FoldAssignment, rng: np.random.Generator
) -> TreeEnsemble:
    """Fit extra trees to the linear models' `residuals`, which are mostly interactions."""
    from sklearn.ensemble import ExtraTreesRegressor

    limit = 2.5 * np.median(np.abs(residuals))
    trees: list[Any] = []
    for fold_weights in folds.build_fold_weights(NONLINEAR_AUGMENTED_WEIGHT).T:
        rows = rng.permutation(np.flatnonzero(fold_weights))[:MAX_TREE_ROWS]
        forest = ExtraTreesRegressor(
            TREES_PER_FOLD, min_samples_leaf=10, max_depth=16, max_features=0.3, random_state=rng.integers(2**31)
        )
        trees += forest.fit(features[rows], residuals[rows].clip(-limit, limit), fold_weights[rows]).estimators_
    return TreeEnsemble.from_estimators(trees)


@dataclass(frozen=True, slots=True)
class Missingness:
    """Each booking's missing fraction: overall (weighted by importance), of its procedure, and of booked minutes."""

    overall: FloatArray
    procedure: FloatArray
    booked: FloatArray

    @classmethod
    def from_matrix(
        cls, feature_encoder: FeatureEncoder, matrix: FeatureMatrix, importance: FloatArray
    ) -> "Missingness":
        missing_fractions = 1 - matrix.coverage
        procedure = np.ones(len(matrix))
        if "procedure" in feature_encoder.field_indices:
            procedure = missing_fractions[:, feature_encoder.field_indices["procedure"]]
        return cls(overall=missing_fractions @ importance, procedure=procedure, booked=matrix.is_unbooked.astype(float))

    @property
    def emptiness(self) -> FloatArray:
        """A score that stays near 0 until almost all fields are missing."""
        return self.overall**3

    @property
    def procedure_and_booked(self) -> FloatArray:
        return self.procedure * self.booked

    @property
    def all_but_procedure(self) -> FloatArray:
        return 3 * self.overall * self.booked * (1 - self.procedure)

    def build_features(self) -> FloatArray:
        main_effects = [self.overall, self.emptiness, self.procedure, self.booked]
        return np.column_stack([*main_effects, self.procedure_and_booked, self.overall * self.booked])


class StackingModel(StoredComponent):
    """Models log minutes as median + scale * standardized error, given the base predictions and missingness.

    It is fitted to the out-of-fold errors of both cases and augmented rows.
    """

    centre: float  # mean log minutes
    location: StoredArray  # coefficients of the correction to the learners' weighted mean
    scale: StoredArray  # coefficients of the log of the mean absolute error
    # Of the standardized error, for a complete booking and for an empty one.
    error_quantiles: Annotated[StoredArray, Field(alias="shapes")]
    error_std: Annotated[float, Field(alias="deviation")]  # of the standardized error
    median_bounds: Annotated[tuple[float, float], Field(alias="reach")]  # in log minutes

    @classmethod
    def fit(
        cls, predictions: FloatArray, missingness: Missingness, log_minutes: FloatArray, folds: FoldAssignment
    ) -> "StackingModel":
        weights = folds.build_row_weights(AUGMENTED_ROW_WEIGHT)
        centre = float(log_minutes.mean())
        median_bounds = (log_minutes.min() - MEDIAN_BOUND_MARGIN, log_minutes.max() + MEDIAN_BOUND_MARGIN)

        weighted_mean, location_features = _build_location_features(predictions, missingness, centre)
        location = _fit_location(location_features, log_minutes - weighted_mean, weights)
        median = (weighted_mean + location_features @ location).clip(*median_bounds)

        errors = log_minutes - median
        scale_features = _build_scale_features(predictions, missingness, median - centre)
        scale = fit_scale_regression(scale_features, np.abs(errors) + 1e-3, weights)

        standardised = errors / np.maximum(np.exp(scale_features @ scale), MIN_SCALE)
        # Parameters tuned on all cases make out-of-fold errors optimistic, especially for a small sample.
        standardised *= 1 + 0.5 / np.sqrt(folds.case_count) + 6 / folds.case_count
        complete_errors = standardised[: folds.case_count]
        empty_errors = standardised[missingness.emptiness > 0.5]
        error_quantiles = np.array(
            [_estimate_error_quantiles(complete_errors), _estimate_error_quantiles(empty_errors)]
        )
        error_std = float(complete_errors.clip(-MAX_STANDARD_ERROR, MAX_STANDARD_ERROR).std())
        return cls(
            centre=centre,
            location=location,
            scale=scale,
            error_quantiles=error_quantiles,
            error_std=max(error_std, 1),
            median_bounds=median_bounds,
        )

    def predict_distribution(self, predictions: FloatArray, missingness: Missingness) -> tuple[FloatArray, FloatArray]:
        """Return minutes at `QUANTILE_LEVELS`, and the standard deviation of log minutes."""
        weighted_mean, location_features = _build_location_features(predictions, missingness, self.centre)
        median = (weighted_mean + location_features @ self.location).clip(*self.median_bounds)
        scale_features = _build_scale_features(predictions, missingness, median - self.centre)
        scale = np.exp(scale_features @ self.scale).clip(MIN_SCALE, MAX_SCALE)
        full, empty = self.error_quantiles
        shape = full + missingness.emptiness[:, None] * (empty - full)
        quantiles = np.exp(median[:, None] + scale[:, None] * shape)
        return quantiles.clip(max=MAX_CASE_MINUTES), scale * self.error_std


def _build_location_features(
    predictions: FloatArray, missingness: Missingness, centre: float
) -> tuple[FloatArray, FloatArray]:
    """Return the learners' weighted mean, and correction features with their missingness interactions."""
    estimates = predictions[:, :SPREAD_COLUMN]
    weighted_mean = estimates @ PRIOR_WEIGHTS
    deviations = estimates - weighted_mean[:, None]
    deviations[:, PROCEDURE_ONLY_COLUMN] *= 1 - missingness.procedure
    corrections = np.column_stack([deviations, weighted_mean - centre, np.ones(len(weighted_mean))])
    missingness_terms = (missingness.overall, missingness.procedure_and_booked, missingness.all_but_procedure)
    interactions = [corrections * term[:, None] for term in missingness_terms]
    return weighted_mean, np.hstack([corrections, *interactions, missingness.build_features()])


def _fit_location(features: FloatArray, errors: FloatArray, weights: FloatArray) -> FloatArray:
    mean_error = float(np.abs(errors).mean()) + 1e-6
    penalties = np.full(features.shape[1], LOCATION_PENALTY)
    return fit_median_regression(
        features,
        errors,
        weights / mean_error,
        penalties=penalties,
        initial_errors=errors,
        min_error=mean_error / 5,
        round_count=25,
    )


def _build_scale_features(predictions: FloatArray, missingness: Missingness, centred_median: FloatArray) -> FloatArray:
    """Return the scale regression's features, scaled to similar magnitudes because they share one penalty."""
    clipped_median = centred_median.clip(-1.5, 1.5)
    disagreement = predictions[:, :PROCEDURE_ONLY_COLUMN].std(axis=1).clip(max=0.3)
    constant = np.ones(len(clipped_median))
    return np.column_stack(
        [
            constant,
            2 * missingness.build_features(),
            clipped_median,
            clipped_median**2,
            5 * disagreement,
            predictions[:, SPREAD_COLUMN],
        ]
    )


def _estimate_error_quantiles(standardised: FloatArray) -> FloatArray:
    """Return the median-centred quantiles of `standardised`, shrunk towards a normal with mean absolute value 1.1."""
    normal = ndtri(QUANTILE_LEVELS) * np.sqrt(np.pi / 2) * 1.1
    count = len(standardised)
    empirical = np.quantile(standardised, QUANTILE_LEVELS) if count else normal
    shape: FloatArray = (count * (empirical - empirical[MEDIAN_INDEX]) + SHAPE_PRIOR_CASES * normal) / (
        count + SHAPE_PRIOR_CASES
    )
    return shape


class DurationModel(StoredComponent):
    """The base learners, and the stacking model that combines their predictions."""

    learners: Annotated[BaseLearners, Field(alias="members")]
    importance: StoredArray  # each field's fraction of the linear model's variation
    mean_effects: Annotated[StoredArray, Field(alias="usual")]  # per field
    stacker: Annotated[StackingModel, Field(alias="blend")]

    @classmethod
    def fit(
        cls,
        feature_encoder: FeatureEncoder,
        matrix: FeatureMatrix,
        inputs: NetworkInputs,
        minutes: FloatArray,
        folds: FoldAssignment,
        quick: bool,
        rng: np.random.Generator,
    ) -> tuple["DurationModel", DurationDistribution]:
        """Return the fitted model, and the out-of-fold distribution of each training row."""
        learners = BaseLearners.fit(feature_encoder, matrix, inputs, minutes, folds, quick, rng)
        sample = rng.permutation(folds.case_count)[:MAX_IMPORTANCE_ROWS]
        effects = learners.compute_effects(matrix[sample])
        variation = effects.std(axis=0)
        importance = variation / (variation.sum() + 1e-9)
        out_of_fold = learners.predict_out_of_fold(matrix, inputs, folds)
        missingness = Missingness.from_matrix(feature_encoder, matrix, importance)
        stacker = StackingModel.fit(out_of_fold, missingness, np.log(minutes), folds)
        duration = cls(learners=learners, importance=importance, mean_effects=effects.mean(axis=0), stacker=stacker)
        return duration, DurationDistribution(*stacker.predict_distribution(out_of_fold, missingness))

    def predict(
        self, feature_encoder: FeatureEncoder, matrix: FeatureMatrix, inputs: NetworkInputs
    ) -> DurationDistribution:
        missingness = Missingness.from_matrix(feature_encoder, matrix, self.importance)
        return DurationDistribution(
            *self.stacker.predict_distribution(self.learners.predict(matrix, inputs), missingness)
        )

    def compute_influences(self, matrix: FeatureMatrix) -> FloatArray:
        """Return the approximate effect of each non-missing field relative to the mean case, in log minutes."""
        return np.where(matrix.coverage > 0, self.learners.compute_effects(matrix) - self.mean_effects, 0.0)
