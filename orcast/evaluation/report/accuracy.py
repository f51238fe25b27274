"""The report's sections on case forecasts: each forecaster's error, and the model's calibration by subgroup."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from orcast.charts.chart import END_OF_TIME
from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.evaluation import scores
from orcast.evaluation.backtest import PROGRESS_FRACTIONS, BacktestDataset, Predictions
from orcast.evaluation.comparison import NOMINAL_COVERAGE
from orcast.models.bayesian import BayesianForecaster
from orcast.models.forecaster import ForecastRequest
from orcast.schemas.forecasts import P10_INDEX, P90_INDEX

MODEL_KEY = "model"
ERROR_BIN_EDGES_MINUTES = (5, 10, 20, 40)

PHASE_LABELS = ("Before the incision", "During surgery", "After surgery")
_PHASE_MILESTONES = ("procedure_start", "procedure_finish")
DURATION_GROUP_LIMITS = {"Under 1 hour": 60, "1 to 2 hours": 120, "2 to 4 hours": 240, "Over 4 hours": np.inf}
_MAX_GROUPS = 20
MIN_CASES_PER_GROUP = 30
_NO_GROUP = -1
# A subgroup is overconfident if its coverage is below this, and significantly below the nominal coverage.
_MIN_GROUP_COVERAGE = 0.75


def build_accuracy_section(dataset: BacktestDataset, predictions_by_name: Mapping[str, Predictions]) -> dict[str, Any]:
    """Score each forecaster on all ticks, on the ticks of cases with vitals, and by the paper's protocol."""
    model_predictions = predictions_by_name[MODEL_KEY]
    vitals_rows = dataset.find_rows_with_vitals()
    return {
        name: {
            "clock": _score_rows(dataset, predictions, model_predictions, dataset.tick_rows),
            "tracked": _score_rows(dataset, predictions, model_predictions, vitals_rows),
            **_score_paper_protocol(dataset, predictions, model_predictions),
        }
        for name, predictions in predictions_by_name.items()
    }


def _score_paper_protocol(
    dataset: BacktestDataset, predictions: Predictions, model_predictions: Predictions
) -> dict[str, Any]:
    if predictions.has_only_tick_quantiles:
        return {"paper": None, "by_share": [], "by_quarter": []}
    crps = predictions.crps[dataset.progress_rows]
    quarters = np.digitize(PROGRESS_FRACTIONS[dataset.progress_indices], (0.25, 0.5, 0.75), right=True)
    return {
        "paper": _score_rows(dataset, predictions, model_predictions, dataset.progress_rows),
        "by_share": _score_by_progress(dataset, predictions),
        "by_quarter": [crps[quarters == quarter].mean() if quarter in quarters else None for quarter in range(4)],
    }


def _score_rows(
    dataset: BacktestDataset, predictions: Predictions, model_predictions: Predictions, rows: IndexArray
) -> dict[str, Any] | None:
    if not len(rows):
        return None
    case_indices = dataset.case_indices[rows]
    crps = predictions.crps[rows]
    absolute_errors = np.abs(predictions.median - dataset.remaining_minutes)[rows]
    has_distribution = not predictions.has_only_tick_quantiles
    return {
        "cases": len(np.unique(case_indices)),
        "forecasts": len(rows),
        "crps": scores.bootstrap_mean(crps, case_indices),
        "crps_sd": crps.std(),
        "integrated_crps": predictions.integrated_crps[rows].mean() if has_distribution else None,
        "median_error": absolute_errors.mean(),
        "median_miss": scores.bootstrap_mean(absolute_errors, case_indices),
        "coverage": dataset.estimate_coverage(predictions, rows),
        "one_hour_error": scores.compute_calibration_error(
            predictions.get_survival_probability(1)[rows], dataset.is_running_after(1)[rows]
        )
        if has_distribution
        else None,
        "model_gain": scores.bootstrap_mean(crps - model_predictions.crps[rows], case_indices),
        "model_ratio": scores.bootstrap_ratio(model_predictions.crps[rows], crps, case_indices),
    }


def _score_by_progress(dataset: BacktestDataset, predictions: Predictions) -> list[dict[str, Any]]:
    """Return the mean CRPS and its histogram over `ERROR_BIN_EDGES_MINUTES`, at each 5% of a case."""
    errors = [
        predictions.crps[dataset.progress_rows[dataset.progress_indices == index]]
        for index in range(len(PROGRESS_FRACTIONS))
    ]
    return [
        {
            "share": fraction,
            "crps": crps.mean(),
            "binned": np.bincount(
                np.digitize(crps, ERROR_BIN_EDGES_MINUTES), minlength=len(ERROR_BIN_EDGES_MINUTES) + 1
            )
            / len(crps),
        }
        for fraction, crps in zip(PROGRESS_FRACTIONS, errors, strict=True)
        if len(crps)
    ]


def _select_typical_case(dataset: BacktestDataset, model_predictions: Predictions) -> int:
    """Return the index of the case with the median error among the longer half, to avoid a favourable example."""
    case_indices = dataset.case_indices[dataset.tick_rows]
    forecast_counts = np.bincount(case_indices)
    summed_error = np.bincount(case_indices, weights=model_predictions.crps[dataset.tick_rows])
    longer_cases = np.flatnonzero(forecast_counts >= np.median(forecast_counts[forecast_counts > 0]))
    sorted_cases = longer_cases[np.argsort(summed_error[longer_cases] / forecast_counts[longer_cases])]
    return int(sorted_cases[len(sorted_cases) // 2])


def build_example_section(dataset: BacktestDataset, predictions_by_name: Mapping[str, Predictions]) -> dict[str, Any]:
    """Return one typical case's forecasts of its total duration over time."""
    index = _select_typical_case(dataset, predictions_by_name[MODEL_KEY])
    example_case = dataset.cases[index]
    rows = np.flatnonzero(dataset.case_indices == index)
    elapsed = (dataset.timestamps[rows] - example_case.start) / MINUTE
    return {
        "minutes": example_case.minutes,
        "milestones": {
            name: (timestamp - example_case.start) / MINUTE
            for name, timestamp in example_case.milestones.items()
            if name in ("procedure_start", "procedure_finish") and example_case.start < timestamp < example_case.stop
        },
        "elapsed": elapsed,
        "low": elapsed + predictions_by_name[MODEL_KEY].quantiles[rows, P10_INDEX],
        "high": elapsed + predictions_by_name[MODEL_KEY].quantiles[rows, P90_INDEX],
        "medians": {name: elapsed + predictions.median[rows] for name, predictions in predictions_by_name.items()},
    }


class _Grouping(NamedTuple):
    """A partition into subgroups. `label_indices` has an index into `labels` for each row or case."""

    labels: list[str]
    label_indices: IndexArray


def build_calibration_section(
    dataset: BacktestDataset,
    model_predictions: Predictions,
    bayesian_predictions: Predictions,
    expected_minutes: FloatArray,
    bayesian_model: BayesianForecaster,
) -> dict[str, Any]:
    """Measure calibration on the tick rows. Subgroups use only information available at forecast time.

    Args:
        dataset: The test set.
        model_predictions: The evaluated model's predictions.
        bayesian_predictions: The Bayesian baseline's predictions.
        expected_minutes: Each case's preoperative median duration.
        bayesian_model: Identifies the procedures that were in the training data.
    """
    tick_rows = dataset.tick_rows
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, grouping in _build_groupings(dataset, expected_minutes, bayesian_model).items():
        groups[name] = []
        for index, label in enumerate(grouping.labels):
            rows = tick_rows[grouping.label_indices[tick_rows] == index]
            if len(rows):
                groups[name].append(
                    {"group": label, **_score_group(dataset, model_predictions, bayesian_predictions, rows)}
                )
    curve = scores.compute_reliability_curve(
        model_predictions.get_survival_probability(1)[tick_rows], dataset.is_running_after(1)[tick_rows]
    )
    return {
        "overall": {"group": "All", **_score_group(dataset, model_predictions, bayesian_predictions, tick_rows)},
        "levels": scores.LEVELS,
        "ended_by_level": (dataset.remaining_minutes[tick_rows, None] <= model_predictions.quantiles[tick_rows]).mean(
            axis=0
        ),
        "one_hour": [
            {"forecasts": forecast_count, "said": predicted, "seen": observed}
            for forecast_count, predicted, observed in zip(*curve, strict=True)
        ],
        "groups": groups,
    }


def _score_group(
    dataset: BacktestDataset, model_predictions: Predictions, bayesian_predictions: Predictions, rows: IndexArray
) -> dict[str, Any]:
    case_indices = dataset.case_indices[rows]
    remaining_minutes = dataset.remaining_minutes[rows]
    case_count = len(np.unique(case_indices))
    coverage = dataset.estimate_coverage(model_predictions, rows)
    is_too_narrow = coverage.value < _MIN_GROUP_COVERAGE and coverage.high < NOMINAL_COVERAGE
    return {
        "cases": case_count,
        "coverage": coverage,
        "ended_sooner": (remaining_minutes < model_predictions.quantiles[rows, P10_INDEX]).mean(),
        "ended_later": (remaining_minutes > model_predictions.quantiles[rows, P90_INDEX]).mean(),
        "one_hour_error": scores.compute_calibration_error(
            model_predictions.get_survival_probability(1)[rows], dataset.is_running_after(1)[rows]
        ),
        "crps": model_predictions.crps[rows].mean(),
        "bayesian_crps": bayesian_predictions.crps[rows].mean(),
        "too_few": case_count < MIN_CASES_PER_GROUP,
        "overconfident": case_count >= MIN_CASES_PER_GROUP and is_too_narrow,
    }


def _build_groupings(
    dataset: BacktestDataset, expected_minutes: FloatArray, bayesian_model: BayesianForecaster
) -> dict[str, _Grouping]:
    """Return each grouping of the rows of `dataset`, by name."""
    bookings = [past_case.booking for past_case in dataset.cases]
    is_new_procedure = np.array([not bayesian_model.is_known_procedure(booking) for booking in bookings], dtype=np.intp)
    case_groupings = {
        "service": _group_by_frequency(booking.service for booking in bookings),
        "urgency": _group_by_frequency(booking.urgency for booking in bookings),
        "expected_length": _Grouping(
            list(DURATION_GROUP_LIMITS), np.digitize(expected_minutes, list(DURATION_GROUP_LIMITS.values()))
        ),
        "procedure": _Grouping(["Seen in training", "New name"], is_new_procedure),
    }
    row_groupings = {
        "phase": _Grouping(
            list(PHASE_LABELS), np.concatenate([_compute_phase_indices(request) for request in dataset.requests])
        )
    }
    for name, grouping in case_groupings.items():
        row_groupings[name] = _Grouping(grouping.labels, grouping.label_indices[dataset.case_indices])
    return row_groupings


def _compute_phase_indices(request: ForecastRequest) -> IndexArray:
    """Return the index into `PHASE_LABELS` of the phase documented by each forecast time of `request`."""
    if not set(_PHASE_MILESTONES) <= request.chart.get_milestones(END_OF_TIME).keys():
        # Without both milestones, the whole case would be classified as before the incision.
        return np.full(len(request.timestamps), _NO_GROUP)
    phase = np.zeros(len(request.timestamps), dtype=np.intp)
    milestones = request.chart.get_milestones(request.timestamps[-1])
    for index, name in enumerate(_PHASE_MILESTONES, 1):
        if name in milestones:
            phase[request.timestamps >= milestones[name].documented_time] = index
    return phase


def _group_by_frequency(values: Iterable[str | None]) -> _Grouping:
    names = [value or "Not given" for value in values]
    common_names = [name for name, _ in Counter(names).most_common(_MAX_GROUPS)]
    label_indices = [common_names.index(name) if name in common_names else len(common_names) for name in names]
    return _Grouping([*common_names, "All others"], np.array(label_indices))
