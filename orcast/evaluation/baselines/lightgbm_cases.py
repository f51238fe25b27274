"""A LightGBM baseline for cases, with one booster for each quantile. It needs the `lightgbm` extra."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from orcast.charts.history import History, assign_fold
from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE
from orcast.evaluation.baselines.features import INITIAL_ESTIMATE_COLUMN, STATIC_COLUMNS, FeatureBuilder
from orcast.evaluation.scores import LEVELS, compute_pinball_loss
from orcast.models.distributions.quantiles import extrapolate_tails
from orcast.models.forecaster import BaselineForecaster, ForecastRequest, build_scoring_requests, build_tick_times
from orcast.models.preop.pipeline import PreopModel
from orcast.models.threads import limit_torch_threads
from orcast.schemas.records import CaseRecord, Span

_STATIC_FEATURE_NOISE_SIGMA = 0.1
_MAX_ROWS = 150_000
_TUNING_LEVELS = (0.2, 0.5, 0.8)
_FOLD_COUNT = 5
_EARLY_STOPPING_ROUNDS = 40
_MIN_TREES = 20
_MAX_TREES = 600
# The final fit has more rows than the tuning fit, so it can use more trees.
_REFIT_TREE_FACTOR = 1.2
_BASE_PARAMETERS = {
    "objective": "quantile",
    "metric": "quantile",
    "learning_rate": 0.06,
    "feature_fraction": 0.5,
    "bagging_fraction": 0.15,
    "bagging_freq": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_CANDIDATE_PARAMETERS: list[dict[str, Any]] = [
    {"num_leaves": 16, "min_data_in_leaf": 40, "extra_trees": True},
    {"num_leaves": 8, "min_data_in_leaf": 40, "extra_trees": False},
    {"num_leaves": 32, "min_data_in_leaf": 20, "extra_trees": True},
    {"num_leaves": 32, "min_data_in_leaf": 100, "extra_trees": False},
]
_Z_KNOTS = np.array([-6, *ndtri(LEVELS), 6])


@dataclass(frozen=True)
class InterpolatedDistribution:
    """Interpolates log minutes linearly in the normal score between 19 quantiles, and extrapolates the tails."""

    log_minutes: FloatArray

    @classmethod
    def from_log_quantiles(cls, log_minutes: FloatArray) -> "InterpolatedDistribution":
        log_minutes = np.sort(log_minutes) + 1e-9 * np.arange(len(LEVELS))
        tail_factor = (_Z_KNOTS[1] - _Z_KNOTS[0]) / (_Z_KNOTS[3] - _Z_KNOTS[1])
        low, high = extrapolate_tails(
            list(log_minutes.T), stride_offset=2, lower_strides=tail_factor, upper_strides=tail_factor
        )
        return cls(np.column_stack([low, log_minutes, high]))

    def quantiles(self, levels: FloatArray) -> FloatArray:
        weights = np.array([np.interp(ndtri(levels), _Z_KNOTS, unit) for unit in np.eye(len(_Z_KNOTS))])
        return np.asarray(np.exp(self.log_minutes @ weights))

    def survival(self, minutes: FloatArray) -> FloatArray:
        log_minutes = np.log(np.maximum(minutes, 1e-300))[..., None]
        segment_fractions = np.clip(
            (log_minutes - self.log_minutes[:, None, :-1]) / np.diff(self.log_minutes)[:, None], 0, 1
        )
        return np.asarray(ndtr(-(_Z_KNOTS[0] + segment_fractions @ np.diff(_Z_KNOTS))))


class _TrainingRows(NamedTuple):
    """Features and outcomes. The regression target is log(remaining minutes / initial estimate)."""

    features: FloatArray
    remaining_minutes: FloatArray

    def to_dataset(self) -> lightgbm.Dataset:
        parameters = {"max_bin": 63, "feature_pre_filter": False, "verbose": -1}
        return lightgbm.Dataset(
            self.features, np.log(self.remaining_minutes / self.features[:, INITIAL_ESTIMATE_COLUMN]), params=parameters
        )

    def select_rows(self, mask: NDArray[np.bool_]) -> "_TrainingRows":
        return _TrainingRows(self.features[mask], self.remaining_minutes[mask])


class _TuningResult(NamedTuple):
    loss: float
    parameters: dict[str, Any]
    tree_count: int


@dataclass(frozen=True)
class LightGbmForecaster(BaselineForecaster):
    """Corrects the initial estimate in the feature matrix with a booster for each of the 19 quantiles."""

    span: Span
    preop: PreopModel
    feature_builder: FeatureBuilder
    boosters: list[lightgbm.Booster]
    id = "lightgbm"

    @classmethod
    @limit_torch_threads()
    def fit(
        cls, history: History, *, seed: int, quick: bool = False, on_progress: Callable[[str], None]
    ) -> "LightGbmForecaster":
        """Tune the hyperparameters on a held-out fold of patients, and then fit on all of `history`.

        Args:
            history: The training cases.
            seed: The random seed.
            quick: Use the quick preoperative model, and only the first hyperparameter candidate.
            on_progress: Receives progress messages.
        """
        cases = history.cases
        span = history.span
        preop, estimates = PreopModel.fit(cases, span, seed=seed, quick=quick, base=None, on_progress=on_progress)
        interval_minutes = max(5, round(sum(case.minutes for case in cases) / _MAX_ROWS))
        requests_by_case = [
            build_scoring_requests(case, span, build_tick_times(case.start, case.stop, interval_minutes))
            for case in cases
        ]
        requests = [request for case_requests in requests_by_case for request in case_requests]
        case_of_request = np.repeat(np.arange(len(cases)), [len(case_requests) for case_requests in requests_by_case])
        case_of_row = np.repeat(case_of_request, [len(request.timestamps) for request in requests])
        feature_builder = FeatureBuilder.from_cases(cases)
        stops = np.array([case.stop for case in cases])
        remaining_minutes = (stops[case_of_row] - np.concatenate([request.timestamps for request in requests])) / MINUTE
        rows = _TrainingRows(feature_builder.build_matrix(requests, estimates[case_of_request]), remaining_minutes)
        # Add noise to the columns from which the trees could identify a training case.
        static_features = rows.features[:, STATIC_COLUMNS]
        static_features *= np.random.default_rng(seed).lognormal(0, _STATIC_FEATURE_NOISE_SIGMA, static_features.shape)

        folds = np.array([assign_fold(case.patient, _FOLD_COUNT, seed) for case in cases])
        is_validation = folds[case_of_row] == 0
        best = _tune_hyperparameters(
            rows.select_rows(~is_validation),
            rows.select_rows(is_validation),
            _CANDIDATE_PARAMETERS[:1] if quick else _CANDIDATE_PARAMETERS,
        )
        parameters = best.parameters
        tree_count = max(round(_REFIT_TREE_FACTOR * best.tree_count), _MIN_TREES)
        on_progress(
            f"LightGBM: {tree_count} trees of {parameters['num_leaves']} leaves for each quantile,"
            f" on {len(remaining_minutes):,} forecasts"
        )
        dataset = rows.to_dataset()
        boosters = [
            lightgbm.train(
                _BASE_PARAMETERS | parameters | {"alpha": level, "seed": seed % 2**30 + index}, dataset, tree_count
            )
            for index, level in enumerate(LEVELS.tolist())
        ]
        return cls(span, preop, feature_builder, boosters)

    def forecast(self, requests: Sequence[ForecastRequest]) -> InterpolatedDistribution:
        features = self.feature_builder.build_matrix(
            requests, self.preop.predict([request.booking for request in requests])
        )
        log_initial_estimate = np.log(features[:, [INITIAL_ESTIMATE_COLUMN]])
        return InterpolatedDistribution.from_log_quantiles(
            log_initial_estimate + _predict_log_ratios(self.boosters, features)
        )

    def predict_durations(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        return self.preop.predict(bookings).quantiles


def _predict_log_ratios(boosters: list[lightgbm.Booster], features: FloatArray) -> FloatArray:
    """Return log(quantile / initial estimate), with one column for each of `boosters`."""
    return np.transpose([booster.predict(features) for booster in boosters])


def _tune_hyperparameters(
    training_rows: _TrainingRows, validation_rows: _TrainingRows, candidates: list[dict[str, Any]]
) -> _TuningResult:
    """Return the candidate with the lowest pinball loss on `validation_rows`, and its early-stopped tree count."""
    training_set = training_rows.to_dataset()
    validation_set = validation_rows.to_dataset().set_reference(training_set)
    results = []
    for parameters in candidates:
        early_stopping = lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)
        boosters = [
            lightgbm.train(
                _BASE_PARAMETERS | parameters | {"alpha": level},
                training_set,
                _MAX_TREES,
                [validation_set],
                callbacks=[early_stopping],
            )
            for level in _TUNING_LEVELS
        ]
        quantiles = (
            np.exp(_predict_log_ratios(boosters, validation_rows.features))
            * validation_rows.features[:, [INITIAL_ESTIMATE_COLUMN]]
        )
        loss = compute_pinball_loss(quantiles, validation_rows.remaining_minutes, np.array(_TUNING_LEVELS)).mean()
        tree_count = int(np.mean([booster.best_iteration for booster in boosters]))
        results.append(_TuningResult(loss, parameters, tree_count))
    return min(results, key=lambda result: result.loss)
